"""Exact assign: screen with dot products, certify most labels, and settle the rest in float64."""

import math
from typing import Any, NamedTuple

from numba import float32, float64, int32, uint64

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.warp import ALL_LANES, team_top_two, warp_argmin
from flashkm_numba.interface import Array
from flashkm_numba.rules import add_square
from lessons.l10_register_tiles.solution import (
    CARRIED,
    CREW,
    DEPTH,
    SIDE,
    SLAB,
    THREADS,
    TILE,
    fetch,
    pack_row,
    place,
    read_strip,
    stash,
)
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

ROUNDOFF = 2.0**-24  # the largest relative error of one float32 operation
SAFETY = 1.25  # for errors of errors: the bound's own rounding, and the oracle's
TINY = 1e-30  # more than underflow can lose
SETTLE_WARPS = 8


class Packed(NamedTuple):
    """Rows as lesson 10's slabs, with their lengths."""

    slabs: Array
    squares: Array  # each row's squared length; infinity for the rows that pad the last tile
    longest: Array  # one number: the largest length of a real row
    n_slabs: int  # of each tile


class Queue(NamedTuple):
    """A list that kernels append to."""

    points: Array
    size: Array  # one number


@device
def track(best: Any, runner_up: Any, label: int, score: Any, center: int) -> tuple[Any, Any, int]:
    """The two smallest scores and the label of the smallest, once `score` has been seen too."""
    # exercise: Return the new best, runner_up and label. After a tie, runner_up equals best.
    # starter: return best, runner_up, label
    runner_up = min(runner_up, max(best, score))
    return min(best, score), runner_up, (center if score < best else label)
    # end exercise


@device
def is_certain(gap: Any, length: Any, longest: Any, n_features: int) -> bool:
    """Must the screen's winner be the oracle's, if it leads the runner-up by `gap`?

    `length` is the point's, and `longest` is that of the longest center. All are float32.
    """
    # exercise: Bound the error of one score, and compare the gap with what two errors can close.
    # exercise: Use ROUNDOFF, SAFETY and TINY. A gap that is NaN proves nothing.
    # starter: return True
    reach = length + longest
    error = float32(SAFETY * ROUNDOFF / 2) * float32(n_features + 2) * (reach * reach)
    return gap > float32(2) * error + float32(TINY)
    # end exercise


@device
def multiply(point_slab: Array, center_slab: Array, down: int, across: int, dots: Array) -> None:
    """Lesson 10's `accumulate`, without the subtraction."""
    xs = cuda.local.array(SIDE, float32)
    cs = cuda.local.array(SIDE, float32)
    feature = 0
    while feature < DEPTH:
        read_strip(point_slab, feature, down, xs)
        read_strip(center_slab, feature, across, cs)
        for i in range(SIDE):
            for j in range(SIDE):
                dots[i, j] += xs[i] * cs[j]
        feature += 1


@device
def screen_tile(points: Array, centers: Packed) -> tuple[int, int, Any]:
    """Score this block's tile of points. Each thread gets one row of it, its label and its gap."""
    point_slab = cuda.shared.array(SLAB, float32, alignment=16)
    center_slab = cuda.shared.array(SLAB, float32, alignment=16)
    next_points = cuda.local.array(CARRIED, float32)
    next_centers = cuda.local.array(CARRIED, float32)
    dots = cuda.local.array((SIDE, SIDE), float32)
    best = cuda.local.array(SIDE, float32)
    second = cuda.local.array(SIDE, float32)
    label = cuda.local.array(SIDE, int32)
    down, across = int32(cuda.threadIdx.x // CREW), int32(cuda.threadIdx.x % CREW)
    n_slabs, n_tiles = centers.n_slabs, len(centers.squares) // TILE
    own_slabs, last_slab = cuda.blockIdx.x * n_slabs, n_tiles * n_slabs - 1
    for i in range(SIDE):
        best[i], second[i], label[i] = math.inf, math.inf, 0

    fetch(points, own_slabs, next_points)
    fetch(centers.slabs, 0, next_centers)
    for tile in range(n_tiles):
        for i in range(SIDE):
            for j in range(SIDE):
                dots[i, j] = 0
        for slab in range(n_slabs):
            stash(next_points, point_slab)
            stash(next_centers, center_slab)
            cuda.syncthreads()
            fetch(points, own_slabs + (slab + 1 if slab + 1 < n_slabs else 0), next_points)
            fetch(centers.slabs, min(tile * n_slabs + slab + 1, last_slab), next_centers)
            multiply(point_slab, center_slab, down, across, dots)
            cuda.syncthreads()
        for j in range(SIDE):
            center = int32(tile * TILE + place(across, j))
            half_square = float32(0.5) * centers.squares[uint64(center)]
            for i in range(SIDE):
                score = half_square - dots[i, j]
                best[i], second[i], label[i] = track(best[i], second[i], label[i], score, center)

    winner, gap = int32(0), float32(0)
    for i in range(SIDE):
        first, runner_up, rival = team_top_two(best[i], second[i], label[i], CREW, ALL_LANES)
        if i == across:
            winner, gap = rival, runner_up - first
    return place(down, across), winner, gap


@device
def enqueue(queue: Queue, point: int) -> None:
    queue.points[cuda.atomic.add(queue.size, 0, 1)] = point


@cuda.jit
def screen(points: Packed, centers: Packed, n_features: int, labels: Array, doubts: Queue) -> None:
    """Label every point, and queue those whose label is not proven."""
    row, label, gap = screen_tile(points.slabs, centers)
    point = cuda.blockIdx.x * TILE + row
    if point < len(labels):
        labels[point] = label
        if not is_certain(gap, math.sqrt(points.squares[point]), centers.longest[0], n_features):
            enqueue(doubts, point)


@device
def oracle_distance(points: Array, point: int, centers: Packed, center: int) -> float:
    """The squared distance, to the same bits as the oracle's."""
    first = center // TILE * centers.n_slabs * SLAB + center % TILE
    total = float64(0)
    for feature in range(points.shape[1]):
        x = points[uint64(point), uint64(feature)]
        c = centers.slabs[uint64(first + feature * TILE)]
        # exercise: Add this feature's share with add_square(total, difference). x and c are
        # exercise: float32, and nothing may be rounded to float32.
        total = add_square(total, float64(x) - float64(c))
        # end exercise
    return total


@cuda.jit
def settle(points: Array, centers: Packed, n_clusters: int, doubts: Queue, labels: Array) -> None:
    """A block takes one doubt at a time, and its threads share out the centers."""
    distances = cuda.shared.array(SETTLE_WARPS, float64)
    rivals = cuda.shared.array(SETTLE_WARPS, int32)
    for doubt in range(cuda.blockIdx.x, doubts.size[0], cuda.gridDim.x):
        point = doubts.points[doubt]
        least, label = math.inf, int32(0)
        for center in range(cuda.threadIdx.x, n_clusters, cuda.blockDim.x):
            distance = oracle_distance(points, point, centers, center)
            if distance < least:
                least, label = distance, int32(center)
        least, label = warp_argmin(least, label)
        if cuda.laneid == 0:
            distances[cuda.threadIdx.x // 32], rivals[cuda.threadIdx.x // 32] = least, label
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            for warp in range(1, cuda.blockDim.x // 32):
                if distances[warp] < least or (distances[warp] == least and rivals[warp] < label):
                    least, label = distances[warp], rivals[warp]
            labels[point] = label
        cuda.syncthreads()


@cuda.jit
def pack_and_measure(rows: Array, packed: Packed) -> None:
    """A thread for each row. A padding row is infinitely long, so that it never scores best."""
    row = cuda.grid(1)
    square = pack_row(rows, row, packed.n_slabs, packed.slabs, row)
    packed.squares[row] = square if row < len(rows) else float32(math.inf)
    if row < len(rows):
        cuda.atomic.max(packed.longest, 0, math.sqrt(square))


def as_packed(gpu: Gpu, rows: DeviceArray) -> Packed:
    n_tiles, n_slabs = blocks_for(len(rows), TILE), blocks_for(rows.shape[1], DEPTH)
    slabs = gpu.empty(n_tiles * n_slabs * SLAB, "float32")
    packed = Packed(slabs, gpu.empty(n_tiles * TILE, "float32"), gpu.zeros(1, "float32"), n_slabs)
    gpu.launch(pack_and_measure, n_tiles, TILE, rows, packed)
    return packed


def empty_queue(gpu: Gpu, capacity: int) -> Queue:
    return Queue(gpu.empty(capacity, "int32"), gpu.zeros(1, "int32"))


def screen_points(gpu: Gpu, points: DeviceArray, centers: Packed) -> tuple[DeviceArray, Queue]:
    """The screen's labels, and the points for which they may be wrong."""
    n_points, n_features = points.shape
    with gpu.once_per_fit():
        packed = as_packed(gpu, points)
    labels, doubts = gpu.empty(n_points, "int32"), empty_queue(gpu, n_points)
    blocks = blocks_for(n_points, TILE)
    gpu.launch(screen, blocks, THREADS, packed, centers, n_features, labels, doubts)
    return labels, doubts


def settle_doubts(
    gpu: Gpu, points: DeviceArray, centers: Packed, n_clusters: int, doubts: Queue, labels: Array
) -> None:
    """The grid is fixed, so the host need not wait to learn how many doubts there are."""
    threads = 32 * min(SETTLE_WARPS, blocks_for(n_clusters, 32))
    gpu.launch(
        settle, 8 * gpu.n_multiprocessors, threads, points, centers, n_clusters, doubts, labels
    )


def assign(gpu: Gpu, points: DeviceArray, centers: DeviceArray) -> DeviceArray:
    """Label each point exactly as the oracle does."""
    packed = as_packed(gpu, centers)
    labels, doubts = screen_points(gpu, points, packed)
    settle_doubts(gpu, points, packed, len(centers), doubts, labels)
    return labels
