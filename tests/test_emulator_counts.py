"""The emulator's counts, on patterns whose cost the CUDA programming guide states."""

import math

import numpy as np
import pytest
from numba import float32

from flashkm_numba.gpu.compat import cuda
from lessons.lab.emulator import launch


@pytest.mark.parametrize(
    ("offset", "stride", "sectors"), [(0, 0, 1), (0, 1, 4), (1, 1, 5), (0, 2, 8), (0, 8, 32)]
)
def test_sectors(offset, stride, sectors):
    @cuda.jit
    def kernel(values, out):
        out[cuda.grid(1)] = values[cuda.grid(1) * stride]

    values = np.zeros(1024, np.float32)[offset:]
    report = launch(kernel, 2, 64, values, np.zeros(128, np.float32), count=True)
    assert (report.total.global_loads, report.of("values").sectors_per_load) == (4, sectors)
    assert report.of("out").sectors_per_store == 4
    assert len(report.worst_request("global", "load").sectors) == sectors


def shared_load(index_of_lane, n):
    @cuda.jit
    def kernel():
        tile = cuda.shared.array(2048, float32)
        at = index_of_lane(cuda.laneid)
        tile.store_run(at, (0,) * n)
        cuda.syncthreads()
        tile.load_run(at, n)

    return list(launch(kernel, 1, 32, count=True).by_line.values())[-1]


@pytest.mark.parametrize("stride", [1, 2, 3, 8, 32, 33])
def test_bank_conflicts_follow_the_gcd(stride):
    assert shared_load(lambda lane: lane * stride, 1).bank_conflicts == math.gcd(stride, 32) - 1


@pytest.mark.parametrize(
    ("index_of_lane", "n", "wavefronts", "conflicts"),
    [
        (lambda lane: 0, 1, 1, 0),
        (lambda lane: lane // 16 * 32, 1, 2, 1),
        (lambda lane: 2 * lane, 2, 2, 0),
        (lambda lane: lane // 2 * 2, 2, 1, 0),
        (lambda lane: 4 * lane, 4, 4, 0),
        (lambda lane: 8 * lane, 4, 8, 4),
        (lambda lane: 0, 4, 2, 0),
    ],
)
def test_broadcasts_and_wide_accesses(index_of_lane, n, wavefronts, conflicts):
    counts = shared_load(index_of_lane, n)
    assert (counts.shared_wavefronts, counts.bank_conflicts) == (wavefronts, conflicts)


def test_lanes_in_different_iterations_do_not_share_a_request():
    @cuda.jit
    def kernel(out):
        for turn in range(4):
            if cuda.laneid % 4 == turn:
                out[cuda.laneid] = 1

    total = launch(kernel, 1, 32, np.zeros(32, np.float32), count=True).total
    assert (total.global_stores, total.divergent_branches) == (4, 4)


def test_divergence_barriers_and_shuffles():
    @cuda.jit
    def kernel():
        value = 0
        if cuda.threadIdx.x < 32:
            value = cuda.shfl_xor_sync(0xFFFFFFFF, value, 1)
        cuda.syncthreads()
        while value < cuda.threadIdx.x % 3:
            value += 1

    report = launch(kernel, 3, 64, count=True)
    total = report.total
    assert (total.divergent_branches, total.barriers, total.shuffles) == (3 * 2 * 2, 3, 3)
    assert report.worst_line("divergent_branches").text.startswith("while")


def test_atomic_collisions_and_pileups():
    @cuda.jit
    def kernel(bins):
        cuda.atomic.add(bins, cuda.laneid % 4, 1)

    report = launch(kernel, 2, 32, np.zeros(4, np.int32), count=True)
    assert (report.total.global_atomics, report.total.global_atomic_collisions) == (64, 56)
    assert report.pileups == {("bins", 4 * i): 16 for i in range(4)}
