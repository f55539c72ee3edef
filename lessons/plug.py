"""Run the library's Lloyd loop with a lesson's assign or update stage in it.

`flashkm_numba.lloyd.run` never touches a point. It asks a *source* to label the rows and add them
up, so a source that hands those two jobs to your stages is all that it takes. Seeding, the stop
rules, empty clusters and the inertia stay the library's, on the CPU.

    python -m lessons.plug --assign 6 --update 14 [--solutions] [--photo FILE]
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from sklearn.datasets import load_sample_image

from flashkm_numba import KMeans, exact, lloyd, rules
from flashkm_numba.cpu.backend import CpuBackend
from flashkm_numba.cpu.dense import DenseBlock
from flashkm_numba.grid import choose_grid
from flashkm_numba.interface import Model
from lessons import course
from lessons.lab import sources
from lessons.lab.device import best_gpu, has_gpu
from lessons.lab.emulator import KernelFault
from lessons.lab.gpu import DeviceArray
from lessons.lab.tasks import ASSIGN, UPDATE, WrongAnswer, expect_array

StageFunction = Callable[..., Any]
THUMBNAIL = 32  # pixels along the longer side: what the emulator can afford


class Clustering(NamedTuple):
    centers: NDArray[np.float32]
    labels: NDArray[np.int32]
    inertia: float
    n_iter: int


class PluggedSource(DenseBlock):
    """The library's rows in memory, labeled by `assign` and added up by `update`."""

    def __init__(
        self,
        points: NDArray[np.float32],
        assign: StageFunction | None,
        update: StageFunction | None,
    ) -> None:
        super().__init__(CpuBackend(), points, None, np.array([0, len(points)]))
        self._assign_stage, self._update_stage = assign, update
        self._gpu_points = best_gpu().to_device(points)

    def bursts(self, model: Model) -> tuple[int, int]:
        return 1, 1

    def label(self, model: Model) -> None:
        if self._assign_stage is None:
            super().label(model)
            return
        (labels, *_) = self._call(self._assign_stage, model.centers)
        expect_array("labels", labels, (len(self.points),), "iu")
        # The library's kernels trust their labels, and would index beyond the centers.
        for row in np.flatnonzero((labels < 0) | (labels >= len(model.centers)))[:1]:
            raise WrongAnswer(f"labels[{row}] is {labels[row]}, which is no center's index.")
        self.labels = labels.astype(np.int32)

    def sweep(self, model: Model) -> None:
        previous = self.labels.copy()
        self.label(model)
        model.progress[0, rules.N_CHANGED] += np.count_nonzero(self.labels != previous)
        if self._update_stage is None:
            terms = np.column_stack([self.points, np.ones(len(self.points))])
            model.sums[...] = 0
            np.add.at(model.sums, self.labels, _digits(terms, model))
        else:
            sums, counts = self._summed(self._update_stage, len(model.centers))
            model.sums[...] = _digits(np.column_stack([sums, counts]), model)

    def _summed(self, update: StageFunction, n_clusters: int) -> tuple[NDArray[Any], NDArray[Any]]:
        sums, counts, *_ = *self._call(update, self.labels, n_clusters), None
        expect_array("sums", sums, (n_clusters, self.n_features), "f")
        expect_array("counts", counts, (n_clusters,), "iu")
        if not np.isfinite(sums).all():
            raise WrongAnswer("The sums hold NaN or infinity. Do they start from gpu.zeros?")
        if (counts != np.bincount(self.labels, minlength=n_clusters)).any():
            raise WrongAnswer("The counts are not the numbers of points with each label.")
        return sums, counts

    def _call(self, stage: StageFunction, array: NDArray[Any], *more: int) -> list[Any]:
        gpu = best_gpu()  # a `Gpu` keeps all that it allocates, so each call gets a new one
        result = stage(gpu, self._gpu_points, gpu.to_device(array), *more)
        outputs = result if isinstance(result, tuple) else (result,)
        return [gpu.to_host(x) if isinstance(x, DeviceArray) else x for x in outputs]


def _digits(table: NDArray[Any], model: Model) -> NDArray[np.int64]:
    """Rows of features and then a weight, in the fixed point of `model.sums`."""
    lows = np.repeat(model.grid.lows[0], (table.shape[1] - 1, 1))
    return exact.digits(table.astype(np.float64), lows, model.grid.n_limbs)


def fit(
    points: ArrayLike,
    centers: ArrayLike,
    *,
    assign: StageFunction | None = None,
    update: StageFunction | None = None,
    max_iter: int = 300,
    tol: float = 1e-4,
) -> Clustering:
    """Lloyd's algorithm in float32 from these centers, on the GPU or else on the emulator.

    `assign` and `update` are host functions, as the lessons have them. One that is left out is
    done exactly, so with exact stages the result is that of `KMeans`, bit for bit.
    """
    points, centers = (np.array(array, np.float32, order="C") for array in (points, centers))
    if points.ndim != 2 or centers.shape[1:] != points.shape[1:]:
        raise ValueError(
            f"points and centers must be N x D and K x D, not {points.shape} and {centers.shape}."
        )
    if not 0 < centers.size <= points.size:
        raise ValueError(f"{len(points)} points cannot make {len(centers)} clusters.")
    if not np.isfinite(centers).all():
        raise ValueError("centers contains NaN or infinity.")
    if max_iter < 1 or not tol >= 0:
        raise ValueError(f"max_iter must be at least 1 and tol at least 0, not {max_iter}, {tol}.")
    source = PluggedSource(points, assign, update)
    plain = source.backend.block(points, None, source.starts)
    grid = choose_grid(plain, rules.EUCLIDEAN)
    thresholds = lloyd.stop_thresholds(plain, grid, rules.EUCLIDEAN, tol)
    # The library's grid has room for one point's digits, but a stage hands over whole sums.
    grid = grid._replace(n_limbs=grid.n_limbs + 1)
    starts = np.array([0, len(centers)])
    model = lloyd.new_model(
        source.backend, centers, starts, rules.EUCLIDEAN, grid, max_iter, thresholds
    )
    done = lloyd.run(source, model)
    return Clustering(model.centers, done.labels, float(done.inertia[0]), int(done.n_iter[0]))


def photo(path: Path | str | None = None) -> NDArray[np.uint8]:
    """An RGB image, by default scikit-learn's sample. Without a GPU, a thumbnail of it."""
    image = Image.open(path) if path else Image.fromarray(load_sample_image("china.jpg"))
    image = image.convert("RGB")  # type: ignore[assignment]
    if not has_gpu():
        image.thumbnail((THUMBNAIL, THUMBNAIL))
    return np.asarray(image)


def quantize(
    image: NDArray[np.uint8],
    n_colors: int,
    *,
    assign: StageFunction | None = None,
    update: StageFunction | None = None,
    max_iter: int = 10,
) -> tuple[NDArray[np.uint8], Clustering]:
    """The image in `n_colors` colors, and the clustering of its pixels."""
    pixels = image.reshape(-1, image.shape[-1]).astype(np.float32)
    # The library seeds only as part of a fit, so start from its first iteration.
    seeds = KMeans(n_colors, max_iter=1, random_state=0, device="cpu").fit(pixels).cluster_centers_
    found = fit(pixels, seeds, assign=assign, update=update, max_iter=max_iter)
    palette = found.centers.round().clip(0, 255).astype(np.uint8)
    return palette[found.labels].reshape(image.shape), found


def stage_of(number: int, ladder: str, solution: bool = False) -> StageFunction:
    """A lesson's last "assign" or "update" stage, from the learner's file or from the solution."""
    lesson = course.lesson(number)
    stages = [stage for stage in lesson.stages if stage.task.ladder == ladder]
    if not stages:
        raise course.CourseError(f"Lesson {number} has no {ladder} stage.")
    if solution:
        module = lesson.solution
    elif source := sources.work(lesson):
        module = sources.load(source, sources.work_file(lesson).name)
    else:
        raise course.CourseError(
            f"You have no file for lesson {number}. Run `python -m lessons start {number}`, or "
            "add --solutions."
        )
    function: StageFunction = getattr(module, stages[-1].function)
    return function


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m lessons.plug", description="Cluster a photo's colors with your kernels."
    )
    parser.add_argument("--assign", type=int, metavar="N", help="use lesson N's assign stage")
    parser.add_argument("--update", type=int, metavar="N", help="use lesson N's update stage")
    parser.add_argument("--solutions", action="store_true", help="ours, in place of yours")
    parser.add_argument("--photo", type=Path, help="an image file (default: a sample)")
    parser.add_argument("--colors", type=int, default=8, help="how many to keep (default: 8)")
    parser.add_argument("--output", type=Path, help="default: photo.png in the workspace")
    options = parser.parse_args(arguments)
    if options.assign is None and options.update is None:
        parser.error("name a lesson with --assign or --update")
    output = options.output or sources.workspace() / "photo.png"
    try:
        assign, update = (
            None if number is None else stage_of(number, task.ladder, options.solutions)
            for number, task in ((options.assign, ASSIGN), (options.update, UPDATE))
        )
        image = photo(options.photo)
        reduced, found = quantize(image, options.colors, assign=assign, update=update)
        sources.make_folder(output.parent)
        Image.fromarray(np.hstack([image, reduced])).save(output)
    except (course.CourseError, KernelFault, WrongAnswer, OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    where = "the GPU" if has_gpu() else "the emulator"
    print(f"Clustered {len(found.labels):,} pixels on {where}, in {found.n_iter} iterations.")
    print(f"Inertia {found.inertia:,.1f}; the library's is", end=" ")
    print(f"{quantize(image, options.colors)[1].inertia:,.1f}.\nWrote {output}.")


if __name__ == "__main__":
    main()
