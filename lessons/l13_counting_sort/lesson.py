"""What lesson 13 grades."""

from types import ModuleType
from typing import Any

import numpy as np

from lessons.lab.runs import measure
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import Case, Problem, Task, WrongAnswer, expect_array, make_labels


def _pose_sort(case: Case) -> Problem:
    labels = make_labels(case)
    true_counts = np.bincount(labels, minlength=case.n_clusters)
    true_offsets = np.concatenate([[0], true_counts.cumsum()])

    def verify(order: Any = None, offsets: Any = None, counts: Any = None) -> None:
        for name, got, wanted in (
            ("counts", counts, true_counts),
            ("offsets", offsets, true_offsets),
        ):
            expect_array(name, got, wanted.shape, "iu")
            for k in np.flatnonzero(got != wanted)[:1]:
                raise WrongAnswer(f"{name}[{k}] is {got[k]}, but should be {wanted[k]}.")
        expect_array("order", order, labels.shape, "iu")
        for point in np.setdiff1d(np.arange(len(labels)), order)[:1]:
            raise WrongAnswer(f"order is no permutation: point {point} is missing from it.")
        owners = np.repeat(np.arange(case.n_clusters), true_counts)
        for i in np.flatnonzero(labels[order] != owners)[:1]:
            raise WrongAnswer(
                f"order[{i}] is point {order[i]} of cluster {labels[order[i]]}, but that place "
                f"belongs to cluster {owners[i]}."
            )

    return Problem((labels, case.n_clusters), verify)


SORT = Task(
    ladder="sort",
    exactness="a permutation grouped by label, with exact offsets",
    pose=_pose_sort,
    cases=(Case(1, 1, 1), Case(9, 1, 3), Case(530, 1, 600)),
    count_case=Case(1024, 1, 8, "skewed"),
    bench_cases=(Case(1_048_576, 1, 1024), Case(1_048_576, 1, 8, "skewed")),
    flops=lambda case: case.n_points,
    traffic=lambda case: 8 * (case.n_points + case.n_clusters),
)


@claim(
    "the longest queue falls from one atomic a point to one a warp, and to one a block",
    hint="Only step 1 needs atomics, and `take_ticket` makes one for each label in a warp.",
)
def tickets_are_shared(work: ModuleType) -> str:
    case, queues = Case(600, 1, 8, "skewed"), []
    for name, stage, size in (
        ("thread", work.sort_by_threads, 1),
        ("warp", work.sort_by_warps, 32),
        ("block", work.sort, work.THREADS),
    ):
        report, most = measure(stage, SORT, case).report, -(-case.n_points // size)
        queues.append(max(report.pileups.values(), default=0))
        require(
            queues[-1] <= most,
            f"By {name}s, {queues[-1]} atomics queue at one counter, where {most} would do.",
            report.worst_line("global_atomics"),
        )
    return "At {}, the longest queues are {}, {} and {}.".format(case, *queues)


@claim(
    "the scan is parallel: a few steps for each warp, however many counts come before it",
    hint="Let `warp_prefix_sum` work within a warp; only one number a warp needs shared memory.",
)
def the_scan_is_parallel(work: ModuleType) -> str:
    report = measure(work.sort_by_threads, SORT, Case(8, 1, 500)).report_of("scan_counts")
    total, most = report.total, 2 * work.WARPS**2
    require(
        total.shared_loads <= most and total.barriers <= 3,
        f"Scanning 500 counts takes {total.shared_loads:,} shared loads and {total.barriers} "
        f"barriers, where {most} and 3 are plenty.",
        report.worst_line("shared_loads"),
    )
    return f"500 counts: {total.shuffles} shuffles and {total.barriers} barriers."


_TICKET = "    rank = take_ticket(counts, labels[point] if point < len(labels) else int32(-1))\n"
_SMALL = [Case(9, 1, 3)]

LESSON = Lesson(
    __file__,
    title="Counting sort and scan",
    summary="Turn labels inside out, so that each cluster has the list of its points.",
    stages=[
        Stage("a ticket a thread", SORT, "sort_by_threads"),
        Stage("a ticket a warp", SORT, "sort_by_warps", cases=_SMALL),
        Stage("a ticket a block", SORT, "sort", cases=_SMALL),
    ],
    claims=[tickets_are_shared, the_scan_is_parallel],
    hints=[
        "Start with `rank_by_threads`, `block_prefix_sum` and `place_points`: together they are "
        "the first stage. `cuda.atomic.add` returns the value from before its addition.",
        "A point's place is the start of its cluster plus its rank within the cluster.",
        "After `warp_prefix_sum`, lane 31 holds the warp's total. Once every warp has stored its "
        "own, a thread can loop over the `WARPS` subtotals.",
        "`scan_counts` calls `block_prefix_sum` again for the next 512 clusters. A quick warp must "
        "not overwrite its subtotal while a slow one still reads it.",
        "In `rank_by_warps`, do not return early. Choose the label with `a if c else b`, call "
        "`take_ticket`, and guard only the store.",
    ],
    mistakes=[
        Mistake(
            "the rank read after the atomic",
            {
                "        ranks[point] = cuda.atomic.add(counts, labels[point], 1)\n": (
                    "        cuda.atomic.add(counts, labels[point], 1)\n"
                    "        ranks[point] = counts[labels[point]] - 1\n"
                )
            },
            symptom="Race on counts",
            hint="Others may count between your atomic and your read. Use what the atomic returns.",
        ),
        Mistake(
            "the warp's total taken from lane 0",
            {"if lane == 31:": "if lane == 0:"},
            symptom=r"offsets\[\d+\] is|Race on order",
            hint="The offsets or ranks are off. In the scan, which lane holds a warp's total?",
        ),
        Mistake(
            "no barrier before the next call",
            {"    cuda.syncthreads()  # the next call overwrites the subtotals\n": ""},
            symptom="Race on subtotals",
            hint="The subtotals need a barrier once they are written, and one once they are read.",
        ),
        Mistake(
            "the places of the points, not the points of the places",
            {
                "order[offsets[labels[point]] + ranks[point]] = point": (
                    "order[point] = offsets[labels[point]] + ranks[point]"
                )
            },
            symptom="that place belongs to",
            hint="Is this the inverse permutation? `order[place]` should be a point.",
        ),
        Mistake(
            "spare lanes take tickets for cluster 0",
            {_TICKET: _TICKET.replace("int32(-1)", "int32(0)")},
            symptom=r"counts\[0\] is|order\[\d+\] is out of bounds",
            hint="Is each point counted once, and nothing else? Spare lanes take the label -1.",
        ),
        Mistake(
            "the right ranks by an atomic for each thread",
            {
                _TICKET: "    if point < len(labels):\n"
                "        rank = cuda.atomic.add(counts, labels[point], 1)\n"
            },
            symptom="By warps",
        ),
    ],
)
