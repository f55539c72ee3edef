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
    label: Steps  # for every problem, whatever its state
    sweep: Steps = Steps()  # for the running problems, with the update
    # The rest is for a whole fit.
    iteration: Steps = Steps()  # a sweep and a move
    longest_burst: int = 1
    counting: Steps = Steps()  # writes the input `sizes`
    measure: Steps = Steps()  # writes `totals`
    totals: Slot | None = None
    may_skip: bool = False
    worth_a_look: bool = False  # at the rows that its screen leaves undecided
    n_before_scan: int = 0  # the steps after which a trial looks, if there can be one


def sweeps(
    recipe: Recipe, starts: Indices, center_starts: Indices, metric: int, blinding: bool,
    n_frames: int, points: Slot, weights: Slot | None, facts: Slot | None, centers: Slot,
    labels: Slot, progress: Slot | None = None, limbs: Slot | None = None,
    sizes: Slot | None = None, summed: Slot | None = None, place_labels: Slot | None = None,
    row_order: Slot | None = None,
) -> Sweeps:  # fmt: skip
    """It can label; given `progress` and `limbs`, sweep; and given `sizes`, do a whole fit.

    See `update_steps` for `summed`. The last two inputs make it skip.
    """
    rows, n_problems = Rows(recipe, starts, points, weights, facts), len(starts) - 1
    work, device = rows.work(center_starts, metric)._replace(blinding=blinding), recipe.device
    choice = plan.choose_assign(work if progress else work._replace(n_passes=1), device)
    common, stand_in = (rows, center_starts, metric, centers, labels), plan.stand_in(work, device)
    is_long = plan.worth_a_look(work, device)
    if is_long and not sizes:  # only a whole fit is looked at, so the device must guard this one
        stand_in = plan.direct_kernels(rows.n_features, device)[0]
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
        assignment = SkippingAssignment(*common, choice, stand_in, place_labels, row_order)
    else:
        assignment = ScreenedAssignment(*common, choice, n_frames, stand_in)
    all_running = recipe.table(np.full((n_problems, rules.STATE + 1), rules.RUNNING), np.int64)
    label = Steps(assignment.steps(all_running))
    if not (progress and limbs):
        return Sweeps(assignment, label)
    update = update_steps(rows, center_starts, labels, progress, limbs, summed)
    sweep = Steps(assignment.steps(progress) + update)
    if not sizes:
        return Sweeps(assignment, label, sweep)
    move, _ = moves(recipe, center_starts, metric, centers, limbs, progress)
    parts = Sweeps(
        assignment, label, sweep, Steps(sweep + move), plan.burst(*work[:3], device),
        passes.counting(recipe, starts, center_starts, labels, sizes),
        *passes.totaling(rows, center_starts, metric, centers, labels),
    )  # fmt: skip
    if not isinstance(assignment, ScreenedAssignment):
        return parts
    has_trial = is_long and (n_frames > 1 or not stand_in)
    return parts._replace(
        may_skip=n_frames == 1 and not row_order and plan.may_skip(work, assignment.screen, device),
        worth_a_look=is_long,
        n_before_scan=len(assignment.screening(progress)) if has_trial else 0,
    )
