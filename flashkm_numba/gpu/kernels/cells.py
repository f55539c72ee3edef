"""In up to three dimensions, a map of which centers can be the nearest anywhere in each cell.

A box around most centers is cut into `side` slices each way. Let `a` be the center nearest to a
cell's middle `m`. How much farther another center `c` is than `a`, in squared distance, is linear
in the position. So within the cell it is at least its value at `m`, less `size . |c - a|`.
If that is positive, `c` never wins there.

The same test on a whole *brick* of cells leaves a short list of centers for each cell to try.
"""

import math
from typing import Any, NamedTuple

from numba import float32, float64, int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import Batch, device, is_running, stretch
from flashkm_numba.gpu.kernels.warp import across_warps, warp_argmin, warp_max
from flashkm_numba.gpu.ptx import load4, store4
from flashkm_numba.interface import Array

LIST_LENGTH = 128
_FEWEST_TRIMMED = 256  # centers; with fewer, a stray one is not worth guarding against
_LOW, _DENSITY = 0, 1  # the lines of a box
_BRICK, _CELL = 0, 1  # a thread's two regions
_MIDDLE, _SIZE = 0, 1  # the lines of a region
_BLUR = 2.0**-18  # of the box; rounding, here and in `find_cell`, moves nothing half as far


class Cells(NamedTuple):
    boxes: Array  # float64 [n_problems, 2, 3]: the lowest corner, and the slices in a unit
    lists: Array  # uint16 [all cells, LIST_LENGTH]: a count, then labels; 0 if they overflow
    spots: Array  # flat: the centers, each padded to four values
    side: int
    most_shortlisted: int


@device
def find_cell(cells: Cells, problem: int, corner: Array, density: Array, row: Array) -> int:
    """The cell of a row, or -1 if it is outside. `corner` and `density` hold the problem's box."""
    cell, inside = int32(problem), True
    for feature in range(len(corner)):
        position = float32(row[feature] - corner[feature]) * density[feature]
        inside &= (position >= 0) & (position < float32(cells.side))
        cell = int32(cell * cells.side + int32(position if inside else float32(0)))
    return cell if inside else int32(-1)


@device
def read_box(cells: Cells, problem: int, corner: Array, density: Array) -> None:
    for feature in range(len(corner)):
        corner[feature] = cells.boxes[uint32(problem), _LOW, feature]
        density[feature] = cells.boxes[uint32(problem), _DENSITY, feature]


def count_bricks(side: int, n_features: int, threads: int) -> int:
    """Of one problem. 256 threads make a brick of 256, of 16 x 16 or of 4 x 8 x 8 cells."""
    edges = (2 ** ((threads.bit_length() - 1 + f) // n_features) for f in range(n_features))
    return math.prod(-(-side // edge) for edge in edges)


@device
def _lower_end(value: float, trimmed: bool) -> float:
    """Of the block's values: the least or, `trimmed`, the largest of the warps' least."""
    each = across_warps(cuda.shared.array(32, float64), -warp_max(-value))
    sign = 1.0 if trimmed else -1.0
    return sign * warp_max(sign * each if each < math.inf else -math.inf)


@device
def _find_box(centers: Array, side: int, box: Array) -> float:
    """A roomy box around the bulk of these centers, in float32 numbers, and its longest edge.

    A stray center would stretch the box until all others share a cell. So the centers are dealt to
    the warps, and the box covers the range that all warps agree on.

    Where squares could underflow or overflow, its density is NaN, which puts all rows outside.
    """
    low, high = cuda.local.array(3, float64), cuda.local.array(3, float64)
    for feature in range(3):
        low[feature], high[feature] = math.inf, -math.inf
    n_warps = cuda.blockDim.x >> 5
    seat = (cuda.threadIdx.x >> 5) + cuda.laneid  # or a warp could get one column of a lattice
    center = uint32(cuda.laneid * n_warps + (seat & n_warps - 1))
    trimmed, widest = len(centers) >= _FEWEST_TRIMMED, 0.0
    while center < len(centers):
        for feature in range(3):
            value = float64(centers[center, min(feature, centers.shape[1] - 1)])
            low[feature], high[feature] = min(low[feature], value), max(high[feature], value)
        center = uint32(center + cuda.blockDim.x)
    for feature in range(3):
        low[feature] = _lower_end(low[feature], trimmed)
        high[feature] = max(low[feature], -_lower_end(-high[feature], trimmed))
        widest = max(widest, high[feature] - low[feature])
    for feature in range(3):
        extent = high[feature] - low[feature]
        margin = 0.375 * extent + 0.125 * widest
        density = float32(side) / float32(extent + 2 * margin)
        box[_LOW, feature] = float32(low[feature] - margin)
        usable = 1e-12 < widest < 1e15 and abs(box[_LOW, feature]) < 2.0**22 * widest
        box[_DENSITY, feature] = density if usable else math.nan
    return max(2 * widest, 1e-300)


@device
def _locate(
    brick: int, side: int, n_features: int, box: Array, scale: float, regions: Array
) -> int:
    """Write down the middle and size of this brick and of this thread's cell; that cell, or -1."""
    cell, thread, inside = int32(0), uint32(cuda.threadIdx.x), True
    for feature in range(3):
        corner, index, edge, size = int32(0), int32(0), int32(0), float32(0)
        if feature < n_features:
            bits = uint32(cuda.ffs(cuda.blockDim.x) - 1 + feature) // uint32(n_features)
            brick, along = divmod(uint32(brick), uint32((side + (1 << bits) - 1) >> bits))
            corner = int32(along << bits)
            index, thread = int32(corner + thread % (1 << bits)), uint32(thread >> bits)
            edge = int32(min(1 << bits, side - corner))
            size = float32(scale) / float32(box[_DENSITY, feature])
            cell, inside = int32(cell * side + index), inside and index < side
        regions[_BRICK, _MIDDLE, feature] = (float32(corner) + float32(0.5) * float32(edge)) * size
        regions[_BRICK, _SIZE, feature] = float32(edge) * size
        regions[_CELL, _MIDDLE, feature] = (float32(index) + float32(0.5)) * size
        regions[_CELL, _SIZE, feature] = size
    return cell if inside else int32(-1)


@device
def _in_box(centers: Array, center: int, box: Array, scale: float) -> Any:
    """A center's three coordinates and its label, all as float32."""
    spot = cuda.local.array(3, float32)
    for feature in range(3):
        inside = feature < centers.shape[1]
        spot[feature] = (centers[center, feature] - box[_LOW, feature]) * scale if inside else 0.0
    return spot[0], spot[1], spot[2], float32(center)


@device
def _squared_distance(spot: Any, region: Array) -> Any:
    middle = region[_MIDDLE]
    x, y, z = spot[0] - middle[0], spot[1] - middle[1], spot[2] - middle[2]
    return x * x + y * y + z * z


@device
def _blurred(least: Any, region: Array) -> Any:
    size = region[_SIZE]
    return least + float32(_BLUR) * (least + math.sqrt(least) + size[0] + size[1] + size[2])


@device
def _may_win(spot: Any, nearest: Any, reach: Any, region: Array) -> bool:
    """`reach` is the `_blurred` squared distance from `nearest` to the region's middle."""
    for feature in range(3):
        reach += (region[_SIZE, feature] + float32(_BLUR)) * abs(spot[feature] - nearest[feature])
    return not _squared_distance(spot, region) > reach  # nor is NaN a proof


@device
def _shortlist(
    centers: Array, box: Array, scale: float, brick: Array, table: Array, room: int
) -> int:
    """A block writes down the centers that may win in its brick. Their count, or 0 if too many."""
    count, board = cuda.shared.array(1, int32), cuda.shared.array(32, float64)
    if cuda.threadIdx.x == 0:
        count[0] = 0
    least, label, center = float32(math.inf), int32(0), uint32(cuda.threadIdx.x)
    while center < len(centers):
        distance = _squared_distance(_in_box(centers, center, box, scale), brick)
        least, label = min(least, distance), int32(center) if distance < least else label
        center = uint32(center + cuda.blockDim.x)
    least, label = warp_argmin(least, label)
    winner = warp_argmin(across_warps(board, float64(least)), across_warps(board, float64(label)))
    nearest = _in_box(centers, uint32(winner[1]), box, scale)
    reach, center = _blurred(_squared_distance(nearest, brick), brick), uint32(cuda.threadIdx.x)
    while center < len(centers):
        spot = _in_box(centers, center, box, scale)
        if _may_win(spot, nearest, reach, brick):
            place = cuda.atomic.add(count, 0, 1)
            if place < room:
                store4(table, 4 * place, spot)
        center = uint32(center + cuda.blockDim.x)
    cuda.syncthreads()
    return count[0] if count[0] <= room else int32(0)


@device
def _list_rivals(table: Array, n_listed: int, cell: Array, labels: Array) -> None:
    least, place, count = float32(math.inf), int32(0), uint32(0)
    for i in range(n_listed):
        distance = _squared_distance(load4(table, 4 * i), cell)
        least, place = min(least, distance), int32(i) if distance < least else place
    reach = _blurred(least, cell)
    for i in range(n_listed):
        spot = load4(table, 4 * i)
        if _may_win(spot, load4(table, 4 * place), reach, cell):
            count = uint32(count + 1)
            labels[min(count, uint32(LIST_LENGTH - 1))] = int32(spot[3])
    labels[0] = count if count < LIST_LENGTH else uint32(0)


@device
def _pad_centers(centers: Array, first: int, step: int, spots: Array) -> None:
    center, last = uint32(first), uint32(centers.shape[1] - 1)
    while center < len(centers):
        x, y, z = centers[center, 0], centers[center, min(uint32(1), last)], centers[center, last]
        store4(spots, 4 * center, (x, y, z, z))
        center = uint32(center + step)


@cuda.jit
def map_cells(centers: Array, batch: Batch, cells: Cells) -> None:
    """A block a brick, and a thread a cell. Lengths are in units of the box."""
    n_problems, n_features = len(cells.boxes), centers.shape[1]
    n_bricks, threads = uint32(cuda.gridDim.x // n_problems), cuda.blockDim.x
    problem, brick = divmod(uint32(cuda.blockIdx.x), n_bricks)
    if not is_running(batch, problem):
        return
    base, n_clusters = stretch(batch.center_starts, problem)
    own, table = centers[base : base + n_clusters], cuda.shared.array(0, float32)
    box, regions = cuda.local.array((2, 3), float64), cuda.local.array((2, 2, 3), float32)
    _pad_centers(
        own, brick * threads + cuda.threadIdx.x, n_bricks * threads, cells.spots[4 * base :]
    )
    scale = 1 / _find_box(own, cells.side, box)
    cell = _locate(brick, cells.side, n_features, box, scale, regions)
    n_listed = _shortlist(own, box, scale, regions[_BRICK], table, cells.most_shortlisted)
    if cell == 0:
        for feature in range(3):
            cells.boxes[problem, _LOW, feature] = box[_LOW, feature]
            cells.boxes[problem, _DENSITY, feature] = box[_DENSITY, feature]
    if cell >= 0:
        labels = cells.lists[problem * (len(cells.lists) // n_problems) + cell]
        _list_rivals(table, n_listed, regions[_CELL], labels)
