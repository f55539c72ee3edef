"""The lessons, found by their folders: `l02_distance_matrix` is lesson 2."""

from importlib import import_module
from pathlib import Path

from lessons.lab.spec import Lesson

ROOT = Path(__file__).parent


class CourseError(Exception):
    """A request that the course cannot serve; the message tells the learner what to do."""


def _folders() -> dict[int, Path]:
    found = sorted(ROOT.glob("l[0-9][0-9]_*/lesson.py"))
    return {int(file.parent.name[1:3]): file.parent for file in found}


def numbers() -> list[int]:
    """The lessons' numbers, in order. Nothing is imported."""
    return list(_folders())


def lesson(number: int) -> Lesson:
    """Import one lesson."""
    folders = _folders()
    if number not in folders:
        raise CourseError(f"There is no lesson {number}. Choose from {list(folders)}.")
    found: Lesson = import_module(f"lessons.{folders[number].name}.lesson").LESSON
    return found


def lessons() -> list[Lesson]:
    """Import every lesson."""
    return [lesson(number) for number in numbers()]
