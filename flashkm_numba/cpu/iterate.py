"""Whole iterations of small problems in one call.

Between two steps of a small problem, Python would take longer than the step. And a problem that
keeps its thread for many iterations keeps its rows in that thread's cache.
"""

from typing import Any, NamedTuple

from flashkm_numba import rules
from flashkm_numba.cpu.crew import Crew, claim_job, dismiss, finish_job, gather_sweep, offer_sweep
from flashkm_numba.cpu.direct import assign_directly
from flashkm_numba.cpu.jit import kernel, routine
from flashkm_numba.cpu.leads import Leads, measure_drifts
from flashkm_numba.cpu.move import close_iterations, find_starved, move_centers
from flashkm_numba.cpu.rows import Rows
from flashkm_numba.cpu.sums import Changes, shift_dense_rows, tally_changes
from flashkm_numba.cpu.threads import PROBLEM


class Sweeping(NamedTuple):
    """What every thread needs to label rows and to move them between sums."""

    rows: Rows
    weights: Any
    labels: Any
    changes: Changes
    leads: Leads
    pieces: Any
    piece_starts: Any  # of each problem's pieces
    centers: Rows
    starts: Any  # of each problem's centers
    lows: Any
    metric: int


class Moving(NamedTuple):
    """What only a leader needs, to finish an iteration; see `interface.Model`."""

    centers: Any
    sums: Any
    progress: Any
    shifts: Any
    marks: Any


@routine
def _do_jobs(
    crew: Crew, n_looks: int, problem: int, sweeping: Sweeping, sums: Any, scratch: Any
) -> None:
    """Label runs of the problem's pieces and move their rows in `sums`, until none is offered."""
    rows, weights, labels, changes, leads, pieces, piece_starts, centers, starts, lows, metric = (
        sweeping
    )
    room, no_extremes, tables = scratch
    angular, share = metric != rules.EUCLIDEAN, (starts[problem], starts[problem + 1])
    own = pieces[piece_starts[problem] : piece_starts[problem + 1]]
    job = claim_job(crew, n_looks)
    while job >= 0:
        run = own[len(own) * job // crew.n_jobs : len(own) * (job + 1) // crew.n_jobs]
        assign_directly(
            run, rows, labels, angular, centers, starts, changes, leads, no_extremes, room
        )
        shift_dense_rows(run, share, changes, weights, starts, lows, metric, sums, rows, tables)
        finish_job(crew)
        job = claim_job(crew, n_looks)


@kernel
def iterate_problems(
    problems: Any,
    n_iterations: int,
    crew: Crew,
    hand: int,
    sweeping: Sweeping,
    moving: Moving,
    scratch: Any,
    move_scratch: Any,
) -> None:
    """Sweep and move each problem up to this many times, or until it stops or starves.

    `problems` is a table of pieces with all the centers of one problem in each. Only a single
    problem has hands, which count from 1. They make this call too, and help with its sweeps.
    """
    if hand:
        _do_jobs(crew, crew.patience, problems[0, PROBLEM], sweeping, crew.sums[hand - 1], scratch)
        return
    centers, sums, progress, shifts, marks = moving
    angular, running, lows = sweeping.metric != rules.EUCLIDEAN, rules.RUNNING, sweeping.lows
    for i in range(len(problems)):
        p, problem = problems[i, PROBLEM], problems[i : i + 1]
        own = sweeping.pieces[sweeping.piece_starts[p] : sweeping.piece_starts[p + 1]]
        ends, state = sweeping.starts[p : p + 2], progress[p : p + 1]
        for _ in range(n_iterations):
            if progress[p, rules.STATE] != running:
                break
            measure_drifts(problem, centers, angular, sweeping.leads)
            offer_sweep(crew)
            _do_jobs(crew, 1, p, sweeping, sums, scratch)
            gather_sweep(crew, sums)
            tally_changes(own, sweeping.changes.counts, progress)
            find_starved(ends, sums, state)
            move_centers(
                problem, progress, running, sums, lows, angular, centers, shifts, marks,
                move_scratch,
            )  # fmt: skip
            close_iterations(ends, shifts, running, state)
    dismiss(crew)
