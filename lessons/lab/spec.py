"""What a lesson declares in its `lesson.py`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType

from lessons.lab.device import RealGpu
from lessons.lab.emulator.faults import Line
from lessons.lab.tasks import Case, Task


class Unmet(Exception):
    """A claim does not hold."""


class Skipped(Exception):
    """A claim cannot be tested on this machine."""


def require(condition: object, problem: str, line: Line | None = None) -> None:
    """Fail the running claim unless `condition` holds. Say what was seen and what was wanted."""
    if not condition:
        raise Unmet(problem + (f"\n  most of it at {line}" if line else ""))


@dataclass(frozen=True)
class Stage:
    """A host function of the solution, held to the oracle and timed."""

    name: str  # unique in the course: it labels the bench's row
    task: Task
    function: str
    cases: Sequence[Case] = ()  # in place of the task's, if the tiles need other sizes
    tensor_cores: bool = False  # which roof the bench holds it to


@dataclass(frozen=True)
class Claim:
    """A fact about the mechanism. `test` takes the learner's module and returns its evidence."""

    statement: str
    hint: str
    test: Callable[[ModuleType], str]


def claim(statement: str, hint: str) -> Callable[[Callable[[ModuleType], str]], Claim]:
    """Make the decorated function a `Claim`."""
    return lambda test: Claim(statement, hint, test)


@dataclass(frozen=True)
class Mistake:
    """A typical wrong answer, as edits of the solution.

    `symptom` is a regular expression that its failure matches. A learner whose failure matches
    it is given `hint`.
    """

    name: str
    edits: Mapping[str, str]
    symptom: str
    hint: str = ""


@dataclass(frozen=True)
class Lesson:
    """One folder of the course. `file` is the `__file__` of its `lesson.py`."""

    file: str
    title: str
    summary: str
    hints: Sequence[str]
    claims: Sequence[Claim]
    mistakes: Sequence[Mistake]
    stages: Sequence[Stage] = ()
    builds_on: int | None = None  # the lesson that `diff` compares with
    # GPU measurements that are no stage's time. Each gives named numbers, units in the names.
    experiments: Mapping[str, Callable[[RealGpu, ModuleType], Mapping[str, float]]] = field(
        default_factory=dict
    )

    @property
    def folder(self) -> Path:
        return Path(self.file).parent

    @property
    def number(self) -> int:
        return int(self.folder.name[1:3])

    @property
    def solution(self) -> ModuleType:
        return import_module(f"lessons.{self.folder.name}.solution")

    @property
    def source(self) -> str:
        """The solution's text, with its exercise markers."""
        return (self.folder / "solution.py").read_text(encoding="utf-8")
