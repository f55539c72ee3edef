"""A lesson's stages, in the library's Lloyd loop."""

import numpy as np
import pytest
from PIL import Image

from flashkm_numba import KMeans
from lessons import course, plug
from lessons.l06_flash_assign.solution import assign
from lessons.l12_contention.solution import update as bucket_update
from lessons.l14_segmented_update.solution import exact_update
from lessons.lab import sources
from lessons.lab.tasks import WrongAnswer


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def anywhere(request, monkeypatch):
    if request.param == "gpu":
        monkeypatch.delenv("LESSONS_NO_GPU")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("LESSONS_WORKSPACE", str(tmp_path))
    monkeypatch.setenv("LESSONS_NO_GPU", "1")


@pytest.fixture
def points():
    return np.random.default_rng(0).standard_normal((90, 3), np.float32)


def library_fit(points, centers, **parameters):
    return KMeans(len(centers), init=centers, device="cpu", **parameters).fit(points)


def assert_same_bits(found, model):
    np.testing.assert_array_equal(found.centers, model.cluster_centers_, strict=True)
    np.testing.assert_array_equal(found.labels, model.labels_, strict=True)
    assert (found.inertia, found.n_iter) == (model.inertia_, model.n_iter_)


@pytest.mark.parametrize(
    "stages",
    [{}, {"assign": assign}, {"update": exact_update}, {"assign": assign, "update": exact_update}],
    ids=lambda stages: "+".join(stages) or "neither",
)
def test_stages_that_do_not_round_give_the_librarys_bits(points, stages, anywhere):
    centers = points[:4].copy()
    found = plug.fit(points, centers, **stages)
    assert found.n_iter > 2
    assert_same_bits(found, library_fit(points, centers))
    np.testing.assert_array_equal(centers, points[:4])


def test_a_float32_update_is_right_to_rounding(points, anywhere):
    found, model = (
        plug.fit(points, points[:4], update=bucket_update),
        library_fit(points, points[:4]),
    )
    np.testing.assert_array_equal(found.labels, model.labels_)
    np.testing.assert_allclose(found.centers, model.cluster_centers_, atol=1e-5)


@pytest.mark.parametrize("limit", [{"max_iter": 2}, {"tol": 0.05}, {"tol": 0}], ids=str)
def test_the_stop_rules_are_the_librarys(points, limit):
    found = plug.fit(points, points[:4], assign=assign, **limit)
    assert_same_bits(found, library_fit(points, points[:4], **limit))


def test_an_empty_cluster_is_relocated(points):
    centers = np.vstack([points[:2], [[99, 99, 99]]]).astype(np.float32)
    found = plug.fit(points, centers, assign=assign, update=exact_update, max_iter=3)
    assert set(found.labels) == {0, 1, 2}
    assert_same_bits(found, library_fit(points, centers, max_iter=3))


def test_the_stages_decide_the_result(points):
    def by_sign(gpu, _, centers):
        return gpu.to_device((points[:, 0] > 0).astype(np.int32))

    def doubled(gpu, *arguments):
        sums, counts = exact_update(gpu, *arguments)
        return gpu.to_device(2 * gpu.to_host(sums)), counts

    found = plug.fit(points, points[:2], assign=by_sign, update=doubled)
    halves = [points[found.labels == k].mean(axis=0) for k in range(2)]
    np.testing.assert_array_equal(found.labels, points[:, 0] > 0)
    np.testing.assert_allclose(found.centers, 2 * np.array(halves), atol=1e-6)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"assign": lambda gpu, *_: None}, "labels should be integers"),
        ({"assign": lambda gpu, *_: gpu.empty(90, "int32")}, "no center's index"),
        ({"update": lambda gpu, *_: None}, "sums should be floats"),
        ({"update": lambda gpu, *_: (gpu.empty((2, 3), "f4"), gpu.zeros(2, "i4"))}, "NaN"),
        ({"update": lambda gpu, *_: (gpu.zeros((2, 3), "f4"), gpu.zeros(2, "i4"))}, "counts"),
    ],
)
def test_a_broken_stage_is_stopped_before_the_library_uses_its_output(points, stages, message):
    with pytest.raises(WrongAnswer, match=message):
        plug.fit(points, points[:2], **stages)


@pytest.mark.parametrize(
    ("rows", "centers", "options", "message"),
    [
        ([[1, 2]], [[1]], {}, "N x D and K x D"),
        ([[1]], [[1], [2]], {}, "cannot make 2 clusters"),
        ([[1]], [[np.nan]], {}, "centers contains NaN"),
        ([[np.nan]], [[1]], {}, "contains NaN"),
        ([[1]], [[1]], {"max_iter": 0}, "max_iter"),
    ],
)
def test_bad_arguments_are_refused(rows, centers, options, message):
    with pytest.raises(ValueError, match=message):
        plug.fit(rows, centers, **options)


def test_the_command_clusters_a_photo_with_the_learners_file(tmp_path, capsys):
    lesson = course.lesson(14)
    sources.work_file(lesson).write_text(sources.answer(lesson))
    plug.main(["--update", "14", "--colors", "3"])
    before, after = np.hsplit(np.asarray(Image.open(tmp_path / "photo.png")), 2)
    np.testing.assert_array_equal(before, plug.photo())
    np.testing.assert_array_equal(after, plug.quantize(before, 3)[0])
    assert len(np.unique(after.reshape(-1, 3), axis=0)) == 3
    assert "pixels on the emulator" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a lesson"),
        ("--assign 14", "no assign stage"),
        ("--update 14", "python -m lessons start 14"),
        ("--update 99", "no lesson 99"),
        ("--update 14 --solutions --photo missing.png", "missing.png"),
    ],
)
def test_the_command_says_what_is_wrong(arguments, message, capsys):
    with pytest.raises(SystemExit) as stop:
        plug.main(arguments.split())
    assert stop.value.code
    assert message in capsys.readouterr().err
