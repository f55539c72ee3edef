"""What lesson 2 grades."""

from types import ModuleType

from lessons.lab.runs import measure
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import ASSIGN, Case


@claim(
    "the pairs are shared out over the whole grid",
    hint="The launch has a thread for every pair, so no thread needs a loop over the centers.",
)
def every_block_works(work: ModuleType) -> str:
    steps = measure(work.assign, ASSIGN, Case(64, 4, 16)).launches[0].report.block_steps
    require(len(steps) > 1, "One block does everything, so one multiprocessor does.")
    require(
        max(steps) <= 2 * min(steps),
        f"The busiest block takes {max(steps):,} steps while another takes {min(steps):,}.",
    )
    return f"None of the {len(steps)} blocks takes more than {max(steps)} steps."


@claim(
    "memory and traffic grow as N x K: each distance is written once and read once",
    hint="Keep a running value in a variable, which lives in a register, and not in the matrix.",
)
def the_matrix_makes_one_round_trip(work: ModuleType) -> str:
    evidence = []
    for case in Case(32, 3, 8), Case(64, 3, 16):
        run = measure(work.assign, ASSIGN, case)
        matrix, size = run.report.of("distances"), 4 * case.n_points * case.n_clusters
        stored, loaded = matrix.global_store_bytes, matrix.global_load_bytes
        require(
            stored == size <= run.allocated_bytes,
            f"At {case} the matrix has {size:,} bytes, but {stored:,} were stored in it.",
        )
        # Reading a distance again to keep it is natural, and the compiler drops the second load.
        require(
            size <= loaded <= 2 * size,
            f"At {case} the matrix has {size:,} bytes, but {loaded:,} were loaded from it.",
        )
        evidence.append(f"{case}: {stored:,} bytes written, {loaded:,} read back")
    return "\n".join(evidence)


LESSON = Lesson(
    __file__,
    title="A first kernel: the distance matrix",
    summary="Threads, blocks and grids; and what it costs to write N x K distances down.",
    stages=[Stage("distance matrix", ASSIGN, "assign")],
    claims=[every_block_works, the_matrix_makes_one_round_trip],
    hints=[
        "Write the body for one thread. `cuda.grid(1)` is its number; all else follows from it.",
        "Pairs are numbered row by row, `pair = point * n_clusters + center`. Undo that with `//` "
        "and `%`.",
        "The grid is rounded up to whole blocks, so test the thread's number before you touch "
        "memory: against `n_points * n_clusters` in one kernel, and `n_points` in the other.",
        "For the argmin, start from column 0, and let a later column take over only if it is "
        "strictly smaller.",
    ],
    mistakes=[
        Mistake(
            "no bounds test",
            {"    if pair >= n_points * n_clusters:\n        return\n": ""},
            symptom=r"points\[\d+, 0\] is out of bounds",
            hint="The grid is rounded up to whole blocks. The spare threads must return at once.",
        ),
        Mistake(
            "bounds test off by one",
            {"point >= n_points:": "point > n_points:"},
            symptom=r"distances\[\d+, 0\] is out of bounds",
            hint="The last point is `n_points - 1`. Does thread `n_points` return?",
        ),
        Mistake(
            "the thread's place in its block, not in the grid",
            {"point = cuda.grid(1)": "point = cuda.threadIdx.x"},
            symptom="no center's index",
            hint="No thread wrote this label. Is each point reached, in every block of the grid?",
        ),
        Mistake(
            "true division",
            {"pair // n_clusters": "pair / n_clusters"},
            symptom="cannot be interpreted as an integer",
            hint="An index must be a whole number, and `/` gives a float. Use `//`.",
        ),
        Mistake(
            "the pair split by the wrong size",
            {"pair // n_clusters, pair % n_clusters": "pair // n_points, pair % n_points"},
            symptom=r"centers\[\d+, 0\] is out of bounds",
            hint="A row of the matrix has `n_clusters` cells, so that is the number to divide by.",
        ),
        Mistake(
            "NumPy inside a kernel",
            {"labels[point] = label": "labels[point] = distances[point].argmin()"},
            symptom="'Array' object has no attribute|name 'np' is not defined",
            hint="A kernel works on single numbers, without NumPy. Write the loop yourself; a "
            "minimum can start from the row's first number.",
        ),
        Mistake(
            "the last of equal centers wins",
            {"distance < best": "distance <= best"},
            symptom="a tie goes to the lower index",
            hint="Let a center take over only if it is strictly nearer.",
        ),
        Mistake(
            "absolute differences",
            {"difference * difference": "abs(difference)"},
            symptom="but center",
        ),
        Mistake(
            "the running sum kept in global memory",
            {
                "total = float32(0)": "distances[point, center] = 0",
                "total += ": "distances[point, center] += ",
                "    distances[point, center] = total\n": "",
            },
            symptom="were stored in it",
        ),
        Mistake(
            "one thread does it all",
            {
                "pair = cuda.grid(1)\n    if pair >= n_points * n_clusters:": "if cuda.grid(1):",
                "    point, center = pair // n_clusters, pair % n_clusters\n"
                "    total = float32(0)\n"
                "    for feature in range(n_features):\n"
                "        difference = points[point, feature] - centers[center, feature]\n"
                "        total += difference * difference\n"
                "    distances[point, center] = total\n": "    for i in range(n_points):\n"
                "        for k in range(n_clusters):\n"
                "            total = float32(0)\n"
                "            for d in range(n_features):\n"
                "                total += (points[i, d] - centers[k, d]) ** 2\n"
                "            distances[i, k] = total\n",
            },
            symptom="busiest block",
        ),
    ],
)
