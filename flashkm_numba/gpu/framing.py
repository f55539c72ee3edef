"""The steps that give one problem several frames; see `kernels.local_frames`."""

from typing import NamedTuple

import numpy as np

from flashkm_numba.gpu import passes, plan
from flashkm_numba.gpu.kernels.common import THREADS
from flashkm_numba.gpu.kernels.frame import Frame
from flashkm_numba.gpu.kernels.local_frames import (
    Members,
    cut_frames,
    join_frames,
    order_rows,
    pivots_kernel,
)
from flashkm_numba.gpu.recipe import Recipe, Slot, call
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.interface import Indices


class Layout(NamedTuple):
    """How a screen takes the rows: in which frames, and cut into which pieces."""

    frame: Frame
    row_starts: Slot
    tiles: Slot
    packing_spans: Slot
    certifying_spans: Slot


def _choose_frames(rows: Rows, n_frames: int, centers: Slot, labels: Slot) -> tuple[Frame, Members]:
    recipe, empty, n_centers = rows.recipe, rows.recipe.empty, len(centers)
    whole, cluster_sizes = rows.frame(shifted=True), empty(n_centers, np.int64)
    frames = whole._replace(
        shifts=empty((n_frames, rows.n_features), np.float64),
        spreads=empty((n_frames, 2), np.int64),
    )
    members = Members(empty(n_centers, np.int32), recipe.zeros(n_frames, np.int32))
    passes.count(recipe, rows.starts, np.array([0, n_centers]), labels, cluster_sizes)
    pivots = pivots_kernel(rows.storage.dtype)
    recipe.setup += (
        call(pivots, n_frames, 32 * 4, rows.points, rows.count, whole, frames),
        call(
            join_frames, plan.ceil_div(n_centers, 4), 32 * 4,
            centers, cluster_sizes, frames, members,
        ),
    )  # fmt: skip
    return frames, members


def frame_sizes(
    recipe: Recipe, starts: Indices, n_frames: int, points: Slot, weights: Slot | None,
    facts: Slot | None, centers: Slot, labels: Slot,
) -> Slot:  # fmt: skip
    """A writer: how many rows each frame would get."""
    rows = Rows(recipe, starts, points, weights, facts)
    return _choose_frames(rows, n_frames, centers, labels)[1].sizes


def local_layout(
    rows: Rows, n_frames: int, centers: Slot, labels: Slot, tile_rows: int, span_rows: int
) -> Layout:
    """The device cuts the rows, so that the recipe does not depend on the frames' sizes."""
    recipe, empty = rows.recipe, rows.recipe.empty
    frames, members = _choose_frames(rows, n_frames, centers, labels)
    order, row_starts = empty(rows.count, np.int32), empty(n_frames, np.int32)
    taken = recipe.zeros(n_frames, np.int32)
    recipe.setup.append(
        rows.by_spans(order_rows, rows.spans, labels, members, taken, row_starts, order)
    )

    def cut(piece: int) -> Slot:
        pieces = empty((rows.count // piece + n_frames, 3), np.int32)
        blocks = plan.ceil_div(32 * len(pieces), THREADS)
        recipe.setup.append(call(cut_frames, blocks, THREADS, members, piece, pieces))
        return pieces

    spans = cut(span_rows)
    return Layout(frames._replace(order=order), row_starts, cut(tile_rows), spans, spans)
