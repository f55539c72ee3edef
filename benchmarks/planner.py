"""The planner's assign kernel against a search of all others: python -m benchmarks.planner

Each candidate is timed in whole fits, on shapes drawn at random.
"""

import argparse
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from statistics import geometric_mean, median
from time import perf_counter, process_time
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.workloads import Shape, sweep
from flashkm_numba import rules
from flashkm_numba.gpu import compiled, plan
from flashkm_numba.gpu.recipe import Call, Recipe
from flashkm_numba.gpu.sweep import sweeps

Choice = plan.Screen | plan.Direct | plan.Few | None
_REGISTERS = {8: 240, 12: 160, 16: 112}  # of a consumer thread, by the number of consumer warps


def candidates(shape: Shape, device: plan.Device) -> Iterator[Choice]:
    """Every kernel and tile size that fits a Hopper card, short of those that are hopeless."""
    n_features = shape.n_features
    for team in (1, 2, 4, 8, 16, 32):
        few = plan.Few(team, plan.ceil_div(n_features, 4 * team))
        if team <= max(1, n_features / 2) and plan.few_fit(few, shape.n_clusters, device):
            yield few
            if n_features <= 3:
                yield few._replace(n_axes=n_features)
    if n_features <= 16:
        direct = plan.direct_kernel(n_features, device)
        for rows, blocks in ((1, 8), (2, 4), (2, 6), (4, 3), (4, 4)):
            yield direct._replace(thread_rows=rows, blocks_per_multiprocessor=blocks)
    usual = plan.hopper_screen(n_features, 1024, device)
    for width, n_warps in product((64, 128, 256), _REGISTERS):
        screen = usual._replace(width=width, n_warps=n_warps, n_stages=1)
        if (
            2 * screen.n_scores + (2 if screen.resident else 4) * screen.n_words + 40
            <= _REGISTERS[n_warps]
        ):
            yield screen._replace(n_stages=min(6, device.shared_bytes // screen.shared_bytes))


def compile_seconds(shape: Shape, dtype: str, choice: Choice, device: plan.Device) -> float:
    """Put a candidate's kernels in the cache. This needs no GPU, so many processes can share it."""

    def form(n_rows: int, *columns: int, dtype: str) -> Any:
        array = np.empty((1, *columns), dtype)
        return 0, (shape.n_problems * n_rows, *columns), array.strides, array.dtype

    steps = np.arange(shape.n_problems + 1)
    facts = steps * shape.n_points, steps * shape.n_clusters, rules.EUCLIDEAN, True
    points = form(shape.n_points, shape.n_features, dtype=dtype)
    centers = form(shape.n_clusters, shape.n_features, dtype="float32")
    with patch.object(plan, "choose_assign", lambda *_: choice):
        forms = points, None, None, centers, form(shape.n_points, dtype="int32")
        recipe = Recipe(device, sweeps, facts, forms)
    calls = [step for step in recipe.setup + recipe.parts.label if isinstance(step, Call)]
    start = process_time()
    compiled.cubins_of(calls, device.capability)
    return process_time() - start


def fit_seconds(fit: Any, choice: Choice) -> float:
    """The median time of a whole fit with this choice."""
    from benchmarks.gpu import wait
    from flashkm_numba.gpu.launch import forget_recipes

    forget_recipes()
    times: list[float] = []
    with patch.object(plan, "choose_assign", lambda *_: choice):
        while len(times) < 3 or sum(times[1:]) < 0.04:
            start = perf_counter()
            fit(20)
            wait()
            times.append(perf_counter() - start)
    return median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    parser.add_argument("--sweep", type=int, default=12, metavar="N", help="N random shapes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32", choices=["float16", "float32"])
    options = parser.parse_args()
    from benchmarks.gpu import OURS, fit_case
    from flashkm_numba.gpu.launch import CudaRuntime

    device, searches = CudaRuntime().device, []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for shape in sweep(options.sweep, options.seed, "gpu").values():
            start = perf_counter()
            planned = plan.choose_assign(
                shape.n_problems * shape.n_points, *shape[2:4], device, n_problems=shape.n_problems
            )
            planning = perf_counter() - start
            jobs = {
                choice: pool.submit(compile_seconds, shape, options.dtype, choice, device)
                for choice in dict.fromkeys([planned, *candidates(shape, device)])
            }
            searches.append((shape, planned, planning, jobs))
    ratios, searching, planning_all, own_compiling = [], 0.0, 0.0, 0.0
    for shape, planned, planning, jobs in searches:
        fit = fit_case(shape, options.dtype).contenders[OURS]
        fit(1)
        start = perf_counter()
        seconds = {choice: fit_seconds(fit, choice) for choice in jobs}
        searching += perf_counter() - start + sum(job.result() for job in jobs.values())
        planning_all += planning
        own_compiling += jobs[planned].result()
        best = min(seconds, key=seconds.__getitem__)
        ratios.append(seconds[planned] / seconds[best])
        print(f"{shape!s:34} {len(jobs):2} tried  planned / best {ratios[-1]:.3f}  best: {best}")
    print(f"Geometric mean {geometric_mean(ratios):.3f}, worst {max(ratios):.3f}.")
    print(
        f"Searching took {searching:.0f} s of compiling and timing. Planning took "
        f"{1e3 * planning_all:.2f} ms, and compiling its choices {own_compiling:.0f} s."
    )


if __name__ == "__main__":
    main()
