"""The notebooks are current, and run from top to bottom."""

import sys

import nbformat
import pytest

from lessons import course
from lessons.lab import sources

pytest.importorskip("jupytext")

from IPython.core.interactiveshell import InteractiveShell
from nbclient import NotebookClient

from lessons.lab import notebooks

every_lesson = pytest.mark.parametrize(
    "number", course.numbers(), ids=lambda number: f"l{number:02}"
)
STALE = "is out of date: run `python -m lessons notebooks`"


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("LESSONS_WORKSPACE", str(tmp_path))
    monkeypatch.setenv("LESSONS_NO_GPU", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.chdir(notebooks.FOLDER)


@pytest.fixture
def execute(monkeypatch):
    """Run cells in this process, which saves starting a kernel and importing Numba for each."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance()

    def run(text):
        for cell in nbformat.reads(text, 4).cells:
            if cell.cell_type == "code":
                outcome = shell.run_cell(cell.source, store_history=True)
                outcome.raise_error()
                if hasattr(outcome.result, "_repr_png_"):
                    # IPython reports a failure to draw, but does not raise it.
                    outcome.result.draw_without_rendering()

    yield run
    InteractiveShell.clear_instance()


@every_lesson
def test_a_lesson_notebook_is_current_and_runs(number, execute, capsys):
    ((path, text),) = notebooks.generate(number).items()
    assert path.read_text(encoding="utf-8") == text, f"{path.name} {STALE}"
    execute(text)
    assert "This is still the starter" in capsys.readouterr().out


@every_lesson
def test_the_folded_solution_is_whole_and_in_one_text_cell(number):
    (text,) = notebooks.generate(number).values()
    (cell,) = (c for c in nbformat.reads(text, 4).cells if "<summary>The solution" in c.source)
    assert cell.cell_type == "markdown"
    assert f"{sources.answer(course.lesson(number))}~~~\n\n</details>" in cell.source


def test_the_index_and_the_applications_are_current_and_run(execute):
    for path, text in notebooks.generate().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} {STALE}"
        if (notebooks.APPLICATIONS / f"{path.stem}.md").exists():
            execute(text)


def test_the_exercise_can_be_done_in_a_real_jupyter_kernel():
    (text,) = notebooks.generate(2).values()
    notebook = nbformat.reads(text, 4)
    (exercise,) = (cell for cell in notebook.cells if cell.source.startswith("%%exercise"))
    exercise.source = "%%exercise\n" + sources.answer(course.lesson(2))
    NotebookClient(notebook, timeout=120).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "Passed." in printed
    assert "distance matrix (yours)" in printed
    assert "out[row] = points[row, 0]" in printed
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 3


def test_the_setup_cell_asks_for_a_url_outside_a_checkout(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RuntimeError, match="Set REPOSITORY"):
        exec(notebooks.SETUP, {})
