"""The rows that empty clusters take: by descending distance, then by index.

Sorting all rows would be a waste, so a *radix select* finds the last row that is wanted, digit by
digit. One block does that for a problem, and cannot afford to look at every row. It first selects
among the *leaders*, the largest distances of groups of rows, and then within the winning groups:
any row outside those comes after all of their leaders.
"""

from numba import int32, int64, uint32

from flashkm_numba.bits import float64_bits
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device, entry, per_row, stretch
from flashkm_numba.gpu.kernels.warp import ALL_LANES, warp_max, warp_prefix_sum
from flashkm_numba.gpu.kernels.wide import clear
from flashkm_numba.interface import Array

_DIGIT_BITS = 5  # so that a lane has a bin of the histogram
_DISTANCE_DIGITS, _INDEX_DIGITS = 13, 6
_LAST_INDEX = 2**30 - 1
_OUT = -1.0  # the distance of a row of no weight


@cuda.jit
def lead_groups(
    groups: Array, wanted: Array, weights: Array, distances: Array, leaders: Array
) -> None:
    """A warp a group."""
    group = cuda.grid(1) >> 5
    problem, first, last = entry(groups, min(group, len(groups) - 1))
    if group >= len(groups) or not wanted[problem]:
        return
    farthest = _OUT
    for row in range(first + cuda.laneid, last, 32):
        if per_row(weights, row) > 0:
            farthest = max(farthest, distances[row])
        else:
            distances[row] = _OUT
    farthest = warp_max(farthest)
    if cuda.laneid == 0:
        leaders[group] = farthest


@device
def _candidate(values: Array, groups: Array, group_bits: int, i: int) -> tuple[int, int]:
    """A key that sorts as the distance does, or -1, and its index. No groups means all values."""
    index = int32(i)
    if len(groups):
        index = int32((groups[uint32(i >> group_bits)] << group_bits) + (i & (1 << group_bits) - 1))
    key = float64_bits(values[uint32(index)]) if index < len(values) else int64(-1)
    return max(key, -1), index


@device
def _find_bin(histogram: Array, wanted: int) -> tuple[int, int, int]:
    """The first bin that reaches the wanted count, or the last; what it holds; and those before."""
    count = histogram[cuda.laneid]
    reached = warp_prefix_sum(count)
    lane = cuda.ffs(cuda.ballot_sync(ALL_LANES, reached >= wanted or cuda.laneid == 31)) - 1
    before = cuda.shfl_sync(ALL_LANES, int32(reached - count), lane)
    return lane, cuda.shfl_sync(ALL_LANES, count, lane), before


@device
def _select(values: Array, groups: Array, group_bits: int, wanted: int, picked: Array) -> int:
    """A block lists the indices of the `wanted` largest values, in any order: how many it found.

    The cutoff is a key and, among equal keys, a rank that falls as the index rises.
    """
    histogram = cuda.shared.array(32, int32)
    n_candidates = len(groups) << group_bits if len(groups) else len(values)
    least_key, least_rank = int64(0), int64(0)
    for digit in range(_DISTANCE_DIGITS + _INDEX_DIGITS - 1, -1, -1):
        by_rank = digit < _INDEX_DIGITS
        shift = _DIGIT_BITS * (digit if by_rank else digit - _INDEX_DIGITS)
        clear(histogram, 32)
        for i in range(cuda.threadIdx.x, n_candidates, cuda.blockDim.x):
            key, index = _candidate(values, groups, group_bits, i)
            excess = key - least_key
            if by_rank:
                excess = _LAST_INDEX - index - least_rank if excess == 0 else -1
            if 0 <= excess >> shift < 32:
                cuda.atomic.add(histogram, 31 - (excess >> shift), 1)
        cuda.syncthreads()
        place, count, before = _find_bin(histogram, wanted)
        cuda.syncthreads()
        if by_rank:
            least_rank += int64(31 - place) << shift
        else:
            least_key += int64(31 - place) << shift
        wanted -= before
        if count <= wanted:
            break
    clear(histogram, 1)
    for i in range(cuda.threadIdx.x, n_candidates, cuda.blockDim.x):
        key, index = _candidate(values, groups, group_bits, i)
        if key > least_key or (key == least_key and _LAST_INDEX - index >= least_rank):
            picked[cuda.atomic.add(histogram, 0, 1)] = index
    cuda.syncthreads()
    count = histogram[0]
    cuda.syncthreads()
    return count


@cuda.jit(launch_bounds=1024)
def pick_farthest(
    row_starts: Array, group_starts: Array, center_starts: Array, group_bits: int, wanted: Array,
    distances: Array, leaders: Array, picked: Array, found: Array,
) -> None:  # fmt: skip
    """A block a problem. From its first center on, `picked` lists its groups and its rows."""
    problem = cuda.blockIdx.x
    base, count = center_starts[problem], wanted[problem]
    for level in range(2):
        if count:
            first, n_values = stretch(row_starts if level else group_starts, problem)
            values = (distances if level else leaders)[first : first + n_values]
            groups = picked[0, base : base + level * count]
            count = _select(values, groups, group_bits, wanted[problem], picked[level, base:])
    if cuda.threadIdx.x == 0:
        found[problem] = count
