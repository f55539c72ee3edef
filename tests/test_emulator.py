"""The emulator computes what a GPU computes."""

import math
from fractions import Fraction
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import float32, int32, uint16, uint32, uint64

from flashkm_numba.gpu.compat import cuda
from lessons.lab.emulator import exchange, lane, launch, twin
from lessons.lab.emulator.scalars import fma

ALL = 0xFFFFFFFF
both_modes = pytest.mark.parametrize("count", [False, True])


@cuda.jit(device=True)
def warp_sum(value):
    for hop in (16, 8, 4, 2, 1):
        value += cuda.shfl_xor_sync(ALL, value, hop)
    return value


def make_block_sum(n_warps):
    @cuda.jit(device=True, inline="always")
    def combine(partials):
        total = float32(0)
        for warp in range(n_warps):
            total += partials[warp]
        return total

    @cuda.jit
    def block_sum(values, out):
        partials = cuda.shared.array(n_warps, float32)
        i, total = cuda.grid(1), float32(0)
        while i < len(values):
            total += values[i]
            i += cuda.gridsize(1)
        total = warp_sum(total)
        if cuda.laneid == 0:
            partials[cuda.threadIdx.x // 32] = total
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            cuda.atomic.add(out, 0, combine(partials))

    return block_sum


@both_modes
@pytest.mark.parametrize("seed", [None, 1])
def test_a_reduction_from_a_factory(count, seed):
    out = np.zeros(1, np.float32)
    launch(make_block_sum(3), 2, 96, np.arange(500, dtype=np.float32), out, count=count, seed=seed)
    assert out[0] == 499 * 250


def test_three_dimensional_indices():
    @cuda.jit
    def kernel(out):
        x, y, z = cuda.grid(3)
        out[z, y, x] = (z * cuda.gridsize(2)[1] + y) * cuda.gridsize(1) + x

    out = np.zeros((4, 6, 8), np.int32)
    launch(kernel, (2, 3, 2), (4, 2, 2), out)
    assert (out.ravel() == np.arange(out.size)).all()


def test_casts_and_stores_wrap():
    @cuda.jit
    def kernel(source, out, narrow):
        out[0] = uint32(-1)
        out[1] = int32(source[0])
        out[2] = source[0] & -2
        out[3] = uint16(70000)
        out[4] = uint64(3) + out[1]
        out[5] = int32(float32(1e30))
        out[6] = cuda.popc(int32(-1)) + 100 * cuda.clz(uint32(1)) + 10000 * cuda.ffs(8)
        out[7] = math.isinf(float32(1e30) * float32(1e30)) + math.isnan(math.sqrt(float32(-1)))
        narrow[0] = 257

    out, narrow = np.zeros(8, np.int64), np.zeros(1, np.uint8)
    launch(kernel, 1, 1, np.array([ALL], np.uint32), out, narrow)
    assert out.tolist() == [ALL, -1, ALL - 1, 4464, 2, 2**31 - 1, 43132, 2]
    assert narrow[0] == 1


@settings(max_examples=100, deadline=None, derandomize=True)
@given(*[st.floats(-(2.0**20), 2.0**20, width=32)] * 3)
def test_fma_is_the_nearest_float32(a, b, c):
    result = fma(np.float32(a), np.float32(b), np.float32(c))
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    for rival in np.nextafter(result, np.float32([-np.inf, np.inf])):
        assert abs(Fraction(float(result)) - exact) <= abs(Fraction(float(rival)) - exact)


def test_fma_does_not_round_twice():
    a = np.float32(1 + 2**-12)
    assert fma(a, a, np.float32(2**-80)) == np.float32(1 + 2**-11 + 2**-23)


def test_shuffles_and_votes():
    @cuda.jit
    def kernel(out):
        me = cuda.laneid
        out[0, me] = cuda.shfl_up_sync(ALL, me, 3)
        out[1, me] = cuda.shfl_down_sync(ALL, me, 3)
        out[2, me] = cuda.shfl_sync(-1, me * 2, 5)
        out[3, me] = uint32(cuda.ballot_sync(ALL, me % 2))
        out[4, me] = uint32(cuda.match_any_sync(ALL, me // 8))
        out[5, me] = cuda.any_sync(ALL, me == 7) + 2 * cuda.all_sync(ALL, me < 31)
        out[6, me] = cuda.syncthreads_count(me < 5) + 10 * cuda.syncthreads_or(me == 3)

    out, me = np.zeros((7, 32), np.int64), np.arange(32)
    launch(kernel, 1, 32, out)
    expected = [np.where(me < 3, me, me - 3), np.where(me > 28, me, me + 3), 10, 0xAAAAAAAA]
    for row, wanted in zip(out, [*expected, 0xFF << (me // 8 * 8), 1, 15], strict=True):
        assert (row == wanted).all()


def test_teams_with_their_own_masks_run_independently():
    @cuda.jit
    def kernel(out):
        team, value = cuda.laneid // 8, 1
        for _ in range(team):
            value += cuda.shfl_xor_sync(0xFF << (8 * team), value, 1)
        out[cuda.laneid] = value

    out = np.zeros(32, np.int32)
    launch(kernel, 1, 32, out)
    assert (out == 2 ** (np.arange(32) // 8)).all()


def test_atomics_return_the_old_value():
    @cuda.jit
    def kernel(cells, tickets):
        i = cuda.grid(1)
        tickets[i] = cuda.atomic.add(cells, 0, 1)
        cuda.atomic.sub(cells, 1, 2)
        cuda.atomic.min(cells, 2, -i)
        cuda.atomic.max(cells, 3, i)
        cuda.atomic.or_(cells, 4, 1 << i % 4)
        cuda.atomic.exch(cells, 5, 9)
        cuda.atomic.cas(cells, 6, 0, i + 1)

    cells, tickets = np.zeros(7, np.int32), np.zeros(64, np.int32)
    launch(kernel, 2, 32, cells, tickets, seed=0)
    assert cells.tolist() == [64, -128, -63, 63, 15, 9, tickets.argmin() + 1]
    assert sorted(tickets) == list(range(64)) != tickets.tolist()


class Problem(NamedTuple):
    points: np.ndarray
    scale: float


def test_views_strides_and_named_tuples():
    @cuda.jit
    def kernel(problem, outputs):
        row = cuda.grid(1)
        scratch = cuda.local.array((2, 2), float32)
        scratch[:] = 0
        for value in problem.points[row][1::2]:
            scratch[1][0] += value
        outputs[0][2:][row] = scratch[1, 0] * problem.scale

    points, out = np.arange(60, dtype=np.float32).reshape(6, 10).T[::-2], np.zeros(7)
    launch(kernel, 1, 5, Problem(points, 0.5), (out,))
    assert (out[2:] == points[:, 1::2].sum(axis=1) / 2).all()


def test_dynamic_shared_arrays_alias():
    @cuda.jit
    def kernel(out):
        floats = cuda.shared.array(0, float32)
        words = cuda.shared.array(0, uint32)
        floats[1] = 1
        out[0], out[1], out[2] = words[1], len(words), floats[1:].view(uint16)[1]

    out = np.zeros(3, np.int64)
    launch(kernel, 1, 1, out, shared_bytes=24)
    assert out.tolist() == [0x3F800000, 6, 0x3F80]


@both_modes
def test_twins_by_name_and_through_a_module(count):
    rotate, module = object(), ModuleType("primitives")
    module.rotate = rotate

    @twin(rotate)
    def _(array, index):
        return exchange(array.load_run(index, 2))[(lane() + 1) % 32]

    @cuda.jit
    def kernel(values, out):
        i = 2 * cuda.laneid
        out.store_run(i, (rotate(values, i)[0], module.rotate(values, i)[1]))

    values, out = np.arange(64, dtype=np.float32), np.zeros(64, np.float32)
    report = launch(kernel, 1, 32, values, out, count=count)
    assert (out == np.roll(values, -2)).all()
    assert (report.total.global_loads, report.total.global_store_sectors) == (2 * count, 8 * count)
