"""The planner's assign kernel against a search of all others: python -m benchmarks.planner

Each candidate is timed in whole fits, on shapes drawn at random.
"""

import argparse
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import product
from statistics import geometric_mean, median
from time import perf_counter, process_time
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.race import N_ITERATIONS
from benchmarks.workloads import Shape, sweep
from flashkm_numba import rules
from flashkm_numba.gpu import compiled, plan, sweeper
from flashkm_numba.gpu.costs import Work
from flashkm_numba.gpu.recipe import Call, Recipe
from flashkm_numba.gpu.sweep import sweeps
from flashkm_numba.gpu.tiles import Few, Kernel, Mapped, Screen

_REGISTERS = {8: 240, 12: 160, 16: 112}  # of a consumer thread, by the number of consumer warps
_OUT_OF_THE_RACE = 1.3  # times the quickest
_MOST_DIRECT_WORK = 2e11  # FLOPs; the tensor cores are then many times quicker


class Candidate(NamedTuple):
    kernel: Kernel | None
    tile_rows: int = 0  # of a screen


def planned(shape: Shape, dtype: str, device: plan.Device) -> Candidate:
    n_rows, itemsize = shape.n_problems * shape.n_points, np.dtype(dtype).itemsize
    work = Work(n_rows, shape.n_features, shape.n_clusters, shape.n_problems, itemsize)
    kernel = plan.choose_assign(work, device)
    if isinstance(kernel, Screen):
        return Candidate(kernel, plan.tile_rows(kernel, work, device))
    return Candidate(kernel)


def screens(n_features: int, device: plan.Device) -> Iterator[Screen]:
    """Every screen whose rows and scores fit in a Hopper card's registers."""
    whole = 16 * plan.ceil_div(n_features, 16)
    depths = [(whole, True)] * (whole <= 256) + [(64, False)] * (whole > 128)
    for (depth, resident), width, n_warps in product(depths, (64, 128, 256), _REGISTERS):
        screen = Screen("wgmma", depth, resident, width, n_warps)
        n_registers = 2 * screen.n_scores + (2 if resident else 4) * screen.n_words + 40
        n_stages = min(6, device.shared_bytes // screen.shared_bytes)
        if n_registers <= _REGISTERS[n_warps] and n_stages > 1:
            yield screen._replace(n_stages=n_stages)


def candidates(shape: Shape, device: plan.Device) -> Iterator[Candidate]:
    """Every kernel and tile size that fits the card, short of those that are hopeless."""
    n_features = shape.n_features
    worth_trying = n_features <= 4 or shape.flops <= _MOST_DIRECT_WORK
    for team in (1, 2, 4, 8, 16, 32) * worth_trying:
        few = Few(team, plan.ceil_div(n_features, 4 * team))
        if team <= max(1, n_features / 2) and plan.few_fit(few, shape.n_clusters, device):
            yield Candidate(few)
    if n_features <= 3:
        yield Candidate(Mapped(n_features))
    if n_features <= 16 and worth_trying:
        direct = plan.direct_kernels(n_features, device)[0]
        for rows, blocks in ((1, 8), (2, 4), (2, 6), (4, 3), (4, 4)):
            yield Candidate(direct._replace(thread_rows=rows, blocks_per_multiprocessor=blocks))
    for screen in screens(n_features, device):
        yield from (Candidate(screen, rows) for rows in range(64, screen.tile_rows + 1, 64))


@cache
def writer(candidate: Candidate) -> Callable[..., Any]:
    """`sweeps`, held to this candidate. Recipes are kept by writer, so candidates take turns."""

    def write(*arguments: Any) -> Any:
        with (
            patch.object(plan, "choose_assign", lambda *_: candidate.kernel),
            patch.object(plan, "tile_rows", lambda *_: candidate.tile_rows),
        ):
            return sweeps(*arguments)

    return write


def compile_seconds(shape: Shape, dtype: str, candidate: Candidate, device: plan.Device) -> float:
    """Put a candidate's kernels in the cache. This needs no GPU, so many processes can share it."""

    def form(n_rows: int, *columns: int, dtype: str) -> Any:
        array = np.empty((1, *columns), dtype)
        return 0, (shape.n_problems * n_rows, *columns), array.strides, array.dtype

    steps = np.arange(shape.n_problems + 1)
    facts = steps * shape.n_points, steps * shape.n_clusters, rules.EUCLIDEAN, False, 1
    points = form(shape.n_points, shape.n_features, dtype=dtype)
    centers = form(shape.n_clusters, shape.n_features, dtype="float32")
    forms = points, None, None, centers, form(shape.n_points, dtype="int32")
    with patch.object(plan, "worth_a_look", lambda *_: False):  # a fit has no need of its guard
        recipe = Recipe(device, writer(candidate), facts, forms)
    calls = [step for step in recipe.all_steps() if isinstance(step, Call)]
    start = process_time()
    compiled.cubins_of(calls, device.capability)
    return process_time() - start


def time_in_turns(
    fit: Callable[[], Any], rivals: list[Candidate], n_turns: int
) -> dict[Candidate, float]:
    """Median seconds. A turn is the quickest of a few fits, as the first finds other addresses."""
    turns: dict[Candidate, list[float]] = {candidate: [] for candidate in rivals}
    for _, candidate in product(range(n_turns), turns):
        times: list[float] = []
        with patch.object(sweeper, "sweeps", writer(candidate)):
            while len(times) < 4 and sum(times[1:]) < 0.02:
                start = perf_counter()
                fit()
                times.append(perf_counter() - start)
        turns[candidate].append(min(times))
    return {candidate: median(seconds) for candidate, seconds in turns.items()}


def search(fit: Callable[[], Any], rivals: list[Candidate]) -> dict[Candidate, float]:
    """Time all candidates once, and those that have a chance again."""
    seconds = time_in_turns(fit, rivals, 1)
    limit = _OUT_OF_THE_RACE * min(seconds.values())
    return seconds | time_in_turns(fit, [c for c in rivals if seconds[c] < limit], 2)


def whole_fit(shape: Shape, dtype: str) -> Callable[[], Any]:
    from benchmarks.gpu import OURS, fit_case, wait

    ours = fit_case(shape, dtype).contenders[OURS]

    def fit() -> None:
        ours(N_ITERATIONS)
        wait()

    return fit


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    parser.add_argument("--sweep", type=int, default=12, metavar="N", help="N random shapes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32", choices=["float16", "float32"])
    options = parser.parse_args()
    from flashkm_numba.gpu.launch import CudaRuntime

    device, shapes = CudaRuntime().device, [*sweep(options.sweep, options.seed, "gpu").values()]
    start = perf_counter()
    plans = [planned(shape, options.dtype, device) for shape in shapes]
    planning = perf_counter() - start
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [
            {
                candidate.kernel: pool.submit(
                    compile_seconds, shape, options.dtype, candidate, device
                )
                for candidate in {c.kernel: c for c in (own, *candidates(shape, device))}.values()
            }
            for shape, own in zip(shapes, plans, strict=True)
        ]
    ratios, searching, own_compiling = [], 0.0, 0.0
    for shape, own, compiling in zip(shapes, plans, jobs, strict=True):
        fit, rivals = whole_fit(shape, options.dtype), [*{own, *candidates(shape, device)}]
        fit()
        start = perf_counter()
        seconds = search(fit, rivals)
        searching += perf_counter() - start + sum(job.result() for job in compiling.values())
        own_compiling += compiling[own.kernel].result()
        best = min(seconds, key=seconds.__getitem__)
        # The quickest of many was partly lucky, so it meets the plan afresh.
        final = time_in_turns(fit, [own, best], 5) if best != own else seconds
        ratios.append(final[own] / min(final[own], final[best]))
        print(f"{shape!s:34} {len(rivals):2} tried  planned / best {ratios[-1]:.3f}  best: {best}")
    print(f"Geometric mean {geometric_mean(ratios):.3f}, worst {max(ratios):.3f}.")
    print(
        f"Searching took {searching:.0f} s of compiling and timing. Planning took "
        f"{1e3 * planning:.2f} ms, and compiling its choices {own_compiling:.0f} s."
    )


if __name__ == "__main__":
    main()
