"""Assign with register tiles: each thread takes SIDE points against SIDE centers."""

import math

from numba import float32, int32, uint32, uint64

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.ptx import load4, store4
from flashkm_numba.interface import Array
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

SIDE = 8  # a thread's square of distances is SIDE x SIDE
CREW = 8  # a block is CREW x CREW threads; those in one row, a crew, have the same points
DEPTH = 8  # features in shared memory at a time
THREADS = CREW * CREW
TILE = CREW * SIDE  # the block's points, and its centers at a time
SLAB = DEPTH * TILE  # slab[feature * TILE + row] is one feature of one row of a tile
CARRIED = SLAB // THREADS  # the numbers of a slab that each thread copies
BOARD = (SIDE, THREADS + 1)  # for the final merge; padded, as in lesson 9


@device
def place(owner: int, i: int) -> int:
    """Which row of a tile is the i-th of this owner, for owner < CREW and i < SIDE."""
    # exercise: Deal out the TILE rows, in aligned runs of four, so that no banks conflict.
    # starter: return SIDE * owner + i
    return 4 * CREW * (i // 4) + 4 * owner + i % 4
    # end exercise


@device
def read_strip(slab: Array, feature: int, owner: int, strip: Array) -> None:
    """Copy one feature of the owner's SIDE rows from shared memory into registers."""
    # exercise: Fill strip[0] to strip[SIDE - 1], four numbers to a load.
    for i in range(0, SIDE, 4):
        run = load4(slab, feature * TILE + place(owner, i))
        for j in range(4):
            strip[i + j] = run[j]
    # end exercise


@device
def accumulate(point_slab: Array, center_slab: Array, down: int, across: int, sums: Array) -> None:
    """Add a slab's features to sums[i, j], for point place(down, i) and center place(across, j)."""
    xs = cuda.local.array(SIDE, float32)
    cs = cuda.local.array(SIDE, float32)
    # exercise: For each of the DEPTH features, read two strips, then use every pair of them.
    feature = 0
    while feature < DEPTH:  # a `range` works too, for a few more instructions a trip
        read_strip(point_slab, feature, down, xs)
        read_strip(center_slab, feature, across, cs)
        for i in range(SIDE):
            for j in range(SIDE):
                difference = xs[i] - cs[j]
                sums[i, j] += difference * difference
        feature += 1
    # end exercise


@device
def fetch(packed: Array, slab: int, carried: Array) -> None:
    """Ask global memory for this thread's share of a slab. Only the first use will wait."""
    for i in range(0, CARRIED, 4):
        run = load4(packed, slab * SLAB + i * THREADS + 4 * cuda.threadIdx.x)
        for j in range(4):
            carried[i + j] = run[j]


@device
def stash(carried: Array, slab: Array) -> None:
    """Put what `fetch` brought into shared memory."""
    for i in range(0, CARRIED, 4):
        run = carried[i], carried[i + 1], carried[i + 2], carried[i + 3]
        store4(slab, i * THREADS + 4 * cuda.threadIdx.x, run)


@device
def best_of_crew(best: Array, label: Array, down: int, across: int) -> int:
    """The label of point place(down, across), of whose centers each member saw a share."""
    distances = cuda.shared.array(BOARD, float32)
    rivals = cuda.shared.array(BOARD, int32)
    for i in range(SIDE):
        distances[i, cuda.threadIdx.x], rivals[i, cuda.threadIdx.x] = best[i], label[i]
    cuda.syncthreads()
    least, winner = float32(math.inf), int32(0)
    for member in range(CREW):
        at = uint32(across % SIDE), uint32(CREW * down + member)
        distance, rival = distances[at], rivals[at]
        if distance < least or (distance == least and rival < winner):
            least, winner = distance, rival
    return winner


@cuda.jit
def tiled_argmin(points: Array, centers: Array, n_slabs: int, n_clusters: int, out: Array) -> None:
    """A block takes a tile of points through all tiles of centers. Both come packed as slabs."""
    point_slab = cuda.shared.array(SLAB, float32, alignment=16)
    center_slab = cuda.shared.array(SLAB, float32, alignment=16)
    next_points = cuda.local.array(CARRIED, float32)
    next_centers = cuda.local.array(CARRIED, float32)
    sums = cuda.local.array((SIDE, SIDE), float32)
    best = cuda.local.array(SIDE, float32)
    label = cuda.local.array(SIDE, int32)
    down, across = int32(cuda.threadIdx.x // CREW), int32(cuda.threadIdx.x % CREW)
    own_slabs, n_tiles = cuda.blockIdx.x * n_slabs, (n_clusters + TILE - 1) // TILE
    for i in range(SIDE):
        best[i], label[i] = math.inf, 0

    fetch(points, own_slabs, next_points)
    fetch(centers, 0, next_centers)
    for tile in range(n_tiles):
        for i in range(SIDE):
            for j in range(SIDE):
                sums[i, j] = 0
        for slab in range(n_slabs):
            stash(next_points, point_slab)
            stash(next_centers, center_slab)
            cuda.syncthreads()
            fetch(points, own_slabs + (slab + 1 if slab + 1 < n_slabs else 0), next_points)
            fetch(centers, min(tile * n_slabs + slab + 1, n_tiles * n_slabs - 1), next_centers)
            accumulate(point_slab, center_slab, down, across, sums)
            cuda.syncthreads()
        for j in range(SIDE):
            center = int32(tile * TILE + place(across, j))
            if center < n_clusters:
                for i in range(SIDE):
                    if sums[i, j] < best[i]:
                        best[i], label[i] = sums[i, j], center

    winner = best_of_crew(best, label, down, across)
    point = cuda.blockIdx.x * TILE + place(down, across)
    if across < SIDE and point < len(out):
        out[point] = winner


@device
def pack_row(rows: Array, row: int, n_slabs: int, packed: Array, at: int) -> float:
    """Write a row as row `at` of the slabs, padded with zeros, and return its squared length."""
    square = float32(0)
    first = at // TILE * n_slabs * SLAB + at % TILE
    for feature in range(n_slabs * DEPTH):
        inside = row < rows.shape[0] and feature < rows.shape[1]
        value = rows[uint64(row), uint64(feature)] if inside else float32(0)
        packed[uint64(first + feature * TILE)] = value
        square += value * value
    return square


@cuda.jit
def pack(rows: Array, n_slabs: int, packed: Array) -> None:
    """A block for each tile, and a thread for each row."""
    pack_row(rows, cuda.grid(1), n_slabs, packed, cuda.grid(1))


def as_slabs(gpu: Gpu, rows: DeviceArray, n_slabs: int) -> DeviceArray:
    n_tiles = blocks_for(len(rows), TILE)
    packed = gpu.empty(n_tiles * n_slabs * SLAB, "float32")
    gpu.launch(pack, n_tiles, TILE, rows, n_slabs, packed)
    return packed


def assign(gpu: Gpu, points: DeviceArray, centers: DeviceArray) -> DeviceArray:
    """Label each point with its nearest center."""
    n_slabs = blocks_for(points.shape[1], DEPTH)
    with gpu.once_per_fit():
        point_slabs = as_slabs(gpu, points, n_slabs)
    center_slabs = as_slabs(gpu, centers, n_slabs)
    labels = gpu.empty(len(points), "int32")
    blocks = blocks_for(len(points), TILE)
    arguments = point_slabs, center_slabs, n_slabs, len(centers), labels
    gpu.launch(tiled_argmin, blocks, THREADS, *arguments)
    return labels
