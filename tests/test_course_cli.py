"""The course's command line, its grader's messages, and its bench."""

import os
import time
from types import SimpleNamespace

import numpy as np
import pytest
from numba import float32, typeof

import lessons.__main__ as cli
from flashkm_numba.gpu.compat import HAS_COMPILER, compile_ptx, cuda
from lessons import course, nsight
from lessons.lab import bench, device, emulator, pictures, results, sources
from lessons.lab.gpu import EmulatedGpu
from lessons.lab.tasks import ASSIGN, UPDATE, Case, WrongAnswer
from reference import oracle

LESSON = course.lesson(2)
RECORD = results.recorded()


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("LESSONS_WORKSPACE", str(tmp_path / "workspace"))
    monkeypatch.setenv("LESSONS_NO_GPU", "1")
    monkeypatch.setattr(results, "RECORD", tmp_path / "record.json")


@pytest.fixture
def command(capsys):
    def run(line):
        status = cli.main(line.split())
        return status, "".join(capsys.readouterr())

    return run


def submit(source):
    sources.make_folder(sources.workspace())
    sources.work_file(LESSON).write_text(source)


def test_start_check_and_finish(command):
    assert command("check 2")[0] == 2
    assert command("start 2")[0] == 0
    assert "[started]" in command("list")[1]
    status, text = command("check 2")
    assert status == 1 and "still the starter" in text

    submit(sources.answer(LESSON))
    assert command("start 2")[0] == 2
    assert sources.work(LESSON) == sources.answer(LESSON)
    status, text = command("check")
    assert status == 0 and "Passed." in text


def test_a_failure_shows_the_line_the_thread_the_smallest_input_and_a_hint(command):
    submit(sources.wrong_answer(LESSON, LESSON.mistakes[0]))
    text = command("check 2")[1]
    for part in "lesson02.py:", "difference = ", "thread 1 of block 0", "N=1 D=1 K=1", "spare":
        assert part in text


def test_failures_are_shrunk(command):
    submit(sources.answer(LESSON).replace("point = cuda.grid(1)", "point = cuda.threadIdx.x"))
    assert "N=129 D=1 K=1" in command("check 2")[1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def assign(", "def assign((", "SyntaxError"),
        ("    return labels", "    return distances.argmin(1)", "lesson02.py:"),
        ("    return labels", "    pass", "labels should be integers"),
        ("cuda.grid(1)", "cuda.gird(1)", "gird"),
        ("labels[point] = label", "cuda.atomic.add(labels[point], 1)", "the index apart"),
    ],
)
def test_broken_code_is_a_failure_and_not_a_crash(command, old, new, message):
    submit(sources.answer(LESSON).replace(old, new))
    status, text = command("check 2")
    assert status == 1 and message in text


@pytest.mark.skipif(not HAS_COMPILER, reason="numba-cuda is not installed")
def test_python_that_numba_refuses_fails_without_a_gpu(command):
    submit(sources.answer(LESSON).replace("labels[point] = label", "labels[point] = eval('label')"))
    status, text = command("check 2")
    assert status == 1 and "FAIL  distance matrix compiles" in text
    assert "Numba knows few of Python's functions" in text


def test_bad_requests(command):
    assert command("start 99") == (2, f"There is no lesson 99. Choose from {course.numbers()}.\n")
    assert command("bench 2 --record")[0] == 2
    assert not results.RECORD.exists()
    with pytest.raises(SystemExit):
        command("bench 2 --shape 5,0")


@pytest.mark.parametrize("number", course.numbers())
def test_diff(command, number):
    status, text = command(f"diff {number}")
    assert status == 0
    assert ("starts afresh" if course.lesson(number).builds_on is None else "\n+") in text


def test_the_tasks_reject_wrong_answers():
    problem = ASSIGN.pose(Case(40, 3, 4))
    labels = oracle.nearest(*problem.inputs)
    problem.verify(labels)
    labels[-1] ^= 1
    with pytest.raises(WrongAnswer, match=r"labels\[39\]"):
        problem.verify(labels)

    problem = UPDATE.pose(Case(500, 3, 4, "skewed"))
    points, labels, n_clusters = problem.inputs
    sums, counts = np.zeros((n_clusters, 3), np.float32), np.bincount(labels, minlength=4)
    np.add.at(sums, labels, points)
    problem.verify(sums, counts)
    for wrong in (sums + 0.1, counts), (sums * np.nan, counts), (sums, counts + 1), (sums,):
        with pytest.raises(WrongAnswer):
            problem.verify(*wrong)


def test_host_code_that_a_gpu_would_not_run_fails_on_the_emulator_too():
    gpu = EmulatedGpu()
    array = gpu.zeros((3, 2), "float32")
    assert gpu.to_host(array[1:]).shape == (2, 2)
    for misuse in lambda: array[0, 0], lambda: np.sum(array):
        with pytest.raises(TypeError, match="to_host"):
            misuse()
    with pytest.raises(emulator.BadLaunch, match="to_device"):
        gpu.launch(device.clear, 1, 1, np.zeros(1))


def test_without_a_gpu_or_a_record_no_time_is_shown(command):
    status, text = command("bench 2")
    assert status == 0
    assert "load sectors" in text and "No GPU times have been recorded" in text
    assert " ms" not in text


class FakeArray(np.ndarray):
    def copy_to_host(self):
        return np.array(self)


@pytest.fixture
def fake_gpu(monkeypatch):
    """Numba's host API over the emulator, with a clock that gains 1 ms a launch."""
    clock = SimpleNamespace(ms=0)

    class Event:
        def record(self):
            self.ms = clock.ms

        def synchronize(self):
            pass

    def start(launch):
        clock.ms += 1
        if launch.kernel is not device.stall:
            emulator.launch(launch.kernel, launch.grid, launch.block, *launch.args)

    card = SimpleNamespace(
        name="Fake card",
        compute_capability=(9, 0),
        MULTIPROCESSOR_COUNT=132,
        CLOCK_RATE=1_980_000,
        MEMORY_CLOCK_RATE=2_619_000,
        GLOBAL_MEMORY_BUS_WIDTH=5120,
    )
    api = SimpleNamespace(
        get_current_device=lambda: card,
        device_array=lambda shape, dtype: np.ones(shape, dtype).view(FakeArray),
        to_device=lambda array: array.copy().view(FakeArray),
        event=Event,
        event_elapsed_time=lambda start, end: end.ms - start.ms,
    )
    monkeypatch.setattr(device, "cuda", api)
    monkeypatch.setattr(device, "start", start)
    monkeypatch.setattr(bench.Worker, "call", lambda self, function, *args: function(*args))
    monkeypatch.setattr(cli, "has_gpu", lambda: True)


@pytest.mark.usefixtures("fake_gpu")
def test_a_record_is_written_and_later_shown_as_recorded(command, monkeypatch, tmp_path):
    line = "bench 2 --shape 9,2,3 --record"
    status, text = command(f"{line} --output {tmp_path}")
    assert status == 0 and "Measured just now on Fake card" in text
    assert (tmp_path / "ladder.png").stat().st_size
    record = results.recorded()
    (timing,) = record.timings
    assert (timing.ms, timing.kernels_ms) == (2, {"fill_distances": 1, "row_argmin": 1})
    assert timing.peak_bytes == 4 * (9 * 2 + 3 * 2 + 9 * 3 + 9)
    assert record.card.bytes_per_s == pytest.approx(3.35e12, rel=0.01)
    assert record.card.float32_flops == pytest.approx(67e12, rel=0.01)

    monkeypatch.setattr(cli, "has_gpu", lambda: False)
    assert f"Recorded on Fake card by `python -m lessons {line}`" in command("bench 2")[1]


@pytest.mark.usefixtures("fake_gpu")
def test_a_wrong_kernel_is_not_timed_and_the_solution_still_is(command):
    submit(sources.answer(LESSON).replace("distance < best", "distance > best"))
    status, text = command("bench 2 --shape 9,2,3")
    assert status == 1
    assert "2.000" in text and "(yours) failed: WrongAnswer" in text


def test_the_record_is_whole_and_shows_the_two_speed_ups():
    recorded = {(timing.lesson, timing.name, timing.case) for timing in RECORD.timings}
    jobs = bench.plan(None, None, lambda _: None)
    assert recorded == {(job.lesson, job.name, job.case) for job in jobs}
    assert not any(timing.error for timing in RECORD.timings)
    assign, update = (RECORD.ladders()[key] for key in pictures.HEADLINES)
    assert assign[0].ms / assign[-1].ms >= 21
    assert update[0].case.data == "skewed" and update[0].ms / update[-1].ms >= 6.3


def test_the_ladder_is_drawn_from_the_record(command):
    assert command("ladder")[0] == 2
    RECORD.save(results.RECORD)
    assert command("ladder")[0] == 0
    assert results.RECORD.with_name("ladder.png").stat().st_size
    picture = pictures.headline(RECORD)
    assert f"Recorded on {RECORD.card.name}" in picture.get_supxlabel()
    for axes, key in zip(picture.axes, pictures.HEADLINES, strict=True):
        times = [timing.ms for timing in RECORD.ladders()[key]]
        assert [bar.get_width() for bar in axes.patches] == pytest.approx(times)


def test_a_stage_is_compared_only_with_the_one_just_before_it():
    RECORD.save(results.RECORD)
    lines = str(bench.recorded_for(bench.plan(9, None, lambda _: None))).splitlines()
    tiles, padded = (RECORD.first(name) for name in ("shared tiles", "padded tile"))
    vs_before = [
        next(line for line in lines if line.startswith(timing.label)).split()[4]
        for timing in (tiles, padded)
    ]
    assert vs_before == ["-", f"{tiles.ms / padded.ms:.2f}x"]


def test_a_timeline_is_printed_as_a_row_for_each_engine():
    numbers = {"in all (ms)": 5.0}
    for step, start, end in ("fill 0", 0, 1), ("fill 1", 1, 2.5), ("kernel 0", 1, 5):
        numbers |= {f"{step} starts (ms)": start, f"{step} ends (ms)": end}
    text = str(results.Results(RECORD.card, [], [results.Timing(18, "overlap", numbers=numbers)]))
    rows = [line.split() for line in text.splitlines()]
    assert ["in", "all", "(ms)", "5"] in rows
    assert rows[-2:] == [["fill", "0.0-1.0", "1.0-2.5"], ["kernel", "1.0-5.0"]]
    assert "starts" not in text


def test_the_profiler_s_counters_are_read_and_added_up_for_each_launch():
    lines = ["==PROF== Connected to process 1", '"ID","Kernel Name","Metric Name","Metric Value"']
    for launch, value in enumerate(["1,024", "3.00"]):
        for names in nsight.METRICS.values():
            lines += [f'"{launch}","kernel(a, b)","{name}","{value}"' for name in names]
    first, second = nsight.parse("\n".join(lines))
    assert (first["global_loads"], first["bank_conflicts"]) == (1024, 2048)
    assert (second["shared_loads"], second["shared_wavefronts"]) == (3, 6)
    assert nsight.parse("==WARNING== No kernels were profiled.") == []
    with pytest.raises(KeyError):
        nsight.parse("\n".join(lines[:-1]))


def test_the_worker_is_another_process_that_can_be_replaced(monkeypatch):
    worker = bench.Worker()
    try:
        first = worker.call(os.getpid)
        with monkeypatch.context() as patch, pytest.raises(bench.multiprocessing.TimeoutError):
            patch.setattr(bench, "JOB_SECONDS", 0.05)
            worker.call(time.sleep, 60)
        worker.stop()
        assert worker.call(os.getpid) not in (first, os.getpid())
    finally:
        worker.stop()


@pytest.mark.skipif(not HAS_COMPILER, reason="numba-cuda is not installed")
def test_the_bench_s_own_kernels_compile():
    cell = typeof(np.zeros(1, np.float32))
    assert "fma.rn.f32" in compile_ptx(device.stall, (cell, typeof(1)), (9, 0))
    assert "st.global" in compile_ptx(device.clear, (cell,), (7, 5))


def test_the_pictures_say_what_was_counted():
    @cuda.jit
    def kernel(values, bins):
        tile = cuda.shared.array(128, float32)
        tile[4 * cuda.laneid] = values[2 * cuda.laneid]
        cuda.atomic.add(bins, cuda.laneid // 20, 1)

    report = emulator.launch(kernel, 1, 32, np.ones(64, np.float32), np.zeros(2), count=True)
    title = pictures.sectors(report.worst_request("global", "load")).texts[0]
    assert "8 sectors, 128 of 256 bytes" in title.get_text()
    assert "4-way" in pictures.banks(report.worst_request("shared")).texts[0].get_text()
    assert "queue is 20" in pictures.pileups(report, "bins").axes[0].get_title("left")
