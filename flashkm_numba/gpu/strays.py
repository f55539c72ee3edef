"""The steps that find the rows farthest from their centers, and lend them to empty clusters."""

import numpy as np
from numpy.typing import NDArray

from flashkm_numba.gpu import occupancy, passes, plan, schedule
from flashkm_numba.gpu.kernels import loans
from flashkm_numba.gpu.kernels.common import THREADS, Batch
from flashkm_numba.gpu.kernels.farthest import lead_groups, pick_farthest
from flashkm_numba.gpu.recipe import Call, Recipe, Slot, Steps, call
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.gpu.update import moves, sums_of
from flashkm_numba.interface import Indices, Loan, Strays


def _by_warps(rows: Rows, kernel: object, count: int, *arguments: object) -> Call:
    threads = 32 if rows.recipe.device.small else THREADS
    return call(kernel, plan.ceil_div(32 * count, threads), threads, *arguments)


def _finding(
    rows: Rows, center_starts: Indices, metric: int, centers: Slot, labels: Slot, wanted: Slot,
    takers: Slot,
) -> tuple[list[Call], Slot]:  # fmt: skip
    """The launches that write a loan of each problem's `wanted` farthest rows, and the loan."""
    recipe, empty, table, n_centers = (
        rows.recipe,
        rows.recipe.empty,
        rows.recipe.table,
        len(centers),
    )
    size = occupancy.stray_group(rows.count, n_centers)
    groups, starts = table(schedule.pieces(rows.starts, size)), table(center_starts)
    distances, leaders = empty(rows.count, np.float64), empty(len(groups), np.float64)
    picked, found = empty((2, n_centers), np.int32), empty(len(wanted), np.int32)
    loan = empty((n_centers, loans.COLUMNS), np.float64)
    totals = empty((0, 0), np.int64)
    return [
        passes.measuring(rows, starts, metric, centers, labels, wanted, distances, totals),
        _by_warps(rows, lead_groups, len(groups), groups, wanted, rows.weights, distances, leaders),
        call(
            pick_farthest, len(wanted), occupancy.update_blocks(len(wanted), recipe.device)[1],
            rows.row_starts, table(schedule.piece_starts(rows.starts, size)), starts,
            size.bit_length() - 1, wanted, distances, leaders, picked, found,
        ),
        _by_warps(
            rows, loans.write_loan, n_centers,
            rows.row_starts, starts, table(schedule.owners(center_starts)), wanted, takers, found,
            picked.lines()[1], distances, labels, rows.weights, loan,
        ),
    ], loan  # fmt: skip


def _lending(
    rows: Rows, center_starts: Indices, limbs: Slot, progress: Slot, loan: Slot
) -> list[Call]:
    """A launch that lends, and one that takes the loan back."""
    kernel = loans.lend_kernel(rows.storage.dtype)
    sums = sums_of(rows, center_starts, limbs, progress)
    arguments = rows.points, rows.recipe.table(center_starts), loan, sums
    return [_by_warps(rows, kernel, len(loan), *arguments, sign) for sign in (1, -1)]


def relocation(
    recipe: Recipe, starts: Indices, center_starts: Indices, metric: int, points: Slot,
    weights: Slot | None, facts: Slot | None, centers: Slot, labels: Slot, progress: Slot,
    limbs: Slot,
) -> tuple[Steps]:  # fmt: skip
    """The steps of `Source.relocate`. They need nothing of the host."""
    rows, table = Rows(recipe, starts, points, weights, facts), recipe.table(center_starts)
    takers, wanted = recipe.empty(len(centers), np.int32), recipe.empty(len(progress), np.int32)
    listing = call(
        loans.list_takers, len(wanted), occupancy.update_blocks(len(wanted), recipe.device)[1],
        limbs, Batch(table, table, progress), takers, wanted,
    )  # fmt: skip
    finding, loan = _finding(rows, center_starts, metric, centers, labels, wanted, takers)
    lend, repay = _lending(rows, center_starts, limbs, progress, loan)
    _, move = moves(recipe, center_starts, metric, centers, limbs, progress)
    return (Steps([listing, *finding, lend, *move, repay]),)


def search(
    recipe: Recipe, starts: Indices, center_starts: Indices, metric: int, points: Slot,
    weights: Slot | None, facts: Slot | None, centers: Slot, labels: Slot, wanted: Slot,
) -> Slot:  # fmt: skip
    """A loan with no takers, for `Source.strays`."""
    rows, no_takers = Rows(recipe, starts, points, weights, facts), recipe.empty(0, np.int32)
    finding, loan = _finding(rows, center_starts, metric, centers, labels, wanted, no_takers)
    recipe.setup += finding
    return loan


def as_strays(lines: NDArray[np.float64], first_row: int) -> Strays:
    """One problem's lines of a `search`."""
    lines = lines[lines[:, loans.ROW] >= 0]
    rows, labels = lines[:, [loans.ROW, loans.DONOR]].astype(np.int64).T
    return Strays(lines[:, loans.DISTANCE], rows - first_row, labels, lines[:, loans.WEIGHT])


def given_loan(
    recipe: Recipe, starts: Indices, center_starts: Indices, points: Slot, weights: Slot | None,
    facts: Slot | None, limbs: Slot, progress: Slot, loan: Slot,
) -> None:  # fmt: skip
    """`Source.lend`, for a loan `as_lines`."""
    rows = Rows(recipe, starts, points, weights, facts)
    recipe.setup.append(_lending(rows, center_starts, limbs, progress, loan)[0])


def as_lines(loan: Loan) -> NDArray[np.float64]:
    """The loan as kernels take it."""
    lines = np.zeros((len(loan.rows), loans.COLUMNS))
    columns = [loans.PROBLEM, loans.ROW, loans.DONOR, loans.TAKER]
    lines[:, columns] = np.column_stack([loan.problems, loan.rows, loan.donors, loan.takers])
    return lines
