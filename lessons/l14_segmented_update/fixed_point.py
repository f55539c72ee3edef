"""Into fixed point and out again: the two small kernels around lesson 14's exact update."""

from numba import int32, uint64

from flashkm_numba.bits import float32_bits
from flashkm_numba.exact import LIMB_BITS, to_float_pair
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.warp import warp_max
from flashkm_numba.interface import Array
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for

THREADS = 128
LEAST_SHARE = 32
# A float32 with e in its exponent field is below 2**(e - 126), and a multiple of 2**(e - 150).
TOP_EXPONENT, HIGH_BIAS, LOW_BIAS = 255, 126, 150


@cuda.jit
def survey(values: Array, extremes: Array) -> None:
    """The largest exponent of any nonzero value, and how far the least lies below the top."""
    height, depth = int32(0), int32(0)
    for i in range(cuda.grid(1), len(values), cuda.gridsize(1)):
        bits = float32_bits(abs(values[uint64(i)]))
        if bits:
            height = max(height, int32(bits >> 23))
            depth = max(depth, int32(TOP_EXPONENT - (bits >> 23)))
    height, depth = warp_max(height), warp_max(depth)
    if cuda.laneid == 0:
        cuda.atomic.max(extremes, 0, height)
        cuda.atomic.max(extremes, 1, depth)


def choose_grid(gpu: Gpu, points: DeviceArray) -> tuple[int, int]:
    """The exponent of a unit that divides every value, and the limbs that the largest needs."""
    extremes = gpu.zeros(2, "int32")
    n_blocks = min(blocks_for(points.size, THREADS * LEAST_SHARE), 16 * gpu.n_multiprocessors)
    gpu.launch(survey, n_blocks, THREADS, points.reshape(points.size), extremes)
    height, depth = gpu.to_host(extremes).tolist()
    if height == TOP_EXPONENT:
        raise ValueError("The points contain NaN or infinity, which fixed point cannot hold.")
    low, high = TOP_EXPONENT - depth - LOW_BIAS, height - HIGH_BIAS
    return low, max(1, blocks_for(high - low + 1, LIMB_BITS))


@cuda.jit
def round_limbs(limbs: Array, low: int, sums: Array) -> None:
    """A thread for each sum."""
    cluster, feature = divmod(cuda.grid(1), sums.shape[1])
    if cluster < len(sums):
        head, tail = to_float_pair(limbs[cluster, feature], low)
        sums[cluster, feature] = head + tail


def to_floats(gpu: Gpu, limbs: DeviceArray, low: int) -> DeviceArray:
    """The float64 value of each vector of limbs."""
    sums = gpu.empty(limbs.shape[:2], "float64")
    gpu.launch(round_limbs, blocks_for(sums.size, THREADS), THREADS, limbs, low, sums)
    return sums
