"""The sort-inverse update: sum each cluster's moves in registers, and touch memory at its end."""

from typing import Any, NamedTuple

from numba import float32, float64, int32, int64, uint32, uint64

from flashkm_numba.exact import product, rounder, split
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.kernels.common import THREADS, device, per_row, reader, specialized
from flashkm_numba.gpu.kernels.sort import BUNDLE, Sort
from flashkm_numba.gpu.ptx import load4
from flashkm_numba.interface import Array

_SHORTEST_RUN = 2  # bundles


class Sums(NamedTuple):
    limbs: Array  # `Model.sums`
    lows: Array  # `Grid.lows`
    owners: Array  # int32: each center's problem
    factors: Array  # per row; see `rules.pull`
    masses: Array


def columns_per_thread(most_limbs: int) -> int:
    """As many as leave a thread's sums room in registers."""
    return max(1, min(4, 16 // most_limbs))


@specialized
def segments_kernel(dtype: str, most_limbs: int) -> Any:
    """A thread takes a few columns of a run of bundles; its neighbors take the other columns.

    Runs are equally long whatever the sizes of the clusters, so skew costs nothing. The last
    thread of each run sums the weights.
    """
    read, n_columns = reader(dtype), columns_per_thread(most_limbs)
    element = float32 if dtype in ("float16", "bfloat16", "float32") else float64

    @device
    def add_bundle(
        points: Array, sums: Sums, moves: Any, column: int, stride: int, magics: Array,
        totals: Array,
    ) -> None:  # fmt: skip
        last, weighs = uint32(points.shape[1] - 1), column == points.shape[1]
        values = cuda.local.array((BUNDLE, n_columns), element)
        factors = cuda.local.array(BUNDLE, float64)
        for i in range(BUNDLE):  # all loads come first, so that they are in flight together
            row = uint32(max(abs(moves[i]), int32(1)) - 1)
            factors[i] = per_row(sums.masses if weighs else sums.factors, row)
            for j in range(n_columns):
                values[i, j] = read(points, row, min(uint32(column + j * stride), last))
        for i in range(BUNDLE):
            factor = factors[i] * float64(max(int32(-1), min(moves[i], int32(1))))
            if weighs:
                values[i, 0] = 1
            for j in range(n_columns):
                rest = product(factor, float64(values[i, j]))
                for limb in range(most_limbs - 1, -1, -1):
                    digit, rest = split(rest, magics[limb])
                    totals[j, limb] += digit

    @device
    def flush(sums: Sums, cluster: int, column: int, stride: int, totals: Array) -> None:
        n_features = sums.limbs.shape[2] - 1
        for j in range(n_columns):
            at = column + j * stride
            for limb in range(most_limbs):
                if totals[j, limb] and (j == 0 or at < n_features):
                    index = uint64(cluster), uint64(limb), uint64(at)
                    cuda.atomic.add(sums.limbs, index, totals[j, limb])

    @cuda.jit(launch_bounds=(THREADS, 2))
    def sum_segments(points: Array, sort: Sort, sums: Sums) -> None:
        n_features, n_bundles = points.shape[1], sort.counts[len(sort.offsets)]
        stride = (n_features + n_columns - 1) // n_columns
        n_runs = cuda.gridsize(1) // (stride + 1)
        run, column = divmod(cuda.grid(1), stride + 1)
        column = n_features if column == stride else column
        length = max(_SHORTEST_RUN, (n_bundles + n_runs - 1) // n_runs)
        bundle, end = run * length, min((run + 1) * length, n_bundles)
        totals = cuda.local.array((n_columns, most_limbs), int64)
        magics = cuda.local.array(most_limbs, float64)
        if bundle >= end:
            return
        moves, cluster, fresh = load4(sort.moves, BUNDLE * bundle), sort.clusters[bundle], True
        while cluster >= 0:
            if fresh:
                low = sums.lows[sums.owners[uint32(cluster)], uint32(column == n_features)]
                for limb in range(most_limbs):
                    magics[limb] = rounder(low, limb)
                    for j in range(n_columns):
                        totals[j, limb] = 0
            # The next bundle is looked up first, so that its rows need not wait for that.
            bundle += 1
            next_moves = load4(sort.moves, BUNDLE * min(bundle, end - 1))
            next_cluster = sort.clusters[uint32(bundle)] if bundle < end else int32(-1)
            add_bundle(points, sums, moves, column, stride, magics, totals)
            fresh = next_cluster != cluster
            if fresh:
                flush(sums, cluster, column, stride, totals)
            moves, cluster = next_moves, next_cluster

    return sum_segments
