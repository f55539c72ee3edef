"""Several frames for one problem, since a screen's error grows with a row's length in its frame.

Frame 0 is the problem's own. Each other one has a row as its origin, its *pivot*, and takes the
clusters that lie near that. The rows are then put in order of their frames. Every row still meets
every center, rounded in the row's frame, so none of this can change a label.
"""

import math
from typing import Any, NamedTuple

from numba import float64, int32, int64, uint32

from flashkm_numba.bits import bits_float64, float64_bits
from flashkm_numba.exact import product
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device, entry, per_row, reader, specialized
from flashkm_numba.gpu.kernels.frame import Frame, frame_scale
from flashkm_numba.gpu.kernels.pack import REACH
from flashkm_numba.gpu.kernels.warp import ALL_LANES, warp_argmin, warp_prefix_sum
from flashkm_numba.gpu.kernels.wide import clear
from flashkm_numba.gpu.ptx import rows_of
from flashkm_numba.interface import Array

_ZOOM = 2.0**7  # of a pivot's frame, so that tight clusters stay clear of float16's subnormals
_NEARER = 4.0  # a center's squared distance to a pivot must be so much less than to the origin


class Members(NamedTuple):
    """Who belongs to which of at most 32 frames."""

    of_centers: Array  # int32: each center's frame
    sizes: Array  # int32: each frame's rows; made as zeros


@specialized
def pivots_kernel(dtype: str) -> Any:
    """A block a frame. Pivots are evenly spaced among the rows, so crowded places get the most."""
    read = reader(dtype)

    @cuda.jit
    def take_pivots(points: Array, n_rows: int, whole: Frame, frames: Frame) -> None:
        own, rows = cuda.blockIdx.x, rows_of(points, 0)
        row = (2 * own - 1) * n_rows // (2 * cuda.gridDim.x - 2)
        for feature in range(cuda.threadIdx.x, rows.shape[1], cuda.blockDim.x):
            shift = whole.shifts[0, feature]
            if own:  # a row and not a mean: `pack_rows` needs float32 shifts for plain rows
                shift = product(read(rows, row, feature), per_row(whole.inverse_lengths, row))
            frames.shifts[own, feature] = shift
        if cuda.threadIdx.x < 2:
            spread = bits_float64(whole.spreads[0, cuda.threadIdx.x])
            frames.spreads[own, cuda.threadIdx.x] = float64_bits(spread / _ZOOM if own else spread)

    return take_pivots


@cuda.jit
def join_frames(centers: Array, cluster_sizes: Array, frames: Frame, members: Members) -> None:
    """A warp a center, and a lane a frame."""
    center, own = cuda.grid(1) >> 5, min(uint32(cuda.laneid), uint32(len(frames.shifts) - 1))
    if center >= len(centers):
        return
    distance, feature = 0.0, uint32(0)
    while feature < centers.shape[1]:
        gap = float64(centers[center, feature]) - frames.shifts[own, feature]
        distance, feature = distance + gap * gap, uint32(feature + 1)
    if own:  # far out in a zoomed frame, the screen would not reach the center's rows
        in_reach = math.sqrt(distance) * frame_scale(frames, own) < REACH / 8
        distance = _NEARER * distance if in_reach else math.inf
    _, nearest = warp_argmin(distance, int32(own))
    if cuda.laneid == 0:
        members.of_centers[center] = nearest
        cuda.atomic.add(members.sizes, nearest, int32(cluster_sizes[center]))


@device
def _ends(members: Members, piece: int) -> tuple[int, int]:
    """Lane f learns how many pieces of so many rows frame f has, and where they end."""
    size = members.sizes[cuda.laneid] if cuda.laneid < len(members.sizes) else int32(0)
    count = int32((size + piece - 1) // piece)
    return count, warp_prefix_sum(count)


@cuda.jit
def cut_frames(members: Members, piece: int, pieces: Array) -> None:
    """A warp a line of what `schedule.pieces` would give. The lines left over have no rows."""
    line = cuda.grid(1) >> 5
    (size, end), (count, end_line) = _ends(members, 1), _ends(members, piece)
    mine = end_line - count <= line < end_line
    first = int64(end - size) + (line - (end_line - count)) * piece
    if mine:
        last = min(first + piece, end)
        pieces[line, 0], pieces[line, 1], pieces[line, 2] = cuda.laneid, first, last
    if not cuda.any_sync(ALL_LANES, mine) and cuda.laneid < 3 and line < len(pieces):
        pieces[line, cuda.laneid] = 0


@cuda.jit
def order_rows(
    spans: Array, labels: Array, members: Members, taken: Array, row_starts: Array, order: Array
) -> None:
    """A block a span. It counts its rows, reserves their places in `taken`, and fills those."""
    _, first, last = entry(spans, cuda.blockIdx.x)
    places, thread = cuda.shared.array(32, int32), cuda.threadIdx.x
    clear(places, 32)
    for row in range(first + thread, last, cuda.blockDim.x):
        cuda.atomic.add(places, uint32(members.of_centers[labels[row]]), 1)
    cuda.syncthreads()
    size, end = _ends(members, 1)
    if thread < len(taken):
        places[thread] = end - size + cuda.atomic.add(taken, thread, places[thread])
        if cuda.blockIdx.x == 0:
            row_starts[thread] = end - size
    cuda.syncthreads()
    for row in range(first + thread, last, cuda.blockDim.x):
        order[cuda.atomic.add(places, uint32(members.of_centers[labels[row]]), 1)] = row
