"""The recipe of a sweep: the assignment that the planner picks, and then the update."""

from typing import NamedTuple

import numpy as np

from flashkm_numba import rules
from flashkm_numba.gpu import plan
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
from flashkm_numba.gpu.update import update_steps
from flashkm_numba.interface import Indices


class Sweeps(NamedTuple):
    assignment: Assignment
    label: Steps  # for every problem, whatever its state
    sweep: Steps  # for the running ones, with the update
    may_skip: bool
    worth_a_look: bool  # at the rows that its screen leaves undecided


def sweeps(
    recipe: Recipe, starts: Indices, center_starts: Indices, metric: int, fresh: bool,
    blinding: bool, n_frames: int, points: Slot, weights: Slot | None, facts: Slot | None,
    centers: Slot, labels: Slot, progress: Slot | None = None, limbs: Slot | None = None,
    lows: Slot | None = None, place_labels: Slot | None = None, row_order: Slot | None = None,
) -> Sweeps:  # fmt: skip
    """Without the three inputs from `progress` on, it only labels. The last two make it skip."""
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
    all_running = np.full((n_problems, rules.PROGRESS_COLUMNS), rules.RUNNING)
    label, sweep = Steps(assignment.steps(recipe.table(all_running, np.int64))), Steps()
    if progress and limbs and lows:
        sweep += assignment.steps(progress)
        sweep += update_steps(rows, center_starts, labels, progress, limbs, lows, fresh)
    is_screened = isinstance(assignment, ScreenedAssignment)
    worth_a_look = is_screened and plan.worth_a_look(work, recipe.device)
    return Sweeps(assignment, label, sweep, may_skip, worth_a_look)
