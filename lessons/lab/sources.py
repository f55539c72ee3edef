"""Starters and wrong answers, both made from a solution's text, and the learner's own files."""

import hashlib
import linecache
import os
import re
import sys
from pathlib import Path
from types import ModuleType

from lessons.course import ROOT, CourseError
from lessons.lab.spec import Lesson, Mistake

_GAP = re.compile(r"^( *)# exercise:.*?^ *# end exercise\n", re.MULTILINE | re.DOTALL)
_MARKER = re.compile(r"^ *# (exercise:|starter:|end exercise).*\n", re.MULTILINE)


def starter(lesson: Lesson) -> str:
    """The solution with each marked region replaced by its prompt and its `# starter:` lines."""

    def gap(region: re.Match[str]) -> str:
        first, *more = re.findall(r"# exercise: ?(.*)", region[0])
        prompt = [f"# TODO: {first}", *(f"# {line}" for line in more)]
        code = re.findall(r"# starter: ?(.*)", region[0]) or ["..."]
        return "".join(f"{region[1]}{line}\n" for line in prompt + code)

    return _GAP.sub(gap, lesson.source)


def answer(lesson: Lesson) -> str:
    """The solution without its markers."""
    return _MARKER.sub("", lesson.source)


def wrong_answer(lesson: Lesson, mistake: Mistake) -> str:
    """The solution with the mistake made."""
    source = answer(lesson)
    for old, new in mistake.edits.items():
        if source.count(old) != 1:
            raise ValueError(f"{mistake.name}: {old!r} occurs {source.count(old)} times, not once.")
        source = source.replace(old, new)
    return source


def load(source: str, filename: str) -> ModuleType:
    """Run `source` as a new module, whose lines faults and tracebacks can show."""
    name = "exercise_" + hashlib.sha256(source.encode()).hexdigest()[:12]
    # A path of its own for each version, so that no cache of lines or code goes stale.
    path = f"{name}/{filename}"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    module = sys.modules[name] = ModuleType(name)
    exec(compile(source, path, "exec"), vars(module))
    return module


def workspace() -> Path:
    """The learner's folder: `workspace/` in the checkout, or what LESSONS_WORKSPACE names."""
    return Path(os.environ.get("LESSONS_WORKSPACE") or ROOT.parent / "workspace")


def make_folder(folder: Path) -> None:
    """Create a folder if it is missing; the workspace is kept out of git."""
    if not folder.exists():
        folder.mkdir(parents=True)
        if folder == workspace():
            (folder / ".gitignore").write_text("*\n")


def work_file(lesson: Lesson) -> Path:
    return workspace() / f"lesson{lesson.number:02}.py"


def start(lesson: Lesson) -> Path:
    """Write the starter, unless the learner already has a file."""
    path = work_file(lesson)
    if path.exists():
        raise CourseError(f"{path} exists and was left alone. To start again, move or delete it.")
    make_folder(path.parent)
    path.write_text(starter(lesson), encoding="utf-8")
    return path


def work(lesson: Lesson) -> str | None:
    """The text of the learner's file, if there is one."""
    path = work_file(lesson)
    return path.read_text(encoding="utf-8") if path.exists() else None
