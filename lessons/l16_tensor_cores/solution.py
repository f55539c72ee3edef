"""Exact assign with a float16 screen on the tensor cores, in front of lesson 15's two steps."""

import math
from typing import Any, NamedTuple

from numba import float32, int32, uint32, uint64

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.kernels.warp import ALL_LANES, team_top_two
from flashkm_numba.gpu.ptx import from_half, load4, mma_k8, to_half
from flashkm_numba.interface import Array
from lessons.l10_register_tiles.solution import SLAB, THREADS, TILE, pack_row
from lessons.l15_certified_screen.solution import (
    ROUNDOFF,
    Packed,
    Queue,
    as_packed,
    empty_queue,
    enqueue,
    is_certain,
    screen_tile,
    settle_doubts,
    track,
)
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

BAND = 32  # rows that are packed together, and the points of one warp
STEP = 8  # features that one mma takes
PANEL = 2 * BAND  # centers that a warp scores at a time
N_DOTS = PANEL // 4  # of one point, in one lane
WARPS = 4
SUBNORMAL = 2.0**-13  # tensor cores may line up a float16 below 2**-14 as if it were that large


class Halves(NamedTuple):
    """Rows rounded to float16, in the order in which lanes want them."""

    words: Array  # uint32, two features each; flat, as [band, step, lane, 4]
    squares: Array  # each rounded row's squared length; infinity for padding
    errors: Array  # how far rounding moved each row
    largest: Array  # two numbers: the largest length, and the largest error
    n_steps: int


@device
def multiply(xs: Any, cs: Any, dots: Array, first: int) -> None:
    """Add STEP features of a band of points times a band of centers to dots[:, first : first + 8].

    With group, quad = divmod(lane, 4): xs[i] and cs[i] hold features 2 * quad and 2 * quad + 1 of
    row 8 * i + group of their bands. dots[i, first + 2 * j + e], for e in (0, 1), belongs to
    point 8 * i + group and center 8 * j + 2 * quad + e.
    """
    # exercise: Cover the 32 x 32 dots with eight calls of mma_k8, each for 16 points x 8 centers.
    for i in range(0, 4, 2):
        for j in range(4):
            at = first + 2 * j
            c0, c1, c2, c3 = dots[i, at], dots[i, at + 1], dots[i + 1, at], dots[i + 1, at + 1]
            c0, c1, c2, c3 = mma_k8(xs[i], xs[i + 1], cs[j], c0, c1, c2, c3)
            dots[i, at], dots[i, at + 1], dots[i + 1, at], dots[i + 1, at + 1] = c0, c1, c2, c3
    # end exercise


@device
def center_of(column: int, quad: int) -> int:
    """Which center of the panel dots[:, column] belongs to, in a lane with this `quad`."""
    # exercise: Read it off the docstring of `multiply`.
    # starter: return column
    return 8 * (column // 2) + 2 * quad + column % 2
    # end exercise


@device
def stays_ahead(near: Any, far: Any, point_error: Any, center_error: Any) -> bool:
    """Must the winner be the nearest center before rounding too?

    After rounding, it is at most `near` from the point, and all others are at least `far`.
    Rounding moved the point by `point_error`, and no center by more than `center_error`.
    """
    # exercise: Use the triangle inequality. These are distances, not squared distances.
    # starter: return True
    moved = point_error + center_error
    return near + moved < far - moved
    # end exercise


@device
def certify(points: Halves, point: int, centers: Halves, best: Any, runner_up: Any) -> bool:
    """Turn the two best scores into distances, each with the arithmetic's error against it."""
    square, two, zero = points.squares[point], float32(2), float32(0)
    reach = math.sqrt(square) + centers.largest[0] + float32(SUBNORMAL)
    drift = float32(2 * ROUNDOFF) * float32(STEP * (points.n_steps + 1)) * (reach * reach)
    near = math.sqrt(max(square + two * (best + drift), zero))
    far = math.sqrt(max(square + two * (runner_up - drift), zero))
    return stays_ahead(near, far, points.errors[point], centers.largest[1])


@device
def fragments(rows: Halves, band: int, step: int) -> Any:
    """This lane's four words. The warp reads 512 adjacent bytes."""
    return load4(rows.words, 4 * (32 * (band * rows.n_steps + step) + cuda.laneid))


@cuda.jit
def half_screen(points: Halves, centers: Halves, labels: Array, doubts: Queue) -> None:
    """A warp takes a band of points through all panels of centers; four lanes share each point."""
    dots = cuda.local.array((4, N_DOTS), float32)
    best = cuda.local.array(4, float32)
    second = cuda.local.array(4, float32)
    label = cuda.local.array(4, int32)
    band, group, quad = cuda.grid(1) // 32, cuda.laneid // 4, cuda.laneid % 4
    if band * BAND >= len(labels):
        return
    for i in range(4):
        best[i], second[i], label[i] = math.inf, math.inf, 0

    for panel in range(len(centers.squares) // PANEL):
        for i in range(4):
            for j in range(N_DOTS):
                dots[i, j] = 0
        for step in range(points.n_steps):
            xs = fragments(points, band, step)
            left = fragments(centers, 2 * panel, step)
            right = fragments(centers, 2 * panel + 1, step)
            multiply(xs, left, dots, 0)
            multiply(xs, right, dots, N_DOTS // 2)
        for j in range(N_DOTS):
            center = int32(panel * PANEL + center_of(j, quad))
            half_square = float32(0.5) * centers.squares[uint64(center)]
            for i in range(4):
                score = half_square - dots[i, j]
                best[i], second[i], label[i] = track(best[i], second[i], label[i], score, center)

    for i in range(4):
        first, runner_up, winner = team_top_two(best[i], second[i], label[i], 4, ALL_LANES)
        point = band * BAND + 8 * i + group
        if quad == 0 and point < len(labels):
            labels[point] = winner
            if not certify(points, point, centers, first, runner_up):
                enqueue(doubts, point)


@cuda.jit
def recheck(
    points: Array, centers: Packed, doubts: Queue, scratch: Array, labels: Array, hard: Queue
) -> None:
    """Gather the doubts into tiles, and put those through lesson 15's float32 screen."""
    lengths = cuda.shared.array(TILE, float32)
    n_doubts = doubts.size[0]
    for first in range(cuda.blockIdx.x * TILE, n_doubts, cuda.gridDim.x * TILE):
        point = doubts.points[min(first + cuda.threadIdx.x, n_doubts - 1)]
        square = pack_row(points, point, centers.n_slabs, scratch, cuda.grid(1))
        lengths[cuda.threadIdx.x] = math.sqrt(square)
        cuda.syncthreads()
        row, label, gap = screen_tile(scratch, centers)
        if first + row < n_doubts:
            point = doubts.points[first + row]
            labels[point] = label
            if not is_certain(gap, lengths[row], centers.longest[0], points.shape[1]):
                enqueue(hard, point)
        cuda.syncthreads()


@cuda.jit
def round_and_pack(rows: Array, halves: Halves) -> None:
    """A thread for each row. The error is measured, which beats any worst case."""
    row = cuda.grid(1)
    band, i, group = row // BAND, row % BAND // 8, row % 8
    square, error = float32(0), float32(0)
    for pair in range(4 * halves.n_steps):
        word = uint32(0)
        for e in range(2):
            inside = row < rows.shape[0] and 2 * pair + e < rows.shape[1]
            value = rows[uint64(row), uint64(2 * pair + e)] if inside else float32(0)
            bits = to_half(value)
            rounded = from_half(bits)
            word = uint32(word | uint32(bits) << uint32(16 * e))
            square += rounded * rounded
            error += (value - rounded) * (value - rounded)
        step, lane = pair // 4, 4 * group + pair % 4
        halves.words[uint64(4 * (32 * (band * halves.n_steps + step) + lane) + i)] = word
    error = math.sqrt(error) * float32(1.0625)  # rounded up, past the error of its own sum
    halves.squares[row] = square if row < len(rows) else float32(math.inf)
    halves.errors[row] = error
    cuda.atomic.max(halves.largest, 0, math.sqrt(square))
    cuda.atomic.max(halves.largest, 1, error)


def as_halves(gpu: Gpu, rows: DeviceArray) -> Halves:
    n_panels, n_steps = blocks_for(len(rows), PANEL), blocks_for(rows.shape[1], STEP)
    n_rows = n_panels * PANEL
    words = gpu.empty(n_rows * n_steps * STEP // 2, "uint32")
    squares, errors = gpu.empty(n_rows, "float32"), gpu.empty(n_rows, "float32")
    halves = Halves(words, squares, errors, gpu.zeros(2, "float32"), n_steps)
    gpu.launch(round_and_pack, n_panels, PANEL, rows, halves)
    return halves


def screen_points(gpu: Gpu, points: DeviceArray, centers: DeviceArray) -> tuple[DeviceArray, Queue]:
    """The float16 screen's labels, and the points for which they may be wrong."""
    with gpu.once_per_fit():
        halves = as_halves(gpu, points)
    labels, doubts = gpu.empty(len(points), "int32"), empty_queue(gpu, len(points))
    blocks = blocks_for(len(points), WARPS * BAND)
    gpu.launch(half_screen, blocks, 32 * WARPS, halves, as_halves(gpu, centers), labels, doubts)
    return labels, doubts


def recheck_doubts(
    gpu: Gpu, points: DeviceArray, centers: Packed, doubts: Queue, labels: DeviceArray
) -> Queue:
    """Relabel the doubts in float32, and return those that are still not proven."""
    blocks = min(blocks_for(len(points), TILE), 6 * gpu.n_multiprocessors)
    scratch = gpu.empty(blocks * centers.n_slabs * SLAB, "float32")
    hard = empty_queue(gpu, len(points))
    gpu.launch(recheck, blocks, THREADS, points, centers, doubts, scratch, labels, hard)
    return hard


def assign(gpu: Gpu, points: DeviceArray, centers: DeviceArray) -> DeviceArray:
    """Label each point exactly as the oracle does."""
    labels, doubts = screen_points(gpu, points, centers)
    packed = as_packed(gpu, centers)
    hard = recheck_doubts(gpu, points, packed, doubts, labels)
    settle_doubts(gpu, points, packed, len(centers), hard, labels)
    return labels
