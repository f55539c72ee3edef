"""The planner's choices fit the card, and the schedule covers every row once."""

from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flashkm_numba import rules
from flashkm_numba.gpu import plan, schedule
from flashkm_numba.gpu.backend import GpuBackend
from flashkm_numba.gpu.costs import Work
from flashkm_numba.gpu.recipe import Recipe
from flashkm_numba.gpu.sweep import sweeps
from flashkm_numba.gpu.tiles import Direct, Few, Mapped, Screen

ALL_CARDS = [
    plan.Device((7, 0), 80, 96 << 10),
    plan.Device((7, 5), 40, 64 << 10),
    plan.Device((8, 6), 82, 99 << 10),
    plan.Device((9, 0), 132, 227 << 10, 50 << 20),
    plan.Device((12, 0), 170, 99 << 10),
]
CARDS = st.sampled_from(ALL_CARDS)
ROWS, FEATURES, CLUSTERS = st.integers(17, 10**9), st.integers(1, 5000), st.integers(2, 10**6)


@given(ROWS, FEATURES, CLUSTERS, st.sampled_from([2, 4, 8]), CARDS)
def test_a_kernel_fits_the_card(n_rows, n_features, n_clusters, itemsize, card):
    work = Work(n_rows, n_features, n_clusters, itemsize=itemsize)
    choice = plan.choose_assign(work, card)
    if isinstance(choice, Mapped):
        assert n_features <= 3
        assert n_clusters <= 2**16
        return
    if isinstance(choice, Few):
        assert choice.width >= n_features
        assert 8 * n_clusters * choice.width <= card.shared_bytes
        return
    assert choice.threads <= 1024
    assert choice.resident == (n_features <= choice.depth)
    if isinstance(choice, Screen):
        assert card.capability >= (7, 5)
        assert (choice.kind == "wgmma") == (card.capability == (9, 0))
        assert choice.shared_bytes <= card.shared_bytes
        assert plan.tile_rows(choice, work, card) in range(64, choice.tile_rows + 1, 64)
        assert choice.n_stages >= (3 if choice.kind == "wgmma" else 1)


@given(FEATURES, CARDS, st.lists(st.tuples(ROWS, CLUSTERS), min_size=2))
def test_n_and_k_choose_among_a_few_kernels(n_features, card, sizes):
    works = [Work(n_rows, n_features, n_clusters) for n_rows, n_clusters in sizes]
    usual = plan.kernels_for(Work(1, n_features, 2), card)
    assert {plan.choose_assign(work, card) for work in works} <= {*usual}
    assert len(usual) <= (4 if n_features > 4 else 6)


@pytest.mark.parametrize(
    ("work", "kind", "width"),
    [
        (Work(10**6, 128, 1024), Screen, 128),
        (Work(10**6, 128, 130), Screen, 64),  # a second wide panel would be nearly empty
        (Work(10**6, 768, 4096), Screen, 256),
        (Work(10**6, 16, 4), Few, 16),
        (Work(10**6, 128, 12), Screen, 64),
        (Work(10**6, 128, 12, n_passes=1), Few, 128),  # which needs no rounded copy
        (Work(10**7, 2, 20_000), Mapped, None),
        (Work(10**5, 3, 4000), Screen, 128),
        (Work(10**5, 2, 500), Direct, None),
        (Work(10**6, 128, 1024, blinding=True), Direct, None),
    ],
)
def test_the_clear_cases_on_hopper(work, kind, width):
    choice = plan.choose_assign(work, ALL_CARDS[3])
    assert (type(choice), getattr(choice, "width", None)) == (kind, width)


def test_few_rows_are_spread_over_the_card():
    work, card = Work(132 * 128, 16, 4096), ALL_CARDS[3]
    screen = plan.choose_assign(work, card)
    assert plan.tile_rows(screen, work, card) == 128
    assert plan.tile_rows(screen, work._replace(n_rows=10**7), card) == screen.tile_rows == 256


def scratch_bytes(card, n_problems, n_rows, n_features, n_clusters, skips):
    """Of a sweep's recipe, with its tables."""

    def form(dtype, *shape):
        size = np.dtype(dtype).itemsize
        strides = tuple(size * prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return 0, shape, strides, np.dtype(dtype)

    steps, n_all, n_centers = (
        np.arange(n_problems + 1),
        n_problems * n_rows,
        n_problems * n_clusters,
    )
    forms = (
        *(form("f8", n_all, n_features), None, form("f8", 4, n_all)),
        *(form("f8", n_centers, n_features), form("i4", n_all), form("i8", n_problems, 10)),
        *(form("i8", n_centers, 2, n_features + 1), form("i8", n_centers), None),
        *(form("i4", -(-n_clusters // 256) * 256), form("i4", n_all)) * skips,
    )
    n_frames = (
        1 if skips else plan.count_frames(Work(n_all, n_features, n_clusters, n_problems), card)
    )
    facts = steps * n_rows, steps * n_clusters, rules.COSINE, False, n_frames
    fit, chunk = (
        Recipe(card, sweeps, facts, forms),
        Recipe(card, sweeps, (*facts[:4], 1), forms[:7]),
    )
    return max(recipe.scratch_bytes + len(recipe.take_tables()) for recipe in (fit, chunk))


@pytest.mark.parametrize("card", ALL_CARDS)
@pytest.mark.parametrize(
    ("shape", "skips"),
    [
        ((1, 300, 2, 200), False),
        ((1, 10**6, 130, 1000), False),
        ((2000, 8, 768, 2), False),
        ((2000, 70, 300, 65), False),
        ((5000, 16, 16, 4), False),
        ((5000, 16, 2, 4), False),
        ((1, 140_000, 257, 3000), False),
        ((1, 530_000, 8, 65_536), True),
        ((1, 100_000, 1000, 12_000), True),
    ],
)
def test_a_block_takes_no_more_memory_than_it_says(card, shape, skips):
    n_problems, n_rows, n_features, n_clusters = shape
    sizes = n_problems * n_rows, n_problems * n_clusters, n_features, n_problems
    assert scratch_bytes(card, *shape, skips) <= GpuBackend(None).block_bytes(*sizes)


@given(st.lists(st.integers(1, 5000), min_size=1), st.integers(1, 300), st.integers(1, 64))
def test_spans_cover_each_row_once_in_whole_granules(sizes, n_blocks, granule):
    starts = np.cumsum([0, *sizes])
    problems, firsts, lasts = schedule.spans(starts, n_blocks, granule).T
    assert [*firsts, starts[-1]] == [0, *lasts]
    assert (firsts < lasts).all()
    assert (lasts <= starts[problems + 1]).all()
    assert not ((firsts - starts[problems]) % granule).any()
    assert len(problems) <= (n_blocks if 2 * len(sizes) <= n_blocks else 2 * n_blocks + len(sizes))


@given(
    st.lists(st.tuples(st.integers(1, 900), st.integers(1, 50)), min_size=1), st.integers(1, 200)
)
def test_pieces_cover_each_row_once_with_the_costliest_first(problems, size):
    row_starts, center_starts = np.cumsum([(0, 0), *problems], axis=0).T
    pieces = schedule.pieces(row_starts, size, center_starts)
    owners = np.full(row_starts[-1], -1)
    for problem, first, last in pieces:
        assert 0 < last - first <= size
        assert (owners[first:last] == -1).all()
        owners[first:last] = problem
    assert (owners == schedule.owners(row_starts)).all()
    assert (np.diff(np.diff(center_starts)[pieces[:, 0]]) <= 0).all()


@given(st.integers(1, 5000), st.sampled_from([16, 128, 192]), st.sampled_from([64, 128, 256]))
def test_a_triangle_has_each_center_meet_the_panels_from_its_own_on(n_centers, tile_rows, width):
    met = np.zeros((n_centers, -(-n_centers // width)), int)
    for _, first, last, panel, count in schedule.triangle(n_centers, tile_rows, width, 7):
        assert panel + count <= met.shape[1]
        met[first:last, panel : panel + count] += 1
    ahead = np.arange(met.shape[1]) - np.arange(n_centers)[:, None] // width
    assert (met[ahead >= 0] == 1).all()
    assert not met[ahead < -tile_rows // width].any()
