"""The emulator reports what is wrong on a GPU, and lets pass what is not."""

import numpy as np
import pytest
from numba import float32, int32

from flashkm_numba.gpu.compat import cuda
from lessons.lab import emulator
from lessons.lab.emulator import launch

ALL = 0xFFFFFFFF


def lines(fault):
    return [line.text for _, line in fault.value.culprits]


@pytest.mark.parametrize("shift", [-1, 1])
def test_out_of_bounds_names_the_line_and_the_thread(shift):
    @cuda.jit
    def kernel(out):
        out[0, cuda.grid(1) + shift] = 1

    with pytest.raises(emulator.OutOfBounds, match=r"thread (0 of block 0|3 of block 1)") as fault:
        launch(kernel, 2, 4, np.zeros((2, 8)))
    assert lines(fault) == ["out[0, cuda.grid(1) + shift] = 1"]


@cuda.jit
def pass_around(out, hop, after_store, after_load):
    """The last two arguments choose nothing (0), a syncwarp (1) or a syncthreads (2)."""
    tile = cuda.shared.array(64, int32)
    me = cuda.threadIdx.x
    tile[me] = -1
    cuda.syncthreads()
    for turn in range(2):
        tile[me] = me + turn
        if after_store == 2:
            cuda.syncthreads()
        if after_store == 1:
            cuda.syncwarp()
        out[me] = tile[me ^ hop]
        if after_load == 2:
            cuda.syncthreads()
        if after_load == 1:
            cuda.syncwarp()


@pytest.mark.parametrize("hop", [1, 32])
@pytest.mark.parametrize("after_store", [0, 1, 2])
@pytest.mark.parametrize("after_load", [0, 1, 2])
def test_each_barrier_is_needed_and_syncwarp_covers_only_a_warp(hop, after_store, after_load):
    out = np.zeros(64, np.int32)
    if min(after_store, after_load) >= (1 if hop < 32 else 2):
        launch(pass_around, 1, 64, out, hop, after_store, after_load)
        assert (out == (np.arange(64) ^ hop) + 1).all()
    else:
        with pytest.raises(emulator.Race, match=r"tile\[\d+\] in shared") as fault:
            launch(pass_around, 1, 64, out, hop, after_store, after_load)
        assert set(lines(fault)) == {"tile[me] = me + turn", "out[me] = tile[me ^ hop]"}


def test_blocks_race_in_spite_of_barriers():
    @cuda.jit
    def kernel(out):
        cuda.syncthreads()
        out[0] += 1
        cuda.syncthreads()

    with pytest.raises(emulator.Race, match="different blocks"):
        launch(kernel, 2, 1, np.zeros(1))


def test_aliased_arguments_race():
    @cuda.jit
    def kernel(source, target):
        target[cuda.grid(1)] = source[cuda.grid(1)]

    values = np.arange(9.0)
    with pytest.raises(emulator.Race):
        launch(kernel, 1, 8, values[1:], values[:-1])


def test_a_plain_read_races_with_an_atomic():
    @cuda.jit
    def kernel(total, out):
        cuda.atomic.add(total, 0, 1)
        out[cuda.grid(1)] = total[0]

    with pytest.raises(emulator.Race, match="atomically"):
        launch(kernel, 1, 2, np.zeros(1), np.zeros(2))


def test_only_stores_of_one_value_are_benign():
    @cuda.jit
    def kernel(flag, step):
        flag[0] = 1 + step * cuda.grid(1)

    flag = np.zeros(1)
    launch(kernel, 2, 40, flag, 0)
    assert flag[0] == 1
    with pytest.raises(emulator.Race):
        launch(kernel, 2, 40, flag, 1)


def test_the_last_block_may_read_what_the_others_fenced():
    @cuda.jit
    def kernel(parts, done, fence):
        parts[cuda.blockIdx.x] = 1
        if fence:
            cuda.threadfence()
        if cuda.atomic.add(done, 0, 1) == 2:
            done[1] = parts[0] + parts[1] + parts[2]

    done = np.zeros(2, np.int32)
    launch(kernel, 3, 1, np.zeros(3), done, True)
    assert done[1] == 3
    with pytest.raises(emulator.Race):
        launch(kernel, 3, 1, np.zeros(3), np.zeros(2, np.int32), False)


@pytest.mark.parametrize("space", ["shared", "local"])
def test_uninitialized_reads(space):
    @cuda.jit
    def kernel(out):
        tile = getattr(cuda, space).array(2, float32)
        tile[0] = 1
        out[0] = tile[0] + tile[1]

    with pytest.raises(emulator.UninitializedRead, match="tile"):
        launch(kernel, 1, 1, np.zeros(1))


def test_returned_threads_count_as_arrived_but_have_no_value():
    @cuda.jit
    def kernel(out, source):
        if cuda.threadIdx.x >= 5:
            return
        cuda.syncthreads()
        out[cuda.laneid] = cuda.shfl_sync(ALL, cuda.laneid, source)

    out = np.zeros(5)
    launch(kernel, 1, 64, out, 4)
    assert (out == 4).all()
    with pytest.raises(emulator.UninitializedRead, match="lane 5"):
        launch(kernel, 1, 64, out, 5)


@cuda.jit
def two_barriers():
    if cuda.threadIdx.x < 16:
        cuda.syncthreads()
    cuda.syncthreads()


@cuda.jit
def half_a_shuffle():
    if cuda.threadIdx.x < 16:
        cuda.shfl_xor_sync(ALL, 1, 1)
    cuda.syncthreads()


@cuda.jit
def outside_the_mask():
    cuda.syncwarp(0xFFFF)


@cuda.jit
def endless():
    while cuda.laneid == 0:
        pass


@pytest.mark.parametrize("kernel", [two_barriers, half_a_shuffle, outside_the_mask, endless])
def test_deadlocks(kernel):
    with pytest.raises(emulator.Deadlock, match=r"test_emulator_faults\.py:\d+"):
        launch(kernel, 1, 32, count=True)


def test_an_endless_loop_is_reported_by_a_launch_that_does_not_count():
    with pytest.raises(emulator.EndlessLoop, match=r"py:\d+: while cuda.laneid == 0"):
        launch(endless, 1, 32)


def test_vector_accesses_must_be_aligned_and_inside():
    @cuda.jit
    def kernel(values, at):
        values.load_run(at, 4)

    values = np.zeros(10, np.float32)
    with pytest.raises(emulator.Misaligned):
        launch(kernel, 1, 1, values[1:], 0)
    with pytest.raises(emulator.OutOfBounds):
        launch(kernel, 1, 1, values, 8)


def test_a_python_error_is_reported_with_its_line():
    @cuda.jit
    def kernel(out):
        out[cuda.grid(1) / 2] = 1

    with pytest.raises(emulator.KernelCrash, match="TypeError") as fault:
        launch(kernel, 1, 1, np.zeros(1))
    assert lines(fault) == ["out[cuda.grid(1) / 2] = 1"]


@pytest.mark.parametrize(("grid", "block"), [(0, 1), (1.5, 1), (1, (64, 32)), ((1, 70000), 1)])
def test_launches_that_a_gpu_refuses(grid, block):
    with pytest.raises(emulator.BadLaunch):
        launch(endless, grid, block)
