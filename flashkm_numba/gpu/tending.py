"""The planner sees no data, so a long screen is looked at: before its first scan, and later on."""

from typing import NamedTuple

import numpy as np

from flashkm_numba.gpu import framing, plan, skipping
from flashkm_numba.gpu.costs import Work
from flashkm_numba.gpu.kernels.doubts import N_DOUBTS, N_HANDED_OVER, N_HARD
from flashkm_numba.gpu.runtime import Program
from flashkm_numba.interface import Array, Model

LOOKS = (2, 8, 32, 128)  # after these iterations

_HARD_ROW = 30  # costs about as much as so many doubts
_PASSES_AHEAD = 5  # a guess, for each that is done


class Tactics(NamedTuple):
    """What has been learned from the data. At most one of the first three is set."""

    blinding: bool = False  # see `costs.Work`
    n_frames: int = 1  # see `kernels.local_frames`
    orders: skipping.Orders | None = None
    on_trial: bool = False  # the screen may be blinded, so look before its next scan


class Subject(NamedTuple):
    """What a program of `sweep.sweeps` works on."""

    model: Model
    rows: tuple[Array, ...]  # the inputs of a `rows.Rows`
    labels: Array


def after_trial(tactics: Tactics, program: Program, subject: Subject) -> Tactics | None:
    """Better tactics, if the scan that is about to start would cost more than starting over."""
    work, (n_doubts, n_hard) = program.parts.assignment.work, _count_undecided(program)
    if tactics.n_frames == 1 and 4 * _HARD_ROW * n_hard > work.n_rows:
        n_passes = min(subject.model.max_iter, _PASSES_AHEAD)
        if _framing_saves(program, subject, n_doubts, n_hard, n_passes) > 0:
            return Tactics(n_frames=plan.count_frames(work, program.runtime.device), on_trial=True)
    return Tactics(blinding=True) if _is_blinded(work, n_hard) else None


def revised(tactics: Tactics, program: Program, subject: Subject, n_done: int) -> Tactics | None:
    """Better tactics, if the last sweep shows any.

    A plain screen takes skipping or local frames, whichever saves more, and keeps to that. A
    blinded one takes local frames if it has none and they would help, or else the direct kernel.
    """
    (model, rows, labels), work = subject, program.parts.assignment.work
    n_left = max(1, min(model.max_iter - n_done, _PASSES_AHEAD * n_done))
    blinded, saving = False, 0.0
    if program.parts.worth_a_look:
        # A starved fit shows no hard rows, which is as well: its centers are about to spread out.
        n_doubts, n_hard = _count_undecided(program)
        blinded = _is_blinded(work, n_hard)
        if tactics.n_frames == 1 and (blinded or not tactics.orders):
            saving = _framing_saves(program, subject, n_doubts, n_hard, n_left)
    if not blinded:
        if tactics.orders:
            return None
        if orders := skipping.orders(program, model, rows[0], labels, n_left, max(saving, 0)):
            return Tactics(orders=orders)
    if saving > 0:
        return Tactics(n_frames=plan.count_frames(work, program.runtime.device), on_trial=blinded)
    return Tactics(blinding=True) if blinded else None


def _count_undecided(program: Program) -> tuple[int, int]:
    """The doubts of the first problem or frame, and all hard rows."""
    counts, tallies = program.fetch(program.parts.assignment.books)[:2].tolist()
    return tallies[N_DOUBTS], counts[N_HARD] + counts[N_HANDED_OVER]


def _is_blinded(work: Work, n_hard: int) -> bool:
    return n_hard > plan.most_hard(work) and not work.angular


def _framing_saves(
    program: Program, subject: Subject, n_doubts: int, n_hard: int, n_left: int
) -> float:
    """Microseconds a pass, if the undecided rows are among those that would get a near pivot."""
    assignment, runtime = program.parts.assignment, program.runtime
    work, n_frames = assignment.work, plan.count_frames(assignment.work, runtime.device)
    if n_frames == 1:
        return 0

    def saves(share: float) -> float:
        return plan.framing_saves(work, assignment.screen, runtime.device, share, n_left)

    share = (n_doubts + _HARD_ROW * n_hard) / work.n_rows
    if saves(share) <= 0:
        return 0
    facts = np.array([0, work.n_rows]), n_frames
    inputs = *subject.rows, subject.model.centers, subject.labels
    sizes = Program(runtime, framing.frame_sizes, facts, *inputs).result()
    return saves(share * min(1, (work.n_rows - int(sizes[0])) / max(n_doubts, n_hard)))
