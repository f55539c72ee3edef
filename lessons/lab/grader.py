"""Grade an exercise: first its answers, then its mechanism, then on a real GPU if there is one."""

import inspect
import re
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Literal

from lessons.lab import emulator, sources
from lessons.lab.device import RealGpu, has_gpu
from lessons.lab.gpu import EmulatedGpu, Gpu
from lessons.lab.runs import run
from lessons.lab.spec import Lesson, Skipped, Stage, Unmet
from lessons.lab.tasks import Case, WrongAnswer

SHRINK_SECONDS = 3.0

_GENERAL_HINTS: dict[type, str] = {
    emulator.OutOfBounds: "Grids and tiles overhang the data. Which threads have nothing to do?",
    emulator.Race: "Give each element one writer, use an atomic, or put a barrier between the two.",
    emulator.UninitializedRead: "Who should have written it, and what makes the reader wait?",
    emulator.Deadlock: "Every thread must reach the same barrier or shuffle, whatever its branch.",
    emulator.EndlessLoop: "Does every trip move the loop's variable toward its end?",
}

# Slips that any lesson invites, by what the emulator or the compiler says about them.
_COMMON_SLIPS = {
    r"Array' object has no attribute": "A kernel's arrays have no NumPy methods. Write the loop.",
    r"missing \d required positional.*cuda\.atomic": "An atomic takes the array and the index "
    "apart: `cuda.atomic.add(sums, (row, column), value)`.",
    r"Untyped global name": "Numba knows few of Python's functions, and not the one named above. "
    "Use `range`, which can count down, with plain arithmetic.",
}


@dataclass(frozen=True)
class Finding:
    status: Literal["pass", "FAIL", "skip"]
    subject: str
    detail: str = ""
    hint: str = ""

    def __str__(self) -> str:
        notes = "\n".join(filter(None, [self.detail, self.hint and f"Hint: {self.hint}"]))
        return f"  {self.status}  {self.subject}\n{textwrap.indent(notes, ' ' * 8)}".rstrip()


@dataclass(frozen=True)
class Verdict:
    """What the grader found. It stops at the first failure."""

    heading: str
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        return all(finding.status != "FAIL" for finding in self.findings)

    def __str__(self) -> str:
        ending = "Passed." if self.passed else "Not yet."
        return "\n".join([self.heading, *map(str, self.findings), ending])


def _describe(error: Exception) -> str:
    if isinstance(error, emulator.KernelFault | WrongAnswer | Unmet):
        return str(error)
    text = "".join(traceback.format_exception_only(error)).rstrip()
    frames = traceback.extract_tb(error.__traceback__)
    for frame in [frame for frame in frames if frame.filename.startswith("exercise_")][-1:]:
        text += f"\n  at {Path(frame.filename).name}:{frame.lineno}: {frame.line}"
    return text


def _attempt(
    stage: Stage, work: ModuleType, gpu: Callable[[], Gpu], case: Case
) -> Exception | None:
    problem = stage.task.pose(case)
    try:
        run(getattr(work, stage.function), problem, gpu())
    except Exception as error:  # a learner's code may raise anything
        return error
    return None


def _smaller(case: Case) -> Iterator[Case]:
    for axis, size in enumerate(case[:3]):
        for smaller in sorted({1, 2, size // 2, size * 3 // 4, size - 1}):
            if 1 <= smaller < size:
                yield Case._make((*case[:axis], smaller, *case[axis + 1 :]))


def _shrink(
    attempt: Callable[[Case], Exception | None], case: Case, error: Exception
) -> tuple[Case, Exception]:
    """Reduce N, D and K for as long as the failure stays of the same kind."""
    deadline, candidates = time.monotonic() + SHRINK_SECONDS, _smaller(case)
    while time.monotonic() < deadline and (candidate := next(candidates, None)):
        found = attempt(candidate)
        if found is not None and type(found) is type(error):
            case, error, candidates = candidate, found, _smaller(candidate)
    return case, error


def _show_input(stage: Stage, work: ModuleType, case: Case) -> str:
    text = f"Smallest failing input found: {case}"
    function = getattr(work, stage.function, None)
    names = list(inspect.signature(function).parameters)[1:] if callable(function) else []
    inputs = zip(names, stage.task.pose(case).inputs, strict=False)
    arrays = {name: x for name, x in inputs if hasattr(x, "size")}
    if sum(array.size for array in arrays.values()) <= 16:
        for name, array in arrays.items():
            shown = array.astype(float).round(3) if array.dtype.kind == "f" else array
            text += f"\n  {name} = {shown.tolist()}"
    return text


def _failure(lesson: Lesson, subject: str, error: Exception, hint: str, more: str = "") -> Finding:
    detail = "\n".join(filter(None, [_describe(error), more]))
    hints = [(m.symptom, m.hint) for m in lesson.mistakes if m.hint] + list(_COMMON_SLIPS.items())
    known = (text for symptom, text in hints if re.search(symptom, detail, re.DOTALL))
    return Finding("FAIL", subject, detail, next(known, _GENERAL_HINTS.get(type(error), hint)))


def _answers(
    lesson: Lesson, stage: Stage, work: ModuleType, gpu: Callable[[], Gpu], shrink: bool
) -> Finding:
    where = "GPU" if gpu is RealGpu else "emulator"
    subject = f"{stage.name}, on the {where}: {stage.task.exactness}"
    attempt = partial(_attempt, stage, work, gpu)
    for case in stage.cases or stage.task.cases:
        if (error := attempt(case)) is not None:
            smallest, error = _shrink(attempt, case, error) if shrink else (case, error)
            return _failure(
                lesson, subject, error, lesson.hints[0], _show_input(stage, work, smallest)
            )
    return Finding("pass", subject)


def _compiles(lesson: Lesson, stage: Stage, work: ModuleType) -> Finding:
    """The emulator runs any Python, so without a GPU the compiler must be asked separately."""
    subject, case = f"{stage.name} compiles for a GPU", (stage.cases or stage.task.cases)[0]
    try:
        run(getattr(work, stage.function), stage.task.pose(case), EmulatedGpu()).ptx()
    except Skipped as reason:
        return Finding("skip", subject, f"Not tested: {reason}.")
    except Exception as error:
        hint = "Kernels work on single numbers: no lists, and no NumPy on whole arrays."
        return _failure(lesson, subject, error, hint)
    return Finding("pass", subject)


def _findings(lesson: Lesson, source: str, filename: str, quick: bool) -> Iterator[Finding]:
    try:
        work = sources.load(source, filename)
    except Exception as error:
        yield Finding("FAIL", "the code loads", _describe(error))
        return
    for stage in lesson.stages:
        yield _answers(lesson, stage, work, EmulatedGpu, shrink=not quick)
    for claim in lesson.claims:
        try:
            yield Finding("pass", claim.statement, claim.test(work))
        except Skipped as reason:
            yield Finding("skip", claim.statement, f"Not tested: {reason}.")
        except Exception as error:
            yield _failure(lesson, claim.statement, error, claim.hint)
    # Last, because a stray access on a real GPU spoils it for the rest of the process.
    if has_gpu():
        for stage in lesson.stages:
            yield _answers(lesson, stage, work, RealGpu, shrink=False)
    elif not quick:
        for stage in lesson.stages:
            yield _compiles(lesson, stage, work)


def grade(lesson: Lesson, source: str, filename: str, quick: bool = False) -> Verdict:
    """Grade `source`, which failures call `filename`. `quick` skips shrinking and compiling."""
    findings = []
    for finding in _findings(lesson, source, filename, quick):
        if finding.status == "FAIL" and source.strip() == sources.starter(lesson).strip():
            hint = "This is still the starter. Fill in each TODO, and check again."
            findings.append(Finding("FAIL", finding.subject, finding.detail, hint))
        else:
            findings.append(finding)
        if finding.status == "FAIL":
            break
    return Verdict(f"Lesson {lesson.number}: {lesson.title} ({filename})", findings)
