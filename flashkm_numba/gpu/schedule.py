"""Cut a batch's rows into pieces for blocks. The host works this out once; kernels look it up."""

import numpy as np
from numpy.typing import NDArray

Sizes = int | NDArray[np.int64]  # for all problems, or for each


def owners(starts: NDArray[np.int64]) -> NDArray[np.int32]:
    """For each item between these starts, its problem."""
    return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))


def longest(starts: NDArray[np.int64]) -> int:
    """The most items that a problem has."""
    return int((starts[1:] - starts[:-1]).max())


def piece_starts(starts: NDArray[np.int64], size: Sizes) -> NDArray[np.int64]:
    """Each problem's first piece, when its items are taken `size` at a time."""
    return np.concatenate([[0], np.cumsum(-(-np.diff(starts) // size))])


def pieces(
    row_starts: NDArray[np.int64], size: Sizes, center_starts: NDArray[np.int64] | None = None
) -> NDArray[np.int32]:
    """[n_pieces, 3]: problem, first row, and the row after the last.

    Given the centers, the costliest pieces come first, so that the cheap ones level out the end.
    """
    starts = piece_starts(row_starts, size)
    problems = owners(starts)
    size = size if isinstance(size, int) else size[problems]
    firsts = row_starts[problems] + size * (np.arange(len(problems)) - starts[problems])
    table = np.empty((len(problems), 3), np.int32)
    table[:, 0], table[:, 1] = problems, firsts
    table[:, 2] = np.minimum(firsts + size, row_starts[1:][problems])
    if center_starts is None or len(center_starts) == 2:
        return table
    return table[np.argsort(-np.diff(center_starts)[problems], kind="stable")]


def spans(row_starts: NDArray[np.int64], n_blocks: int, granule: int) -> NDArray[np.int32]:
    """Even `pieces` of whole granules for about `n_blocks`.

    Blocks that just miss a wave would wait for all of it, so a few problems get no more than that.
    """
    counts, n_problems = np.maximum(np.diff(row_starts), 1), len(row_starts) - 1
    n_full = n_blocks - n_problems + 1 if 2 * n_problems <= n_blocks else 2 * n_blocks
    n_pieces = -(-counts // -(-row_starts[-1] // n_full))
    return pieces(row_starts, granule * -(-counts // (n_pieces * granule)))


def shares(
    problems: NDArray[np.int32],
    center_starts: NDArray[np.int64],
    strip_starts: NDArray[np.int64],
    most_strips: int,
) -> NDArray[np.int32]:
    """A line for each span, whose block takes a share of a *stack*: a run of one problem's spans.

    It has the problem, its first center, the stack's first strip and its number of strips, the
    span's rank in the stack, and the stack's number of spans.
    """
    span_starts = np.searchsorted(problems, np.arange(len(center_starts)))
    counts = np.maximum(np.diff(span_starts), 1)
    n_stacks = -(-counts // (most_strips // longest(strip_starts)))
    stacks = pieces(span_starts, -(-counts // n_stacks))
    _, first, last = np.repeat(stacks, stacks[:, 2] - stacks[:, 1], axis=0).T
    strips = strip_starts[first], strip_starts[last] - strip_starts[first]
    ranks = np.arange(len(problems)) - first
    return np.column_stack([problems, center_starts[problems], *strips, ranks, last - first])


def place_labels(center_starts: NDArray[np.int64], width: int) -> NDArray[np.int32]:
    """The label at each place, when each problem's centers fill whole panels; -1 for padding."""
    place_starts = width * piece_starts(center_starts, width)
    problems = owners(place_starts)
    labels = np.arange(len(problems)) - place_starts[problems]
    return np.where(labels < np.diff(center_starts)[problems], labels, -1).astype(np.int32)


def triangle(n_centers: int, tile_rows: int, width: int, n_blocks: int) -> NDArray[np.int32]:
    """[n_jobs, 5]: a piece of one problem's centers, and a first panel and a count of panels.

    Each tile of centers meets the panels from its own on, in runs that give every block a few jobs.
    """
    tiles = pieces(np.array([0, n_centers]), tile_rows)
    own_panels = tiles[:, 1] // width
    pair_starts = np.concatenate([[0], np.cumsum(-(-n_centers // width) - own_panels)])
    tile, first, last = pieces(pair_starts, -(-int(pair_starts[-1]) // (4 * n_blocks))).T
    jobs = np.column_stack(
        [tiles[tile], own_panels[tile] + first - pair_starts[tile], last - first]
    )
    return jobs[np.argsort(first - last, kind="stable")].astype(np.int32)
