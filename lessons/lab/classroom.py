"""A lesson as its notebook sees it."""

from types import ModuleType

from lessons import course
from lessons.lab import bench, grader, pictures, sources
from lessons.lab.device import has_gpu
from lessons.lab.drawing import Picture


class Classroom:
    """The learner's work on one lesson: the notebook's `%%exercise` cell, or else their file."""

    def __init__(self, number: int) -> None:
        self.spec = course.lesson(number)
        self._cell: str | None = None

    @property
    def solution(self) -> ModuleType:
        return self.spec.solution

    @property
    def yours(self) -> ModuleType:
        """The learner's code, as a module."""
        return sources.load(*self._work())

    def exercise(self, _: str, cell: str) -> None:
        """The `%%exercise` magic. A cell left as it came gives way to the learner's file."""
        untouched = cell.strip() == sources.starter(self.spec).strip()
        # The blank line stands for the magic's, so that failures number lines as the cell does.
        self._cell = None if untouched else "\n" + cell

    def _work(self) -> tuple[str, str]:
        if self._cell:
            return self._cell, "cell"
        if source := sources.work(self.spec):
            return source, sources.work_file(self.spec).name
        return "\n" + sources.starter(self.spec), "cell"

    def check(self) -> None:
        """Grade the learner's work."""
        print(grader.grade(self.spec, *self._work()))

    def bench(self, shape: bench.Shape | None = None) -> Picture | None:
        """Print the bench's table for this lesson, and give its plot if there are times."""
        source = self._cell or sources.work(self.spec)
        jobs = bench.plan(self.spec.number, shape, lambda _: source)
        if has_gpu():
            timed = bench.time_jobs(jobs, "lesson.bench()")
            text, results = str(timed), timed if timed.timings else None
        else:
            text, results = bench.without_gpu(jobs)
        print(text)
        return pictures.ladder(results) if results and any(t.ms for t in results.timings) else None


def enter(number: int) -> Classroom:
    """Open a lesson in a notebook, and define `%%exercise`."""
    from IPython.core.getipython import get_ipython

    classroom = Classroom(number)
    if shell := get_ipython():
        shell.register_magic_function(classroom.exercise, "cell", "exercise")
    print("Found a GPU." if has_gpu() else "No GPU found: kernels will run on the emulator.")
    return classroom
