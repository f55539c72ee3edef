"""Reductions and scans within a warp, by shuffles.

A *team* is an aligned group of `size` lanes, a power of two, and `mask` names its lanes. All of
them must make the call.
"""

import math
from typing import Any

from numba import int32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.interface import Array

ALL_LANES = 0xFFFFFFFF


@device
def team_mask(size: int) -> int:
    """The lanes of this lane's team."""
    return uint32(((1 << size) - 1) << (cuda.laneid & -size))


@device
def team_sum(value: Any, size: int, mask: int) -> Any:
    """Give every lane its team's sum. Floats are added in the same order on every run."""
    for level in range(5):
        hop = 16 >> level
        if hop < size:
            value += cuda.shfl_xor_sync(mask, value, hop)
    return value


@device
def team_argmin(distance: Any, label: int, size: int, mask: int) -> tuple[Any, int]:
    """Give every lane its team's smallest distance and its label; ties go to the lower label."""
    for level in range(5):
        hop = 16 >> level
        if hop < size:
            rival_distance = cuda.shfl_xor_sync(mask, distance, hop)
            rival_label = cuda.shfl_xor_sync(mask, label, hop)
            if rival_distance < distance or (rival_distance == distance and rival_label < label):
                distance, label = rival_distance, rival_label
    return distance, label


@device
def team_top_two(
    best: Any, runner_up: Any, label: int, size: int, mask: int
) -> tuple[Any, Any, int]:
    """Merge each lane's two smallest scores, and the label of its smallest, over the team."""
    for level in range(5):
        hop = 16 >> level
        if hop < size:
            rival = cuda.shfl_xor_sync(mask, best, hop)
            rival_runner_up = cuda.shfl_xor_sync(mask, runner_up, hop)
            rival_label = cuda.shfl_xor_sync(mask, label, hop)
            runner_up = min(min(runner_up, rival_runner_up), max(best, rival))
            label = rival_label if rival < best else label
            best = min(best, rival)
    return best, runner_up, label


@device
def warp_sum(value: Any) -> Any:
    """Give every lane the warp's sum."""
    return team_sum(value, 32, ALL_LANES)


@device
def warp_argmin(distance: Any, label: int) -> tuple[Any, int]:
    """Give every lane the warp's smallest distance and its label."""
    return team_argmin(distance, label, 32, ALL_LANES)


@device
def warp_max(value: Any) -> Any:
    """Give every lane the warp's largest value."""
    for level in range(5):
        value = max(value, cuda.shfl_xor_sync(ALL_LANES, value, 16 >> level))
    return value


@device
def across_warps(board: Array, value: float) -> float:
    """Lane w of every warp gets warp w's value, through 32 shared floats; spare lanes get inf."""
    cuda.syncthreads()
    if cuda.laneid == 0:
        board[cuda.threadIdx.x >> 5] = value
    cuda.syncthreads()
    return board[cuda.laneid] if cuda.laneid < cuda.blockDim.x >> 5 else math.inf


@device
def warp_prefix_sum(count: int) -> int:
    """The sum of an int32 over this lane and all lower ones."""
    for level in range(5):
        hop = 1 << level
        below = cuda.shfl_up_sync(ALL_LANES, count, hop)
        if cuda.laneid >= hop:
            count = int32(count + below)
    return count


@device
def among_warps(board: Array, count: int) -> tuple[int, int]:
    """Given a count in each warp's last lane: the sum over the lower warps, and that over all.

    `board` is 32 shared int32.
    """
    warp = cuda.threadIdx.x >> 5
    cuda.syncthreads()
    if cuda.laneid == 31:
        board[warp] = count
    cuda.syncthreads()
    own = board[cuda.laneid] if cuda.laneid < cuda.blockDim.x >> 5 else int32(0)
    end = warp_prefix_sum(own)
    return cuda.shfl_sync(ALL_LANES, int32(end - own), warp), cuda.shfl_sync(ALL_LANES, end, 31)


@device
def block_prefix_sum(board: Array, count: int) -> tuple[int, int]:
    """The sum of an int32 over the block's lower threads, and that over all of them."""
    end = warp_prefix_sum(int32(count))
    before, total = among_warps(board, end)
    return int32(before + end - count), total


@device
def reserve(counters: Array, index: Any, count: int) -> int:
    """Claim `count` places in a list for each lane, with one atomic a warp; the lane's first."""
    end = warp_prefix_sum(int32(count))
    base = int32(0)
    if cuda.laneid == 31 and end > 0:
        base = cuda.atomic.add(counters, index, end)
    return int32(cuda.shfl_sync(ALL_LANES, base, 31) + end - count)


@device
def take_ticket(counters: Array, bucket: int) -> int:
    """Count this lane in its bucket, if that is not negative, and return its rank there.

    Lanes with the same bucket share one atomic, so skewed buckets cost less, not more.
    """
    peers = uint32(cuda.match_any_sync(ALL_LANES, int32(bucket)))
    leader = cuda.ffs(peers) - 1
    base = int32(0)
    if cuda.laneid == leader and bucket >= 0:
        base = cuda.atomic.add(counters, uint32(bucket), int32(cuda.popc(peers)))
    lower_peers = uint32(peers & ((1 << cuda.laneid) - 1))
    return int32(cuda.shfl_sync(ALL_LANES, base, leader) + cuda.popc(lower_peers))
