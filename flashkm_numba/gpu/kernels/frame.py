"""The frame in which low precision works best: rows shifted to the origin and scaled to size 1.

It comes from a sample, by medians, so a few wild rows don't spoil it. It decides only how many
rows a screen can certify, never a label.
"""

import math
from typing import Any, NamedTuple

from numba import float32, float64, int32, uint32, uint64

from flashkm_numba.bits import bits_float64, float64_bits
from flashkm_numba.exact import product
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import Storage, device, per_row, reader, specialized, stretch
from flashkm_numba.gpu.kernels.warp import ALL_LANES, warp_max
from flashkm_numba.gpu.ptx import rows_of
from flashkm_numba.interface import Array

SAMPLES = 16  # rows for each lane
_EXPONENT = 0x7FF << 52


class Frame(NamedTuple):
    shifts: Array  # float64 [n_problems, n_features]
    spreads: Array  # int64 [n_problems, 2]: bits of the widest typical spread, and of a fallback
    inverse_lengths: Array  # float64, per row: 1 / |x| for the angular metrics, else 1
    order: Array  # int32: the rows by their `local_frames`; empty if each problem has one frame


@device
def row_at(order: Array, place: int) -> int:
    """The row of `points` whose rounded copy is at this place."""
    return uint32(order[uint32(place)] if len(order) else int32(place))


@device
def frame_scale(frame: Frame, problem: int) -> float:
    """The power of two that brings the widest feature's spread to 1 / 16."""
    spread = frame.spreads[uint32(problem), 0]
    if spread == 0:
        spread = frame.spreads[uint32(problem), 1]
    exponent = (spread >> 52) - 1023 if spread else 0
    return bits_float64((1023 - 4 - max(exponent, -1000)) << 52)


@device
def framed(frame: Frame, problem: int, feature: int, value: float, scale: float) -> Any:
    """A coordinate in the frame, rounded to float32."""
    return float32((value - frame.shifts[uint32(problem), uint64(feature)]) * scale)


@device
def _warp_median(value: float) -> float:
    rank = 0
    for other in range(32):
        rival = cuda.shfl_sync(ALL_LANES, value, other)
        rank += rival < value or (rival == value and other < cuda.laneid)
    return cuda.shfl_sync(ALL_LANES, value, cuda.ffs(cuda.ballot_sync(ALL_LANES, rank == 16)) - 1)


@specialized
def frame_kernel(dtype: str) -> Any:
    """A warp for each feature of each problem. Each lane averages rows from all over it."""
    read, narrow = reader(dtype), Storage(dtype, False).narrow

    @cuda.jit
    def find_frame(points: Array, row_starts: Array, frame: Frame, shifted: int) -> None:
        problem, feature = divmod(cuda.grid(1) >> 5, frame.shifts.shape[1])
        if problem >= len(frame.shifts):
            return
        points = rows_of(points, problem)
        first, n_rows = stretch(row_starts, problem)
        sample = cuda.local.array(SAMPLES, float64)
        mean = 0.0
        for i in range(SAMPLES):
            row = first + (32 * i + cuda.laneid) * n_rows // (32 * SAMPLES)
            sample[i] = product(read(points, row, feature), per_row(frame.inverse_lengths, row))
        for i in range(SAMPLES):
            sample[i] = sample[i] if math.isfinite(sample[i]) else 0.0
            mean += sample[i] / SAMPLES
        middle = _warp_median(mean)
        deviation = 0.0
        for i in range(SAMPLES):
            deviation += abs(sample[i] - middle) / SAMPLES
        spread, fallback = _warp_median(deviation), warp_max(deviation)
        if cuda.laneid == 0:
            # A round shift, or none, leaves small integers and float16 data exact in float16.
            unit = bits_float64(float64_bits(spread / 16) & _EXPONENT)
            rounder = unit * (1.5 * 2.0**52)
            wanted = shifted and abs(middle) > spread / 4
            shift = (middle + rounder) - rounder if wanted else 0.0
            frame.shifts[problem, feature] = float64(float32(shift)) if narrow else shift
            cuda.atomic.max(frame.spreads, (problem, 0), float64_bits(spread))
            cuda.atomic.max(frame.spreads, (problem, 1), float64_bits(max(fallback, abs(middle))))

    return find_frame
