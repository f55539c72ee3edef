"""What lesson 14 grades."""

import math
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lessons.l03_scatter_atomics import solution as atomics
from lessons.l12_contention import solution as buckets
from lessons.l12_contention.lesson import race
from lessons.lab.device import RealGpu
from lessons.lab.gpu import EmulatedGpu
from lessons.lab.runs import measure, run
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import UPDATE, Case, Problem, make_labels, make_points

EXACT_UPDATE = replace(UPDATE, exactness="exact counts, and exact sums rounded to float64")


@claim(
    "atomics on the sums fall from N x D to at most (K + N / RUN) x D, and rows are read whole",
    hint="Keep the segment's total in a variable, and make one atomic when the segment ends.",
)
def one_atomic_a_segment(work: ModuleType) -> str:
    case = Case(384, 32, 8, "skewed")
    report = measure(work.update, UPDATE, case).report_of("sum_segments")
    atomics = report.total.global_atomics
    most = (case.n_clusters + case.n_points // work.RUN) * case.n_features
    require(
        atomics <= most,
        f"At {case} there are {atomics:,} atomics, where {most} would do.",
        report.worst_line("global_atomics"),
    )
    sectors, least = report.of("points").global_load_sectors, case.n_points * case.n_features // 8
    # The last batch of a segment reads its last point several times.
    require(
        sectors <= 1.25 * least, f"The points fill {least:,} sectors, but {sectors:,} were loaded."
    )
    return f"{case}: {atomics} atomics, not {case.n_points * case.n_features:,}."


def _sums(work: ModuleType, points: NDArray[Any], labels: NDArray[Any], seed: int) -> Any:
    unchecked = Problem((points, labels, 2), lambda *_: None)
    return run(work.exact_update, unchecked, EmulatedGpu(seed=seed)).outputs[0]


@claim(
    "fixed-point sums have the same bits in any order, and they are the true sums",
    hint="Every limb must get its digit, down to limb 0, and each from what the one above left.",
)
def the_same_bits_in_any_order(work: ModuleType) -> str:
    case, rng = Case(140, 2, 2), np.random.default_rng(0)
    points, labels = make_points(case).copy(), make_labels(case)
    # A pair that cancels, and that swallows all that is added between them, even in float64.
    points[:2], labels[:2] = [[1e20], [-1e20]], 0
    true = np.array([[math.fsum(column) for column in points[labels == k].T] for k in range(2)])
    for seed in range(2):
        shuffle = rng.permutation(len(points))
        sums = _sums(work, points[shuffle], labels[shuffle], seed)
        for k, d in np.argwhere(sums != true)[:1]:
            require(False, f"sums[{k}, {d}] is {sums[k, d]}, but the true sum is {true[k, d]}.")
    return "With 1e20 and -1e20 among the points, shuffled rows and threads give math.fsum's bits."


def all_strategies(_: RealGpu, solution: ModuleType) -> dict[str, float]:
    """The shapes that the ladder leaves out: two clusters, many with skew, and short rows."""
    stages = {
        "global atomics": atomics.update,
        "private buckets": buckets.update,
        "segments": solution.update,
    }
    shapes = (2**20, 128, 2), (2**20, 128, 1024), (2**22, 3, 16)
    return race(stages, [Case(*shape, "skewed") for shape in shapes])


_ADD = "                total += values[i]\n"
_FLUSH = "        cuda.atomic.add(sums, (cluster, feature), total)\n"
_END = "end = min(offsets[cluster + 1], last)\n        total = float32(0)"

LESSON = Lesson(
    __file__,
    title="The segmented update, and sums that ignore order",
    summary="Gather instead of scatter; then Kahan, fixed point, and the same bits on every run.",
    stages=[
        Stage(
            "sorted segments",
            UPDATE,
            "update",
            cases=[Case(1, 1, 1), Case(19, 2, 30), Case(300, 45, 3, "skewed")],
        ),
        Stage("fixed-point segments", EXACT_UPDATE, "exact_update", cases=[Case(140, 2, 3)]),
    ],
    builds_on=12,
    claims=[one_atomic_a_segment, the_same_bits_in_any_order],
    experiments={"all strategies": all_strategies},
    hints=[
        "`first` and `last` are places in the sorted order. The point at a place is "
        "`order[place]`, and its cluster is `labels[order[place]]`.",
        "A segment ends where its cluster ends, at `offsets[cluster + 1]`, or where the run ends, "
        "whichever comes first. The next segment starts there.",
        "Loop over the segments with `while first < last`, and over one segment with `for place in "
        "range(first, end, BATCH)`. Add all of `values`: `gather` pads it with zeros.",
        "For the digits, count down with `range(n_limbs - 1, -1, -1)`.",
    ],
    mistakes=[
        Mistake(
            "places taken for points",
            {"points[uint32(order[place]), feature]": "points[place, feature]"},
            symptom=r"sums\[\d+, \d+\] is .* should be",
            hint="Is each value added once, and whole? A segment must end with its run, and "
            "in fixed point every limb needs its digit.",
        ),
        Mistake(
            "the label of the place, not of its point",
            {f"labels[order[first]]\n        {_END}": f"labels[first]\n        {_END}"},
            symptom="while loop has not ended",
            hint="Each segment must move `first` on. And `first` is a place, not a point: its "
            "cluster is `labels[order[first]]`.",
        ),
        Mistake(
            "a segment that overruns its run",
            {_END: "end = offsets[cluster + 1]\n        total = float32(0)"},
            symptom=r"sums\[\d+, \d+\] is .* should be",
        ),
        Mistake(
            "a plain addition at the segment's end",
            {_FLUSH: "        sums[cluster, feature] += total\n"},
            symptom="Race on sums",
            hint="A large cluster spans several runs, and all their threads add to its sum.",
        ),
        Mistake(
            "sorted, but still an atomic for each value",
            {_ADD: _ADD.replace("+=", "="), _FLUSH: "        " + _FLUSH},
            symptom="atomics, where",
        ),
        Mistake(
            "digits from the bottom up",
            {"range(n_limbs - 1, -1, -1)": "range(n_limbs)"},
            symptom="the true sum is",
        ),
        Mistake(
            "the lowest limb left out",
            {"range(n_limbs - 1, -1, -1)": "range(n_limbs - 1, 0, -1)"},
            symptom="should be",
        ),
    ],
)
