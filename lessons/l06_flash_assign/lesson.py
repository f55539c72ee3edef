"""What lesson 6 grades."""

from types import ModuleType

from lessons.l02_distance_matrix import solution as matrix
from lessons.lab.device import RealGpu
from lessons.lab.runs import gpu_ms, measure
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import ASSIGN, Case


@claim(
    "no N x K write: the labels are all that is allocated, and all that is stored",
    hint="The nearest distance so far and its center fit in two variables. Store after the loop.",
)
def only_labels_are_written(work: ModuleType) -> str:
    evidence = []
    for case in Case(64, 3, 8), Case(64, 3, 64):
        run, size = measure(work.assign, ASSIGN, case), 4 * case.n_points
        require(
            run.allocated_bytes <= 2 * size,
            f"At {case} the labels have {size:,} bytes, but {run.allocated_bytes:,} are allocated.",
        )
        stored = run.report.total.global_store_bytes
        require(
            stored <= run.allocated_bytes,
            f"At {case} the labels have {size:,} bytes, but {stored:,} are stored.",
            run.report.worst_line("global_store_bytes"),
        )
        evidence.append(f"{case}: {stored:,} bytes written")
    return "\n".join(evidence)


def fusion_by_width(gpu: RealGpu, solution: ModuleType) -> dict[str, float]:
    """The narrower the points, the more of lesson 2's time is its matrix."""
    return {
        f"D={n_features}, {name} (ms)": gpu_ms(stage, ASSIGN, Case(262_144, n_features, 256), gpu)
        for n_features in (2, 8, 32, 128)
        for name, stage in (("matrix", matrix.assign), ("fused", solution.assign))
    }


LESSON = Lesson(
    __file__,
    title="FlashAssign: the matrix that never exists",
    summary="Fuse two kernels with an online argmin; what that saves, and what it does not.",
    stages=[Stage("fused argmin", ASSIGN, "assign")],
    claims=[only_labels_are_written],
    builds_on=2,
    experiments={"fusion by width": fusion_by_width},
    hints=[
        "Start from lesson 2's `row_argmin`. Where it loads a distance, compute it.",
        "Two variables outlive the loop over centers: the smallest distance so far, and its "
        "center. Start the first at `float32(inf)`, which any distance beats.",
        "The sum starts again from `float32(0)` for each center, and is compared only when all "
        "the features are in it.",
        "The launch needs a thread for each point: `blocks_for(n_points, THREADS)` blocks.",
    ],
    mistakes=[
        Mistake(
            "the best distance starts at zero",
            {"float32(inf), 0": "float32(0), 0"},
            symptom=r"labels\[\d+\] is 0, at squared [^:]*\n",
            hint="Center 0 won unfairly. Can a distance beat the value that the best starts from, "
            "and does the sum start again for each center?",
        ),
        Mistake(
            "the sum runs on from one center to the next",
            {
                "    for center in range(n_clusters):\n        total = float32(0)\n": (
                    "    total = float32(0)\n    for center in range(n_clusters):\n"
                )
            },
            symptom="but center",
        ),
        Mistake(
            "the best distance is never lowered",
            {"best, label = total, center": "label = center"},
            symptom="but center",
        ),
        Mistake(
            "the last of equal centers wins",
            {"total < best": "total <= best"},
            symptom="a tie goes to the lower index",
            hint="Let a center take over only if it is strictly nearer.",
        ),
        Mistake(
            "the label is stored at every improvement",
            {
                "            best, label = total, center\n    labels[point] = label\n": (
                    "            best, labels[point] = total, center\n"
                )
            },
            symptom="are stored",
        ),
        Mistake(
            "one kernel, but still a matrix",
            {
                "labels: Array)": "labels: Array, distances: Array)",
                "if total <": "distances[point, center] = total\n        if total <",
                "    gpu.launch(": '    distances = gpu.empty((n_points, len(centers)), "f4")\n'
                "    gpu.launch(",
                "points, centers, labels)": "points, centers, labels, distances)",
            },
            symptom="are allocated",
        ),
    ],
)
