"""Whole iterations of small problems in one call.

Between two steps of a small problem, Python would take longer than the step. And a problem that
keeps its thread for many iterations keeps its rows in that thread's cache.
"""

from typing import Any

from flashkm_numba import rules
from flashkm_numba.cpu.crew import Crew, claim_job, dismiss, finish_job, gather_sweep, offer_sweep
from flashkm_numba.cpu.direct import assign_directly
from flashkm_numba.cpu.jit import kernel, routine
from flashkm_numba.cpu.leads import measure_drifts
from flashkm_numba.cpu.move import close_iterations, find_starved, move_centers
from flashkm_numba.cpu.sums import shift_dense_rows, tally_changes
from flashkm_numba.cpu.threads import PROBLEM, START, STOP


@routine
def _do_jobs(
    crew: Crew, n_looks: int, problem: Any, block: Any, model: Any, sums: Any, scratch: Any
) -> None:
    """Label runs of the problem's pieces and move their rows in `sums`, until none is offered."""
    rows, weights, labels, changes, leads, pieces, piece_starts = block
    center_rows, starts, lows, metric = model
    room, no_extremes, tables = scratch
    angular, share = metric != rules.EUCLIDEAN, (problem[START], problem[STOP])
    own = pieces[piece_starts[problem[PROBLEM]] : piece_starts[problem[PROBLEM] + 1]]
    job = claim_job(crew, n_looks)
    while job >= 0:
        run = own[len(own) * job // crew.n_jobs : len(own) * (job + 1) // crew.n_jobs]
        assign_directly(
            run, rows, labels, angular, center_rows, starts, changes, leads, no_extremes, room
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
    block: Any,
    model: Any,
    state: Any,
    scratch: Any,
    for_moves: Any,
) -> None:
    """Sweep and move each problem up to this many times, or until it stops or starves.

    `problems` is a table of pieces with all the centers of one problem in each. Only a single
    problem has hands, which count from 1. They make this call too, and help with its sweeps.
    """
    if hand:
        _do_jobs(crew, crew.patience, problems[0], block, model, crew.sums[hand - 1], scratch)
        return
    _, _, _, changes, leads, pieces, piece_starts = block
    _, starts, lows, metric = model
    centers, sums, progress, journal, max_iter, thresholds = state
    shifts, marks, move_scratch = for_moves
    angular, running = metric != rules.EUCLIDEAN, rules.RUNNING
    for i in range(len(problems)):
        p, problem = problems[i, PROBLEM], problems[i : i + 1]
        own, ends = pieces[piece_starts[p] : piece_starts[p + 1]], starts[p : p + 2]
        status, entries, threshold = progress[p : p + 1], journal[p : p + 1], thresholds[p : p + 1]
        for _ in range(n_iterations):
            if progress[p, rules.STATE] != running:
                break
            measure_drifts(problem, centers, angular, leads)
            offer_sweep(crew)
            _do_jobs(crew, 1, problems[i], block, model, sums, scratch)
            gather_sweep(crew, sums)
            tally_changes(own, changes.counts, progress)
            find_starved(ends, sums, status)
            move_centers(
                problem,
                progress,
                running,
                sums,
                lows,
                angular,
                centers,
                shifts,
                marks,
                move_scratch,
            )
            close_iterations(ends, shifts, threshold, max_iter, running, status, entries)
    dismiss(crew)
