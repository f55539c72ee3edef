"""Time the stages on a GPU; without one, count them on the emulator and show the record."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from types import ModuleType
from typing import Any, TypeVar

from lessons import course
from lessons.lab import sources
from lessons.lab.device import Card, RealGpu
from lessons.lab.results import Results, Timing, recorded, table
from lessons.lab.runs import measure, run
from lessons.lab.spec import Lesson, Stage
from lessons.lab.tasks import Case, Problem

JOB_SECONDS = 120
Shape = tuple[int, int, int]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Job:
    """A stage on a case, or an experiment; from the learner's `source`, or else the solution."""

    lesson: int
    name: str
    ladder: str = ""
    case: Case | None = None
    source: str | None = None
    after_gap: bool = False

    def blank(self) -> Timing:
        yours = self.source is not None
        return Timing(
            self.lesson, self.name, self.ladder, self.case, yours, after_gap=self.after_gap
        )

    def module(self) -> ModuleType:
        if self.source is None:
            return course.lesson(self.lesson).solution
        return sources.load(self.source, f"lesson{self.lesson:02}.py")

    def stage(self) -> Stage:
        return next(s for s in course.lesson(self.lesson).stages if s.name == self.name)


def _importable(last: int | None) -> Iterator[Lesson]:
    for number in course.numbers():
        if last is None or number <= last:
            try:
                yield course.lesson(number)
            except Exception as error:  # one broken lesson should not cost the others their run
                print(f"Lesson {number} is left out: {error!r}", file=sys.stderr)


def plan(
    number: int | None, shape: Shape | None, work_of: Callable[[Lesson], str | None]
) -> list[Job]:
    """Every lesson's jobs; or one lesson's, with the naive stage and the stage before its own."""
    lessons = list(_importable(number))
    chosen = lessons if number is None else [course.lesson(number)]
    work = {lesson.number: work_of(lesson) for lesson in chosen}
    ladders: dict[str, list[tuple[int, Stage]]] = {}
    for lesson in lessons:
        for stage in lesson.stages:
            ladders.setdefault(stage.task.ladder, []).append((lesson.number, stage))

    jobs = []
    for ladder, rungs in ladders.items():
        own = [i for i, (lesson_number, _) in enumerate(rungs) if lesson_number in work]
        if not own:
            continue
        cases = rungs[0][1].task.bench_cases
        shown = sorted({0, max(own[0] - 1, 0), *own})
        for case in dict.fromkeys(Case(*shape, case.data) if shape else case for case in cases):
            for i in shown:
                gap = i > 0 and i - 1 not in shown
                job = Job(rungs[i][0], rungs[i][1].name, ladder, case, after_gap=gap)
                jobs.append(job)
                if source := work.get(job.lesson):
                    jobs.append(replace(job, source=source))
    return jobs + [Job(lesson.number, name) for lesson in chosen for name in lesson.experiments]


@lru_cache(maxsize=2)
def _posed(pose: Callable[[Case], Problem], case: Case) -> Problem:
    """Stages in a row share a problem, and with it the oracle's answer."""
    return pose(case)


def _card() -> Card:
    return RealGpu().card()


def time_job(job: Job) -> Timing:
    """Check a stage's answer on the GPU, which also compiles it, and only then time it."""
    try:
        return _time(job, RealGpu())
    except Exception as error:
        return replace(job.blank(), error=f"{type(error).__name__}: {error}")


def _time(job: Job, gpu: RealGpu) -> Timing:
    if job.case is None:
        numbers = course.lesson(job.lesson).experiments[job.name](gpu, job.module())
        return replace(job.blank(), numbers={name: float(x) for name, x in numbers.items()})
    stage = job.stage()
    done = run(getattr(job.module(), stage.function), _posed(stage.task.pose, job.case), gpu)
    once = [launch for launch in done.launches if launch.once_per_fit]
    every = [launch for launch in done.launches if not launch.once_per_fit]
    ms, *each = gpu.time_launches(every)
    kernels_ms: dict[str, float] = {}
    for launch, part in zip(every, each, strict=True):
        kernels_ms[launch.name] = kernels_ms.get(launch.name, 0.0) + part
    return replace(
        job.blank(),
        ms=ms,
        kernels_ms=kernels_ms,
        once_per_fit_ms=gpu.time_launches(once)[0] if once else 0.0,
        flops=stage.task.flops(job.case),
        traffic=stage.task.traffic(job.case),
        peak_bytes=gpu.allocated_bytes,
        tensor_cores=stage.tensor_cores,
    )


class Worker:
    """A process to use the GPU in. A bad access or an endless kernel costs only that process."""

    def __init__(self) -> None:
        self._pool: Any = None

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        if self._pool is None:
            self._pool = multiprocessing.get_context("spawn").Pool(1)
        result: Result = self._pool.apply_async(function, args).get(JOB_SECONDS)
        return result

    def stop(self) -> None:
        """End the process. The next call starts a new one."""
        if self._pool is not None:
            self._pool.terminate()
            self._pool = None


def time_jobs(
    jobs: Sequence[Job], command: str, on_progress: Callable[[Results], None] = lambda _: None
) -> Results:
    """Run the jobs on the GPU. One that fails is reported as such, and the rest go on."""
    worker = Worker()
    try:
        results = Results(worker.call(_card), [command], [])
        for job in jobs:
            try:
                timing = worker.call(time_job, job)
            except multiprocessing.TimeoutError:
                timing = replace(job.blank(), error=f"no result after {JOB_SECONDS} s")
            if timing.error and not timing.error.startswith("WrongAnswer"):
                worker.stop()
            results.timings.append(timing)
            on_progress(results)
    finally:
        worker.stop()
    return results


_COUNTS = {
    "loads": "global_loads",
    "load sectors": "global_load_sectors",
    "store sectors": "global_store_sectors",
    "shared loads": "shared_loads",
    "conflicts": "bank_conflicts",
    "atomics": "global_atomics",
    "collisions": "global_atomic_collisions",
    "divergent": "divergent_branches",
    "barriers": "barriers",
    "shuffles": "shuffles",
}


def count_jobs(jobs: Sequence[Job]) -> str:
    """Tables of the emulator's counts, on a case small enough for it."""
    ladders: dict[str, dict[Job, None]] = {}
    for job in jobs:
        if job.case:
            ladders.setdefault(job.ladder, {})[replace(job, case=None)] = None
    parts = []
    for ladder, rungs in ladders.items():
        case, totals, failures = next(iter(rungs)).stage().task.count_case, {}, []
        for job in rungs:
            stage, label = job.stage(), job.blank().label
            try:
                done = measure(getattr(job.module(), stage.function), stage.task, case)
                totals[label] = vars(done.report.total)
            except Exception:
                failures.append(f"{label} fails: see `python -m lessons check {job.lesson}`.")
        used = {title: c for title, c in _COUNTS.items() if any(t[c] for t in totals.values())}
        rows = [[label, *(f"{t[c]:,}" for c in used.values())] for label, t in totals.items()]
        heading = f"{ladder}, {case}, counted by the emulator"
        parts.append("\n".join([heading, table(["stage", *used], rows), *failures]))
    return "\n\n".join(parts)


def recorded_for(jobs: Sequence[Job]) -> Results | None:
    """The part of the record that covers these jobs' solutions, if any does."""
    record, gaps = recorded(), {(job.lesson, job.name): job.after_gap for job in jobs}
    if record is None:
        return None
    timings = [
        replace(timing, after_gap=gaps[timing.lesson, timing.name])
        for timing in record.timings
        if (timing.lesson, timing.name) in gaps
    ]
    return replace(record, timings=timings) if timings else None


def without_gpu(jobs: Sequence[Job]) -> tuple[str, Results | None]:
    """What the bench shows when there is no GPU, and the recorded results in it."""
    record = recorded_for(jobs)
    times = str(record) if record else "No GPU times have been recorded for this yet."
    parts = ["There is no GPU here, so nothing was timed.", count_jobs(jobs), times]
    return "\n\n".join(filter(None, parts)), record
