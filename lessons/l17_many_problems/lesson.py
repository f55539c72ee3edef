"""What lesson 17 grades."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from lessons.l17_many_problems.batches import RAGGED_ASSIGN, batch_problem
from lessons.lab.device import RealGpu, start
from lessons.lab.emulator import Report
from lessons.lab.gpu import EmulatedGpu, Launch
from lessons.lab.runs import run
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import Problem

SCHEDULERS = {
    "a launch a problem": "launch_each",
    "padded grid": "padded_grid",
    "device lookup": "device_lookup",
    "host schedule": "host_schedule",
    "costliest first": "by_cost",
}
MOST_LAUNCHES = 500


def small_batch() -> Problem:
    """One long problem and 32 short ones, of which half have eight times the centers."""
    n_clusters = np.random.default_rng(0).permutation([1, 8] * 16)
    return batch_problem([2000] + [100] * 32, [1, *n_clusters], n_features=1)


def counted(stage: Callable[..., Any], problem: Problem) -> Report:
    return run(stage, problem, EmulatedGpu(count=True)).report


def _require_each_point_once(report: Report, n_points: int) -> None:
    written = report.of("batch.labels").global_store_bytes // 4
    require(written == n_points, f"{written:,} labels are written for {n_points:,} points.")


@claim(
    "idle blocks fall to none, and with the costliest tiles first all finish together",
    hint="A tile's cost is its problem's number of centers. Sort the rows by it, largest first.",
)
def no_block_idles(work: ModuleType) -> str:
    problem = small_batch()
    starts = problem.inputs[2]
    tiles = -(-np.diff(starts.points) // work.TILE)
    report = counted(work.by_cost, problem)
    _require_each_point_once(report, starts.points[-1])
    steps = report.block_steps
    busy = sum(steps) / (len(steps) * max(steps))
    require(
        busy > 0.9,
        f"Blocks take from {min(steps):,} to {max(steps):,} steps, so the grid is {busy:.0%} busy.",
    )
    order = work.costliest_first(work.pieces(starts.points, work.TILE), starts)
    costs = np.diff(starts.centers)[order[:, 0]]
    require((np.diff(costs) <= 0).all(), "The cheap tiles must come last, to level out the end.")
    n_padded = len(tiles) * tiles.max()
    return (
        f"A padded grid idles {n_padded - tiles.sum()} of {n_padded} blocks; "
        f"these {len(steps)} are {busy:.0%} busy"
    )


@claim(
    "the lookup reads 32 problems' sizes at a time, and reads none twice",
    hint="Keep `end` while the block's tiles are in this window, and search it with a ballot.",
)
def the_lookup_is_by_warp(work: ModuleType) -> str:
    n_problems, n_windows, warps_a_block = 64, 2, work.TILE // 32
    report = counted(work.device_lookup, batch_problem([3] * n_problems, [2] * n_problems, 1))
    _require_each_point_once(report, 3 * n_problems)
    loads = report.of("batch.point_starts").global_loads
    enough = warps_a_block * (2 * n_windows * len(report.block_steps) + 4 * n_problems)
    require(
        loads <= enough,
        f"Warps load point_starts {loads:,} times, where {enough:,} would do.",
        report.worst_line("global_loads"),
    )
    return f"{n_problems} problems of one tile: warps load point_starts {loads:,} times"


def _large_batches() -> dict[str, tuple[Any, Any]]:
    """Points and centers of each problem, for four kinds of batch."""
    rng = np.random.default_rng(0)

    def spread(low: int, high: int, count: int) -> Any:
        return rng.permutation(np.geomspace(low, high, count).round().astype(np.int64))

    return {
        "even": ([8192] * 200, [64] * 200),
        "ragged N": (spread(100, 200_000, 200), [16] * 200),
        "ragged N and K": (spread(32, 4096, 500), spread(4, 1024, 500)),
        "20,000 small": (spread(16, 256, 20_000), spread(2, 16, 20_000)),
    }


def _start_all(launches: list[Launch]) -> None:
    for launch in launches:
        start(launch)


def compare_schedulers(gpu: RealGpu, work: ModuleType) -> dict[str, float]:
    """Every scheduler on every kind of batch. The host's time to launch is left out."""
    times = {}
    for batch, (n_points, n_clusters) in _large_batches().items():
        problem = batch_problem(n_points, n_clusters, n_features=8)
        plans = {
            name: run(getattr(work, function), problem, gpu).launches
            for name, function in SCHEDULERS.items()
            if function != "launch_each" or len(n_points) <= MOST_LAUNCHES
        }
        (last,) = plans["costliest first"]
        plans["a block a tile"] = [replace(last, grid=len(last.args[1]))]
        for name, launches in plans.items():
            step = partial(_start_all, launches)
            # A long stall, since Numba is slow to launch with a tuple of arrays.
            times[f"{batch}: {name} (ms)"] = gpu.time(step, n_launches=2 * len(launches))[0]
    return times


_WALK = "for tile in range(cuda.blockIdx.x, len(schedule), cuda.gridDim.x):"

LESSON = Lesson(
    __file__,
    title="Many problems at once: a persistent kernel",
    summary="A fixed grid walks the tiles of a ragged batch, and three schedulers compete.",
    stages=[Stage(name, RAGGED_ASSIGN, function) for name, function in SCHEDULERS.items()],
    claims=[no_block_idles, the_lookup_is_by_warp],
    experiments={"schedulers": compare_schedulers},
    hints=[
        "Block b takes tiles b, b + gridDim.x, b + 2 * gridDim.x and so on, in both kernels. All "
        "of a block's threads work on the same tile.",
        "`warp_prefix_sum(n_tiles)` counts the tiles of this lane's problem and the lanes below. "
        "Add the old `window_end` to get `end`; `shfl_sync(ALL_LANES, end, 31)` is the new one.",
        "The problems that are over by `tile` are those with `end <= tile`. Count them with "
        "`popc(uint32(ballot_sync(...)))`, and that count is the lane that owns the tile.",
        "Shuffle `end - n_tiles`, the problem's first tile, from the owner. The tile's first point "
        "is `point_starts[problem] + TILE * (tile - start)`.",
        "In `costliest_first`, `np.diff(starts.centers)` is each problem's K, and `schedule[:, 0]` "
        "is each tile's problem.",
    ],
    mistakes=[
        Mistake(
            "each block takes one tile and stops",
            {_WALK: "for tile in range(cuda.blockIdx.x, len(schedule))[:1]:"},
            symptom="no center's index",
        ),
        Mistake(
            "every block takes every tile",
            {_WALK: "for tile in range(len(schedule)):"},
            symptom="labels are written for|Race on batch.labels",
            hint="Each tile needs one block. Start at `blockIdx.x`, and step by `gridDim.x`.",
        ),
        Mistake(
            "the second window counts from zero",
            {"window_end + warp_prefix_sum": "warp_prefix_sum"},
            symptom="In problem [3-9]\\d ",
            hint="The first 32 problems are right. What must a window carry over to the next?",
        ),
        Mistake(
            "a problem's end taken for its last tile",
            {"end <= tile": "end < tile"},
            symptom="no center's index",
        ),
        Mistake(
            "the batch's own order",
            {'schedule[np.argsort(-costs, kind="stable")]': "schedule"},
            symptom="so the grid is",
        ),
        Mistake(
            "ordered by points and not by centers",
            {"np.diff(starts.centers)[": "np.diff(starts.points)["},
            symptom="so the grid is",
        ),
        Mistake(
            "the cheapest first",
            {"argsort(-costs": "argsort(costs"},
            symptom="must come last",
        ),
        Mistake(
            "a search from the first problem for every tile",
            {
                "            problem = window + owner\n": "            problem, start = 0, 0\n"
                "            while start + count_tiles(batch, problem) <= tile:\n"
                "                start += count_tiles(batch, problem)\n"
                "                problem += 1\n"
            },
            symptom="load point_starts",
        ),
    ],
)
