"""What lesson 12 grades."""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from lessons.l03_scatter_atomics import solution as atomics
from lessons.lab.device import RealGpu
from lessons.lab.gpu import EmulatedGpu
from lessons.lab.runs import measure, run
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import UPDATE, Case

CROWDED = Case(2100, 4, 6, "skewed")  # two blocks


@claim(
    "the longest queue at a global address falls from a cluster's size to the number of blocks",
    hint="Scatter into the shared tables. Only the merge should touch the global ones.",
)
def global_queues_are_short(work: ModuleType) -> str:
    done = measure(work.update, UPDATE, CROWDED)
    report, n_blocks = done.report, done.launches[-1].grid
    longest, largest = max(report.pileups.values(), default=0), done.outputs[1].max()
    require(
        longest <= n_blocks,
        f"At {CROWDED}, {longest:,} atomics queue at one global address, from {n_blocks} blocks.",
        report.worst_line("global_atomics"),
    )
    total = report.total
    return (
        f"The largest cluster has {largest:,} points; the longest global queue is {longest}.\n"
        f"{total.global_atomics} global atomics with {total.global_atomic_collisions} collisions, "
        f"and {total.shared_atomics:,} shared ones."
    )


@claim(
    "buckets are used only where they fit and save atomics",
    hint="A merge costs n_blocks * K * D global atomics, and the plain scatter N * D.",
)
def the_strategy_suits_the_shape(work: ModuleType) -> str:
    for shape, wanted, why in (
        ((10**6, 128, 8, 528), True, "they fit, and save 99% of the global atomics"),
        ((10**6, 128, 32, 528), True, "they just fit"),
        ((10**6, 128, 33, 528), False, "the sums do not fit"),
        ((10**6, 2, 513, 100), False, "the counts do not fit"),
        ((40, 2, 70, 1), False, "there are more buckets to merge than points"),
    ):
        require(
            bool(work.buckets_pay(*shape)) == wanted,
            f"buckets_pay{shape} should be {wanted}: {why}.",
        )
    wide = Case(3, 70, 60)
    run(work.update, UPDATE.pose(wide), EmulatedGpu())
    return f"Five shapes get the right strategy, and {wide}, which does not fit, the right sums."


def race(stages: Mapping[str, Callable[..., Any]], cases: Sequence[Case]) -> dict[str, float]:
    """Check and time update stages on each case. The keys read `case: stage (ms)`."""
    times = {}
    for case in cases:
        problem = UPDATE.pose(case)
        for name, stage in stages.items():
            gpu = RealGpu()  # one that lets go of the last stage's arrays
            times[f"{case}: {name} (ms)"] = gpu.time_launches(run(stage, problem, gpu).launches)[0]
    return times


def strategies(_: RealGpu, solution: ModuleType) -> dict[str, float]:
    """Long rows and short ones, in even clusters and in skewed ones."""
    cases = [
        Case(n_points, n_features, 16, data)
        for n_points, n_features in ((2**18, 128), (2**22, 3))
        for data in ("gaussian", "skewed")
    ]
    return race({"global atomics": atomics.update, "private buckets": solution.update}, cases)


_SCATTER = "    scatter(points, labels, own_sums, own_counts)\n"
_BARRIER = "    cuda.syncthreads()\n"

LESSON = Lesson(
    __file__,
    title="Contention: private buckets",
    summary="Why skewed clusters make atomics queue, and when a copy for each block ends that.",
    stages=[
        Stage(
            "private buckets",
            UPDATE,
            "update",
            cases=[*UPDATE.cases, Case(8, 70, 5), Case(301, 1, 300), CROWDED],
        )
    ],
    builds_on=3,
    claims=[global_queues_are_short, the_strategy_suits_the_shape],
    experiments={"strategies": strategies},
    hints=[
        "The kernel has three phases: clear, scatter, merge. `scatter` works on any pair of flat "
        "tables, so hand it the block's own.",
        "A table can be longer than the block. Walk it with "
        "`for i in range(thread, len(sums), THREADS)`, and likewise the counts.",
        "In each phase a thread touches words that others touched in the phase before, so two "
        "barriers are needed.",
        "Other blocks merge at the same time, so the merge is atomic too.",
    ],
    mistakes=[
        Mistake(
            "the buckets are not cleared",
            {"        own_sums[i] = 0\n": "        pass\n"},
            symptom="read before any thread has written",
        ),
        Mistake(
            "no barrier after clearing",
            {_BARRIER + _SCATTER: _SCATTER},
            symptom="read before any thread has written",
            hint="Shared memory starts as junk. Clear the buckets, and wait until all are clear.",
        ),
        Mistake(
            "no barrier before the merge",
            {_SCATTER + _BARRIER: _SCATTER},
            symptom="Race on own_",
            hint="A bucket may be used only once it is cleared, and merged only once it is full.",
        ),
        Mistake(
            "a plain merge",
            {"cuda.atomic.add(sums, i, own_sums[i])": "sums[i] += own_sums[i]"},
            symptom="Race on sums",
            hint="The buckets are private, but the global tables are not. Merge with atomics.",
        ),
        Mistake(
            "one bucket for each thread to merge",
            {
                "    for i in range(thread, len(sums), THREADS):\n        cuda": (
                    "    for i in range(thread, min(len(sums), THREADS), THREADS):\n        cuda"
                )
            },
            symptom=r"sums\[\d+, \d+\] is 0,",
            hint="Is every sum merged, also when the table is longer than the block?",
        ),
        Mistake(
            "the right sums by global atomics",
            {_SCATTER: "    scatter(points, labels, sums, counts)\n"},
            symptom="queue at one global address",
        ),
        Mistake(
            "buckets whenever they fit",
            {"fits and n_blocks * n_clusters < n_points": "fits"},
            symptom="more buckets to merge",
        ),
    ],
)
