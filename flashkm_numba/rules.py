"""The rules of an iteration, as scalar functions that both back ends compile.

The GPU applies them on the device, so that iterations need not wait for the host.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from flashkm_numba.bits import bits_float64, float64_bits
from flashkm_numba.exact import product

EUCLIDEAN, COSINE, DOT = 0, 1, 2
METRICS = {"euclidean": EUCLIDEAN, "cosine": COSINE, "dot": DOT}

# The state of one problem. Sweeps touch running problems only.
RUNNING = 0
STARVED = 1  # a cluster is empty: the centers stay until the Lloyd loop has relocated rows
CONVERGED = 2
EXHAUSTED = 3  # stopped by max_iter
# Converged with no label changed and no cluster empty. The iteration before had the same labels,
# so it had no empty cluster either, and gave the same centers.
STILL = 4
FIRST_FINAL = CONVERGED

# The columns of `Model.progress`, which has one row a problem. All that is small is in that row, so
# that one copy takes it to a GPU or back. A float is there as its bits.
STATE, N_ITER, N_CHANGED, LAST_CHANGED = range(4)  # the last is of the last finished iteration
MAX_ITER, THRESHOLD = 4, 5  # stop after so many, or at a total squared shift of at most this
LOWS = 6  # and the next: `Grid.lows`
JOURNAL = 8  # to the end: a ring of `HISTORY` entries, two columns each

HISTORY = np.dtype([("n_changed", np.int64), ("shift", np.float64)])
JOURNAL_LENGTH = 32  # the most iterations that may pass between two looks at the progress
SEED_RUN = 256  # rows that k-means++ sums together


def n_trials(starts: NDArray[np.int64]) -> NDArray[np.int64]:
    """The candidates that k-means++ tries for a center, in each problem with these centers."""
    return 2 + np.log(np.diff(starts)).astype(np.int64)


def journals(progress: NDArray[np.int64]) -> NDArray[Any]:
    """Each problem's ring of `HISTORY` entries. Iteration i, from 0, is at i modulo its length."""
    return progress[:, JOURNAL:].view(HISTORY)


@register_jitable
def close_iteration(progress: Any, shift: float) -> None:
    """Record one problem's finished iteration, and apply scikit-learn's stop rules."""
    entry = JOURNAL + 2 * progress[N_ITER] % (len(progress) - JOURNAL)
    progress[entry], progress[entry + 1] = progress[N_CHANGED], float64_bits(shift)
    n_iter = progress[N_ITER] + 1
    state = RUNNING
    if progress[N_CHANGED] == 0:
        state = CONVERGED if progress[STATE] == STARVED else STILL
    elif shift <= bits_float64(progress[THRESHOLD]):
        state = CONVERGED
    elif n_iter >= progress[MAX_ITER]:
        state = EXHAUSTED
    progress[STATE] = state
    progress[N_ITER] = n_iter
    progress[LAST_CHANGED] = progress[N_CHANGED]
    progress[N_CHANGED] = 0


@register_jitable
def add_square(total: float, difference: float) -> float:
    """One step of the contract's distance: float64, in feature order, without FMA."""
    return total + product(difference, difference)


@register_jitable
def angular_distance(metric: int, squared_length: float, dot: float) -> float:
    """|x| - x.c for DOT, and that over |x| for COSINE. A zero row is at distance 0."""
    length = math.sqrt(squared_length)
    gap = max(length - dot, 0.0)
    return gap / length if metric == COSINE and length > 0 else gap


@register_jitable
def pull(metric: int, weight: float, squared_length: float) -> tuple[float, float]:
    """What a row adds to its cluster: the factor on its features, and its weight."""
    if metric != EUCLIDEAN and squared_length == 0:
        return 0.0, 0.0
    if metric == COSINE:
        return weight / math.sqrt(squared_length), weight
    return weight, weight
