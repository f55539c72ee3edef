"""Generate the notebooks from each lesson's `text.md`, and from `lessons/applications/*.md`."""

from pathlib import Path

import jupytext
import nbformat

from lessons import course
from lessons.lab import sources
from lessons.lab.spec import Lesson

FOLDER = course.ROOT.parent / "notebooks"
APPLICATIONS = course.ROOT / "applications"

SETUP = """\
# Set-up. Outside a checkout of the project (on Colab, say), put its git URL here first.
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = ""

places = [Path.cwd(), *Path.cwd().parents, Path.cwd() / "flashkm-checkout"]
root = next((place for place in places if (place / "lessons" / "course.py").exists()), None)
if root is None:
    if not REPOSITORY:
        raise RuntimeError("Set REPOSITORY, above, to the URL that you got the project from.")
    root = places[-1]
    subprocess.run(["git", "clone", "--depth=1", REPOSITORY, str(root)], check=True)
if "google.colab" in sys.modules:
    # Colab's driver can be too old for the PTX of Colab's own compiler. The cu12 extra brings
    # a compiler and a linker that match, and that hand the driver machine code.
    project = f"{root}[cu12]" if shutil.which("nvidia-smi") else str(root)
    pip = [sys.executable, "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, project, "greenlet", "hypothesis"], check=True)
sys.path.insert(0, str(root))"""

_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def _code(source: str) -> str:
    return f"```python\n{source.strip()}\n```"


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _name(lesson: Lesson) -> str:
    return f"{lesson.folder.name[1:]}.ipynb"


def _lesson_text(lesson: Lesson) -> str:
    text = (lesson.folder / "text.md").read_text(encoding="utf-8")
    enter = f"from lessons.lab.classroom import enter\n\nlesson = enter({lesson.number})"
    hints = (_folded(f"Hint {i}", hint) for i, hint in enumerate(lesson.hints, 1))
    parts = {
        "setup": f"{_code(SETUP)}\n\n{_code(enter)}",
        "exercise": f"{_code('%%exercise' + chr(10) + sources.starter(lesson))}\n\n"
        + _code("lesson.check()"),
        "hints": "\n\n".join(hints),
        "solution": _folded("The solution", f"~~~python\n{sources.answer(lesson)}~~~"),
    }
    for name, part in parts.items():
        if text.count(f"<!-- {name} -->") != 1:
            raise ValueError(f"Lesson {lesson.number}'s text.md needs <!-- {name} --> once.")
        text = text.replace(f"<!-- {name} -->", part)
    return text


def _notebook(text: str) -> str:
    cells: list[nbformat.NotebookNode] = []
    for cell in jupytext.reads(text, fmt="md").cells:
        # Jupytext ends a text cell at two blank lines, even inside a ~~~ listing or a fold.
        if cells and cell.cell_type == cells[-1].cell_type == "markdown":
            cells[-1].source += "\n\n\n" + cell.source
        else:
            cells.append(cell)
    for i, cell in enumerate(cells):
        cell.id, cell.metadata = f"cell-{i}", {}  # fixed ids keep the files reproducible
    return str(nbformat.writes(nbformat.v4.new_notebook(cells=cells, metadata=_METADATA))) + "\n"


def _applications() -> dict[str, str]:
    files = sorted(APPLICATIONS.glob("*.md"))
    return {f"{file.stem}.ipynb": file.read_text(encoding="utf-8") for file in files}


def _index_text() -> str:
    rows = [
        f"| {lesson.number} | [{lesson.title}]({_name(lesson)}) | {lesson.summary} |"
        for lesson in course.lessons()
    ]
    links = [
        f"- [{text.splitlines()[0].lstrip('# ')}]({name})" for name, text in _applications().items()
    ]
    return "\n".join(
        [
            "# GPU programming with Numba: from a naive k-means to a fast, exact one\n",
            "You need Python and NumPy, and no GPU: an emulator runs your kernels, finds their",
            "races and counts their memory traffic. With a GPU, the notebooks also time them.\n",
            "| | lesson | the idea |\n| --- | --- | --- |",
            *rows,
            *(["\n## Using the library\n", *links] if links else []),
        ]
    )


def generate(number: int | None = None) -> dict[Path, str]:
    """The path and text of every notebook, or of one lesson's."""
    lessons = course.lessons() if number is None else [course.lesson(number)]
    texts = {_name(lesson): _lesson_text(lesson) for lesson in lessons}
    if number is None:
        texts["index.ipynb"] = _index_text()
        for name, text in _applications().items():
            texts[name] = text.replace("<!-- setup -->", _code(SETUP))
    return {FOLDER / name: _notebook(text) for name, text in texts.items()}
