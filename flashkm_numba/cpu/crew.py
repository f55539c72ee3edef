"""Threads that share one sweep after another, without going back to Python in between.

Waking a thread from Python takes as long as a short sweep. So *hands* stay inside a kernel, and
watch for the *jobs* that their leader offers. The leader takes jobs too, and waits only for those
that a hand has claimed. It therefore never depends on a hand that comes late or leaves early.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from flashkm_numba.cpu.jit import inline
from flashkm_numba.cpu.simd import primitive

# The counters run on from sweep to sweep, and lie a cache line apart.
_OFFERED, _CLAIMED, _FINISHED = 0, 8, 16
_DISMISSED = -1  # as the number offered
_JOBS_EACH = 3  # evens out jobs of unequal cost
_LEAST_PATIENCE = 200_000


class Crew(NamedTuple):
    """What the threads of one call share."""

    counters: Any  # int64
    n_jobs: int  # a sweep
    patience: int  # the looks after which a hand leaves, since its leader may need its core
    sums: Any  # int64 [hands, ...], each like `Model.sums`: what each has moved in this sweep


def new_crew(n_hands: int, n_pieces: int, sums: Any, sweep_cost: float) -> Crew:
    """A leader with so many hands. With none, a sweep is one job."""
    n_jobs = min(n_pieces, _JOBS_EACH * (1 + n_hands)) if n_hands else 1
    patience = _LEAST_PATIENCE + int(sweep_cost) // n_jobs
    own_sums = np.zeros((n_hands, *sums.shape), np.int64)
    return Crew(np.zeros(_FINISHED + 1, np.int64), n_jobs, patience, own_sums)


def _counter(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    counters = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(counters.data, [values[1]])


@primitive
def _read(_: Any, counters: Any, index: Any) -> Any:
    """A counter. Whatever a thread wrote before it changed the counter can be seen from now on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_counter(context, builder, signature, values), "seq_cst", 8)

    return types.int64(counters, types.int64), emit


@primitive
def _replace(_: Any, counters: Any, index: Any, old: Any, new: Any) -> Any:
    """Set a counter if it still has the `old` value, in one step. Return whether it had."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counter = _counter(context, builder, signature, values)
        return builder.extract_value(builder.cmpxchg(counter, *values[2:], "seq_cst"), 1)

    return types.boolean(counters, types.int64, types.int64, types.int64), emit


@inline
def _add(crew: Crew, index: int, step: int) -> None:
    old = _read(crew.counters, index)
    while not _replace(crew.counters, index, old, old + step):
        old = _read(crew.counters, index)


@inline
def offer_sweep(crew: Crew) -> None:
    """For the leader, once the last sweep is finished."""
    _add(crew, _OFFERED, crew.n_jobs)


@inline
def claim_job(crew: Crew, n_looks: int) -> int:
    """A job's number within its sweep, or -1 if so many looks have found none."""
    while n_looks > 0:
        offered, claimed = _read(crew.counters, _OFFERED), _read(crew.counters, _CLAIMED)
        if claimed >= offered:
            n_looks = 0 if offered == _DISMISSED else n_looks - 1
        elif _replace(crew.counters, _CLAIMED, claimed, claimed + 1):
            return claimed % crew.n_jobs
    return -1


@inline
def finish_job(crew: Crew) -> None:
    _add(crew, _FINISHED, 1)


@inline
def gather_sweep(crew: Crew, sums: Any) -> None:
    """For the leader: wait for the jobs that hands have claimed, and take in their sums."""
    while _read(crew.counters, _FINISHED) < _read(crew.counters, _OFFERED):
        pass
    for hand in range(len(crew.sums)):
        for center in range(sums.shape[0]):
            for limb in range(sums.shape[1]):
                ours, theirs = sums[center, limb], crew.sums[hand, center, limb]
                for column in range(len(ours)):
                    ours[column], theirs[column] = ours[column] + theirs[column], 0


@inline
def dismiss(crew: Crew) -> None:
    """For the leader, after its last sweep."""
    _add(crew, _OFFERED, _DISMISSED - _read(crew.counters, _OFFERED))
