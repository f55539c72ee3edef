"""Inputs made to fool a screen, and ways to see what a stage doubted."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lessons.lab.device import RealGpu
from lessons.lab.gpu import DeviceArray, EmulatedGpu, Gpu
from lessons.lab.runs import Run, run
from lessons.lab.spec import Unmet
from lessons.lab.tasks import Case, WrongAnswer, assign_problem, make_centers, make_points

Rows = NDArray[np.float32]
OFFSETS = (0, 1, 10, 100)


def rounding_trap(n_features: int) -> tuple[Rows, Rows]:
    """A point that *is* center 0. Every addition rounds down for it, and up for center 1."""
    point = np.full(n_features, 0.995 * 2.0**-12, np.float32)
    rival = np.float32(1.02) * point
    point[0] = rival[0] = 1
    return point[None], np.stack([point, rival])


def survive(work: ModuleType, name: str, points: ArrayLike, centers: ArrayLike) -> None:
    """Fail the running claim unless `work.assign` gives the oracle's labels."""
    rows, rivals = np.asarray(points, np.float32), np.asarray(centers, np.float32)
    try:
        with np.errstate(all="ignore"):
            run(work.assign, assign_problem(rows, rivals, exact=True), EmulatedGpu())
    except WrongAnswer as error:
        raise Unmet(f"With {name}: {error}") from None


def queued(gpu: Gpu, queue: Any) -> NDArray[np.int32]:
    """The points in a queue."""
    return gpu.to_host(queue.points)[: gpu.to_host(queue.size)[0]]


def doubts_given_to(kernel: str, gpu: Gpu, done: Run) -> int:
    """The size of the queue that this kernel took as its argument `doubts`."""
    launch = next(launch for launch in done.launches if launch.name == kernel)
    position = launch.kernel.py_func.__code__.co_varnames.index("doubts")
    return int(gpu.to_host(DeviceArray(launch.args[position].size))[0])


def away_from_the_origin(gpu: RealGpu, work: ModuleType) -> dict[str, float]:
    """The same problem, moved: how many points reach each later kernel, and the time."""
    case, numbers = Case(131_072, 128, 1024), {}
    for offset in OFFSETS:
        shift = np.float32(offset - 1)
        problem = assign_problem(make_points(case) + shift, make_centers(case) + shift, exact=True)
        done = run(work.assign, problem, gpu)
        launches = [launch for launch in done.launches if not launch.once_per_fit]
        for name in (launch.name for launch in launches if launch.name in ("recheck", "settle")):
            share = doubts_given_to(name, gpu, done) / case.n_points
            numbers[f"around {offset}: points to {name} (%)"] = 100 * share
        numbers[f"around {offset}: time (ms)"] = gpu.time_launches(launches)[0]
    return numbers
