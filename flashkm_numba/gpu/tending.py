"""The planner sees no data, so a long fit looks now and then at how its screen is doing."""

from typing import NamedTuple

import numpy as np

from flashkm_numba.gpu import framing, plan, skipping
from flashkm_numba.gpu.kernels.doubts import N_DOUBTS, N_HANDED_OVER, N_HARD
from flashkm_numba.gpu.runtime import Program
from flashkm_numba.interface import Array, Model

LOOKS = (2, 8, 32, 128)  # after these iterations

_HARD_ROW = 30  # costs about as much as so many doubts


class Tactics(NamedTuple):
    """What a fit has learned from its data. At most one of the first three is set."""

    blinding: bool = False  # see `costs.Work`
    n_frames: int = 1  # see `kernels.local_frames`
    orders: skipping.Orders | None = None
    on_trial: bool = False  # the frames may leave the screen blinded, so look again at once


def revised(
    tactics: Tactics, program: Program, model: Model, rows: tuple[Array, ...], labels: Array,
    n_done: int,
) -> Tactics:  # fmt: skip
    """The same `tactics` or better ones, after a program of `sweep.sweeps` has swept these rows.

    A plain screen takes skipping or local frames, whichever saves more, and keeps to that. A
    blinded one takes local frames if it has none and they would help, or else the direct kernel.
    """
    n_left = max(1, min(model.max_iter - n_done, 5 * n_done))  # a guess
    blinded, saving = False, 0.0
    if program.parts.worth_a_look:
        assignment = program.parts.assignment
        # A starved fit shows no hard rows, which is as well: its centers are about to spread out.
        counts, work = program.fetch(assignment.hard.counts), assignment.work
        n_hard = int(counts[N_HARD] + counts[N_HANDED_OVER])
        blinded = n_hard > plan.most_hard(work) and not work.angular
        if tactics.n_frames == 1 and (blinded or not tactics.orders):
            saving = _framing_saves(program, model, rows, labels, n_hard, n_left)
    if not blinded:
        if tactics.orders:
            return tactics
        if orders := skipping.orders(program, model, rows[0], labels, n_left, max(saving, 0)):
            return Tactics(orders=orders)
    if saving > 0:
        return Tactics(n_frames=plan.count_frames(work, program.runtime.device), on_trial=blinded)
    return Tactics(blinding=True) if blinded else tactics


def _framing_saves(
    program: Program, model: Model, rows: tuple[Array, ...], labels: Array, n_hard: int, n_left: int
) -> float:
    """Microseconds a pass, if the undecided rows are among those that would get a near pivot."""
    assignment, runtime = program.parts.assignment, program.runtime
    work, n_frames = assignment.work, plan.count_frames(assignment.work, runtime.device)
    if n_frames == 1:
        return 0

    def saves(share: float) -> float:
        return plan.framing_saves(work, assignment.screen, runtime.device, share, n_left)

    n_doubts = int(program.fetch(assignment.doubts.tallies)[0, N_DOUBTS])
    share = (n_doubts + _HARD_ROW * n_hard) / work.n_rows
    if saves(share) <= 0:
        return 0
    facts = np.array([0, work.n_rows]), n_frames
    sizes = Program(runtime, framing.frame_sizes, facts, *rows, model.centers, labels).result()
    return saves(share * min(1, (work.n_rows - int(sizes[0])) / max(n_doubts, n_hard)))
