"""What every lesson must satisfy. A new lesson's folder is picked up by itself."""

import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashkm_numba.gpu.compat import HAS_COMPILER
from lessons import course
from lessons.lab import sources
from lessons.lab.device import RealGpu, has_gpu
from lessons.lab.gpu import EmulatedGpu
from lessons.lab.grader import grade
from lessons.lab.runs import run
from lessons.lab.tasks import Case

LESSONS = course.lessons()


def each(attribute):
    return [
        pytest.param(lesson, item, id=f"{lesson.folder.name}-{item.name}")
        for lesson in LESSONS
        for item in getattr(lesson, attribute)
    ]


every_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.folder.name)
every_stage = pytest.mark.parametrize(("lesson", "stage"), each("stages"))

cases = st.builds(
    Case,
    n_points=st.integers(1, 70),
    n_features=st.integers(1, 9),
    n_clusters=st.integers(1, 12),
    data=st.sampled_from(["gaussian", "ties", "skewed", "far"]),
    seed=st.integers(0, 1000),
)


def test_stage_names_are_unique():
    names = [stage.name for lesson in LESSONS for stage in lesson.stages]
    assert names
    assert len(set(names)) == len(names)


@every_lesson
def test_the_lesson_is_whole(lesson):
    assert lesson.claims and lesson.hints and lesson.mistakes
    assert lesson.builds_on is None or lesson.builds_on in course.numbers()
    starter = sources.starter(lesson)
    assert "# TODO" in starter
    assert not re.search("# (end )?exercise|# starter", starter + sources.answer(lesson))


@every_lesson
def test_the_solution_passes(lesson):
    verdict = grade(lesson, lesson.source, "solution.py", quick=True)
    assert verdict.passed, str(verdict)


@every_lesson
def test_the_starter_loads_and_fails(lesson):
    verdict = grade(lesson, sources.starter(lesson), "starter.py", quick=True)
    assert not verdict.passed
    assert verdict.findings[-1].subject != "the code loads", str(verdict)


@pytest.mark.parametrize(("lesson", "mistake"), each("mistakes"))
def test_a_typical_mistake_fails_as_it_should(lesson, mistake):
    verdict = grade(lesson, sources.wrong_answer(lesson, mistake), "wrong.py", quick=True)
    assert not verdict.passed
    assert re.search(mistake.symptom, verdict.findings[-1].detail, re.DOTALL), str(verdict)


@every_stage
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(case=cases)
def test_the_stage_agrees_with_the_oracle(lesson, stage, case):
    function = getattr(lesson.solution, stage.function)
    assert run(function, stage.task.pose(case), EmulatedGpu(seed=case.seed)).launches


@cache
def small_run(function, task, case):
    return run(function, task.pose(case), EmulatedGpu())


@pytest.mark.skipif(not HAS_COMPILER, reason="numba-cuda is not installed")
@pytest.mark.parametrize("cc", [(7, 5), (8, 0), (9, 0)], ids="sm_{0[0]}{0[1]}".format)
@every_stage
def test_the_stage_compiles(lesson, stage, cc):
    function = getattr(lesson.solution, stage.function)
    code = small_run(function, stage.task, Case(5, 4, 3)).ptx(cc)
    assert code
    assert all(f".target sm_{cc[0]}{cc[1]}" in ptx for ptx in code.values())


@pytest.mark.gpu
@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
@pytest.mark.parametrize("case", [Case(20_011, 67, 131), Case(50_021, 3, 5, "skewed")], ids=str)
@every_stage
def test_the_stage_on_a_real_gpu(lesson, stage, case):
    function = getattr(lesson.solution, stage.function)
    assert run(function, stage.task.pose(case), RealGpu()).launches
