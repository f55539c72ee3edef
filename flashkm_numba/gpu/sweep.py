"""The recipe of a sweep: the assignment that the planner picks, and what follows it in a fit."""

from typing import NamedTuple

import numpy as np

from flashkm_numba import rules
from flashkm_numba.gpu import passes, plan
from flashkm_numba.gpu.assign import (
    Assignment,
    DirectAssignment,
    FewAssignment,
    MappedAssignment,
    OnlyCenter,
    ScanAssignment,
)
from flashkm_numba.gpu.recipe import Recipe, Slot, Steps
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.gpu.screening import ScreenedAssignment, SkippingAssignment
from flashkm_numba.gpu.tiles import Direct, Few, Mapped
from flashkm_numba.gpu.update import moves, update_steps
from flashkm_numba.interface import Indices


class Sweeps(NamedTuple):
    assignment: Assignment
    longest_burst: int
    may_skip: bool
    worth_a_look: bool  # at the rows that its screen leaves undecided
    n_before_scan: int  # the steps after which a trial looks; 0 if there is none
    label: Steps  # for every problem, whatever its state
    sweep: Steps = Steps()  # for the running ones, with the update
    iteration: Steps = Steps()  # and with the move
    counting: Steps = Steps()  # writes `sizes`
    measure: Steps = Steps()
    totals: Slot | None = None  # which that writes


def sweeps(
    recipe: Recipe, starts: Indices, center_starts: Indices, metric: int, blinding: bool,
    n_frames: int, points: Slot, weights: Slot | None, facts: Slot | None, centers: Slot,
    labels: Slot, progress: Slot | None = None, limbs: Slot | None = None,
    sizes: Slot | None = None, summed: Slot | None = None, place_labels: Slot | None = None,
    row_order: Slot | None = None,
) -> Sweeps:  # fmt: skip
    """Without the inputs from `progress` on, it only labels. The last two make it skip."""
    rows, n_problems = Rows(recipe, starts, points, weights, facts), len(starts) - 1
    work = rows.work(center_starts, metric)._replace(blinding=blinding)
    choice = plan.choose_assign(work if progress else work._replace(n_passes=1), recipe.device)
    common, may_skip = (rows, center_starts, metric, centers, labels), False
    assignment: Assignment
    if len(centers) == n_problems:
        assignment = OnlyCenter(*common)
    elif choice is None:
        assignment = ScanAssignment(*common)
    elif isinstance(choice, Few):
        assignment = FewAssignment(*common, choice)
    elif isinstance(choice, Mapped):
        assignment = MappedAssignment(*common)
    elif isinstance(choice, Direct):
        assignment = DirectAssignment(*common, choice)
    elif place_labels and row_order:
        assignment = SkippingAssignment(*common, choice, place_labels, row_order)
    else:
        assignment = ScreenedAssignment(*common, choice, n_frames)
        may_skip = n_frames == 1 and plan.may_skip(work, choice, recipe.device)
    all_running = np.full((n_problems, rules.STATE + 1), rules.RUNNING)
    label = Steps(assignment.steps(recipe.table(all_running, np.int64)))
    is_screened = isinstance(assignment, ScreenedAssignment)
    worth_a_look = is_screened and plan.worth_a_look(work, recipe.device)
    has_trial = worth_a_look and not plan.stand_in(work, recipe.device)
    burst = plan.burst(*work[:3], recipe.device)
    labeling = assignment, burst, may_skip, worth_a_look, (len(label) - 1) * has_trial, label
    if not (progress and limbs and sizes):
        return Sweeps(*labeling)
    update = update_steps(rows, center_starts, labels, progress, limbs, summed)
    sweep = Steps(assignment.steps(progress) + update)
    move, _ = moves(recipe, center_starts, metric, centers, limbs, progress)
    measure, totals = passes.totaling(rows, center_starts, metric, centers, labels)
    counting = passes.counting(recipe, starts, center_starts, labels, sizes)
    return Sweeps(*labeling, sweep, Steps(sweep + move), counting, measure, totals)
