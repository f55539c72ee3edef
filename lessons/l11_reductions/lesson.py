"""What lesson 11 grades."""

from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np

from lessons.l02_distance_matrix import solution as naive
from lessons.lab.device import RealGpu
from lessons.lab.emulator import Report
from lessons.lab.gpu import DeviceArray, Gpu, blocks_for
from lessons.lab.runs import measure, run
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import ROUNDOFF, Case, Problem, Task, WrongAnswer, expect_array, make_points

# The longest chain of additions in any rung is shorter than this, up to billions of values.
ROUNDINGS = 128


def _pose_sum(case: Case) -> Problem:
    values = make_points(case).ravel() ** 2
    expected = values.sum(dtype=np.float64)

    def verify(total: Any = None) -> None:
        expect_array("the total", total, (1,), "f")
        if not abs(total[0] - expected) <= ROUNDINGS * ROUNDOFF * expected:
            raise WrongAnswer(f"The total is {total[0]:.7g}, but should be {expected:.7g}.")

    return Problem((values,), verify)


def _pose_argmin(case: Case) -> Problem:
    distances = make_points(case._replace(n_features=case.n_clusters)) ** 2
    expected = distances.argmin(axis=1)

    def verify(labels: Any = None) -> None:
        expect_array("labels", labels, expected.shape, "iu")
        for row in np.flatnonzero(labels != expected)[:1]:
            tie = labels[row] in np.flatnonzero(distances[row] == distances[row].min())
            raise WrongAnswer(
                f"labels[{row}] is {labels[row]}, but should be {expected[row]}"
                + (": a tie goes to the lower index." if tie else ".")
            )

    return Problem((distances,), verify)


SUM = Task(
    ladder="sum",
    exactness="the sum up to float32 rounding",
    pose=_pose_sum,
    cases=(Case(1, 1, 1), Case(301, 1, 1)),
    count_case=Case(2048, 1, 1),
    bench_cases=(Case(2**25, 1, 1),),
    flops=lambda case: case.n_points * case.n_features,
    traffic=lambda case: 4 * case.n_points * case.n_features,
)
ARGMIN = Task(
    ladder="row argmin",
    exactness="exactly NumPy's argmin",
    pose=_pose_argmin,
    cases=(Case(1, 1, 1), Case(9, 1, 5), Case(5, 1, 75, "ties"), Case(6, 1, 75)),
    count_case=Case(32, 1, 128),
    bench_cases=(Case(65_536, 1, 1024),),
    flops=lambda case: case.n_points * case.n_clusters,
    traffic=lambda case: 4 * case.n_points * (case.n_clusters + 1),
)
ONE_BLOCK = Case(256, 1, 1)


@lru_cache(maxsize=8)
def _report(stage: Any, case: Case = ONE_BLOCK) -> Report:
    return measure(stage, SUM, case).report


@claim(
    "sequential addressing has neither the divergence of rung 1 nor the conflicts of rung 2",
    hint="Let threads 0 to half - 1 work, and let thread t own word t of the tile.",
)
def neither_divergence_nor_conflicts(work: ModuleType) -> str:
    first, second = _report(work.sum_divergent).total, _report(work.sum_strided).total
    report = _report(work.sum_sequential)
    third = report.total
    require(
        third.bank_conflicts == 0,
        f"One block has {third.bank_conflicts} bank conflicts.",
        report.worst_line("bank_conflicts"),
    )
    # Warp 0 must split on each of the last five levels, and once more to store the result.
    require(
        third.divergent_branches <= 6,
        f"One block has {third.divergent_branches} divergent branches, where 6 would do.",
        report.worst_line("divergent_branches"),
    )
    return (
        "Rungs 1, 2 and 3: {}, {} and {} divergent branches; ".format(
            *(counts.divergent_branches for counts in (first, second, third))
        )
        + f"{first.bank_conflicts}, {second.bank_conflicts} and {third.bank_conflicts} conflicts."
    )


@claim(
    "shuffles take the barriers of a block from 9 to 4, and then to 1",
    hint="A warp needs no barrier to shuffle. Only the subtotals pass from one warp to another.",
)
def barriers_fall(work: ModuleType) -> str:
    evidence = []
    for rung, stage, barriers, loads in (
        (3, work.sum_sequential, 9, 25),
        (4, work.sum_shuffled, 4, 15),
        (5, work.sum_two_stage, 1, 8),
    ):
        report = _report(stage)
        total = report.total
        require(
            total.barriers <= barriers,
            f"Rung {rung} has {total.barriers} barriers, where {barriers} would do.",
            report.worst_line("barriers"),
        )
        require(
            total.shared_loads <= loads,
            f"Rung {rung} has {total.shared_loads} shared loads, where {loads} would do.",
            report.worst_line("shared_loads"),
        )
        evidence.append(f"Rung {rung}: {total.barriers} barriers, {total.shuffles} shuffles")
    return "\n".join(evidence)


@claim(
    "with a grid-stride loop, one block sum serves many values, and the loads stay coalesced",
    hint="In each trip of the loop, neighboring threads should read neighboring values.",
)
def one_tree_for_many_values(work: ModuleType) -> str:
    report = _report(work.sum_grid_stride, SUM.count_case)
    total = report.total
    require(total.barriers == 1, f"2,048 values take {total.barriers} barriers, not 1.")
    require(
        total.sectors_per_load <= 4,
        f"A load touches {total.sectors_per_load:.1f} sectors, where 4 would do.",
        report.worst_line("global_load_sectors"),
    )
    return f"2,048 values: 1 barrier, {total.shuffles} shuffles, 4 sectors a load."


@claim(
    "a warp reads its row of distances once, side by side",
    hint="Lane l takes columns l, l + 32, l + 64, and so on.",
)
def a_warp_shares_a_row(work: ModuleType) -> str:
    report = measure(work.argmin, ARGMIN, Case(8, 1, 128)).report
    loads = report.of("distances").global_loads
    sectors = report.of("distances").global_load_sectors
    # Twice the least, because reading a distance again to keep it is natural.
    require(
        loads <= 2 * 32 and sectors <= 2 * 128,
        f"8 rows of 128 take {loads} loads of {sectors} sectors, where 32 of 128 would do.",
        report.worst_line("global_loads"),
    )
    return f"8 rows of 128: {loads} loads of {sectors} sectors in all."


def argmin_by_threads(gpu: Gpu, distances: DeviceArray) -> DeviceArray:
    """Lesson 2's argmin, with a thread for each row."""
    labels = gpu.empty(len(distances), "int32")
    n_blocks = blocks_for(len(distances), naive.THREADS)
    gpu.launch(naive.row_argmin, n_blocks, naive.THREADS, distances, labels)
    return labels


def thread_or_warp(gpu: RealGpu, solution: ModuleType) -> dict[str, float]:
    """Both argmins on the same number of distances, in long rows and in short ones."""
    times = {}
    for case in Case(2**15, 1, 1024), Case(2**23, 1, 4):
        problem = ARGMIN.pose(case)
        for name, stage in ("thread", argmin_by_threads), ("warp", solution.argmin):
            ms = gpu.time_launches(run(stage, problem, gpu).launches)[0]
            times[f"K={case.n_clusters}, a {name} a row (ms)"] = ms
    return times


_FOLD = "        if thread < half:\n            tile[thread] += tile[thread + half]\n"
_SHUFFLE = "            total += cuda.shfl_down_sync(ALL_LANES, total, 16 >> level)\n"

LESSON = Lesson(
    __file__,
    title="Reductions: from a tree to warp shuffles",
    summary="Six ways to add up an array, and a warp that finds a minimum in its registers.",
    stages=[
        Stage("divergent tree", SUM, "sum_divergent", cases=[Case(301, 1, 1)]),
        Stage("strided tree", SUM, "sum_strided", cases=[Case(301, 1, 1)]),
        Stage("sequential tree", SUM, "sum_sequential"),
        Stage("shuffled tail", SUM, "sum_shuffled"),
        Stage("two-stage block sum", SUM, "sum_two_stage"),
        Stage("grid-stride sum", SUM, "sum_grid_stride", cases=[Case(1, 1, 1), Case(2100, 1, 1)]),
        Stage("warp argmin", ARGMIN, "argmin"),
    ],
    claims=[
        neither_divergence_nor_conflicts,
        barriers_fall,
        one_tree_for_many_values,
        a_warp_shares_a_row,
    ],
    experiments={"thread or warp": thread_or_warp},
    hints=[
        "Take the gaps in order: the check stops at the first rung that fails. In `fold`, thread "
        "`t` adds `tile[t + half]` to `tile[t]`, if `t < half`.",
        "A level reads what the level before it wrote, so each ends with a barrier. All threads "
        "must reach it, so it goes outside the `if`.",
        "The shuffles hop 16, 8, 4, 2 and 1 lanes. All 32 lanes make every call. The upper lanes "
        "end up with junk, which nobody reads.",
        "In `block_sum` there are only `WARPS` subtotals for 32 lanes. The other lanes must still "
        "call `warp_sum`, with `float32(0)`.",
        "In the argmin, a lane with no column keeps `best = inf`, and so loses to any other.",
    ],
    mistakes=[
        Mistake(
            "no barrier between levels",
            {_FOLD + "        cuda.syncthreads()\n": _FOLD},
            symptom=r"Race on tile",
            hint="A level reads words that other threads wrote on the level before.",
        ),
        Mistake(
            "the right sum by strided pairs",
            {
                _FOLD: "        hop = 1 << level\n"
                "        if n_levels < LEVELS:\n"
                "            if thread < half:\n"
                "                tile[thread] += tile[thread + half]\n"
                "        elif thread < half:\n"
                "            tile[2 * hop * thread] += tile[2 * hop * thread + hop]\n"
            },
            symptom="bank conflicts",
        ),
        Mistake(
            "only the lower lanes shuffle",
            {_SHUFFLE: "            if thread < 16 >> level:\n    " + _SHUFFLE},
            symptom="shfl_down_sync",
            hint="A lane that gives a value must make the call too. Shuffle outside any `if`.",
        ),
        Mistake(
            "the tail added up by one thread",
            {
                "        for level in range(5):\n" + _SHUFFLE: "        if thread == 0:\n"
                "            for i in range(1, 32):\n"
                "                total += tile[i]\n"
            },
            symptom="Rung 4 has .* shared loads",
        ),
        Mistake(
            "32 lanes read 8 subtotals",
            {"subtotals[lane] if lane < WARPS else float32(0)": "subtotals[lane]"},
            symptom=r"subtotals\[\d+\] is out of bounds",
            hint="There are fewer subtotals than lanes. Give the other lanes a zero.",
        ),
        Mistake(
            "a stretch of values for each thread",
            {
                "    for i in range(cuda.grid(1), len(values), cuda.gridsize(1)):": (
                    "    n = len(values) // cuda.gridsize(1) + 1\n"
                    "    for i in range(n * cuda.grid(1), min(n * cuda.grid(1) + n, len(values))):"
                )
            },
            symptom="A load touches",
        ),
        Mistake(
            "every lane scans the whole row",
            {"range(lane, n_clusters, 32)": "range(n_clusters)"},
            symptom="8 rows of 128 take",
        ),
        Mistake(
            "the last of equal centers wins",
            {"distance < best": "distance <= best"},
            symptom="a tie goes to the lower index",
            hint="Within a lane too, let a center take over only if it is strictly nearer.",
        ),
    ],
)
