"""What lesson 3 grades."""

from types import ModuleType

import numpy as np

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.interface import Array
from lessons.lab.device import RealGpu
from lessons.lab.runs import gpu_ms, measure, run
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import UPDATE, Case

CASE = Case(64, 32, 4)


@claim(
    "N x D atomics make the sums, and N more the counts",
    hint="Each thread has one number, and hands it to `cuda.atomic.add`. It needs no loop.",
)
def one_atomic_a_number(work: ModuleType) -> str:
    report = measure(work.update, UPDATE, CASE).report
    for array, wanted in ("sums", CASE.n_points * CASE.n_features), ("counts", CASE.n_points):
        made = report.of(array).global_atomics
        require(made == wanted, f"At {CASE}, {array} gets {made:,} atomics, not {wanted:,}.")
    return f"{CASE}: {report.total.global_atomics:,} atomics"


@claim(
    "a warp works on one row, so that its lanes do not queue behind each other",
    hint="Number the threads as NumPy stores the points: `index = point * n_features + feature`.",
)
def lanes_do_not_collide(work: ModuleType) -> str:
    report = measure(work.update, UPDATE, CASE).report
    collisions = report.of("sums").global_atomic_collisions
    require(
        collisions == 0,
        f"At {CASE}, {collisions:,} atomics aim at the same sum as another lane of their warp.",
        report.worst_line("global_atomic_collisions"),
    )
    return f"Warps still meet: the longest queue on one address is {max(report.pileups.values())}."


@cuda.jit
def count_carelessly(labels: Array, counts: Array) -> None:
    """A race: the load and the store of `+=` are two steps, and others come between them."""
    point = cuda.grid(1)
    if point < len(labels):
        counts[labels[point]] += 1


def lost_updates(gpu: RealGpu, _: ModuleType) -> dict[str, float]:
    """What the race does to a count on real hardware."""
    n_points = 1_000_000
    labels = gpu.to_device(np.arange(n_points, dtype=np.int32) % 8)
    counts = gpu.zeros(8, "int32")
    gpu.launch(count_carelessly, n_points // 250, 250, labels, counts)
    return {"of a million points, counted by += (%)": 100 * gpu.to_host(counts).sum() / n_points}


def contention(gpu: RealGpu, solution: ModuleType) -> dict[str, float]:
    """The same count of atomics, on ever fewer addresses."""
    return {
        f"K={n_clusters} (ms)": gpu_ms(solution.update, UPDATE, Case(262_144, 128, n_clusters), gpu)
        for n_clusters in (4096, 512, 64, 8, 1)
    }


def repeatability(gpu: RealGpu, solution: ModuleType) -> dict[str, float]:
    """Two runs on the same input."""
    problem = UPDATE.pose(Case(100_000, 32, 8))
    first, second = (run(solution.update, problem, gpu).outputs[0] for _ in range(2))
    return {"sums": first.size, "that differ between two runs": np.count_nonzero(first != second)}


_ADD = "cuda.atomic.add(sums, (label, feature), points[point, feature])"

LESSON = Lesson(
    __file__,
    title="Races and atomics: the update step",
    summary="Many threads add into one place: how that loses data, and what the cure costs.",
    stages=[Stage("scatter atomics", UPDATE, "update")],
    claims=[one_atomic_a_number, lanes_do_not_collide],
    experiments={
        "lost updates": lost_updates,
        "queues by K": contention,
        "two runs": repeatability,
    },
    hints=[
        "Split `cuda.grid(1)` into a point and a feature with `//` and `%`, as lesson 2 split it "
        "into a point and a center.",
        "`cuda.atomic.add(array, index, value)` takes the array and the index apart. For a matrix "
        "the index is a tuple: `(label, feature)`.",
        "D threads share each point. If all of them count it, it is counted D times: pick one.",
        "An atomic adds to what is there, so that must be zero: `gpu.zeros(shape, dtype)`.",
    ],
    mistakes=[
        Mistake(
            "a plain += on the sums",
            {_ADD: "sums[label, feature] += points[point, feature]"},
            symptom="Race on sums",
            hint="`+=` is a load and then a store, and another thread can come between them. "
            "Use `cuda.atomic.add`.",
        ),
        Mistake(
            "a plain += on the counts",
            {"cuda.atomic.add(counts, label, 1)": "counts[label] += 1"},
            symptom="Race on counts",
            hint="One thread counts each point, but many points share a count. It needs an atomic.",
        ),
        Mistake(
            "every thread counts its point",
            {"if feature == 0:": "if feature >= 0:"},
            symptom=r"counts\[\d+\] is \d+, but",
            hint="D threads share a point. Does exactly one count it, and do counts start at zero?",
        ),
        Mistake(
            "the sums start from junk",
            {"sums = gpu.zeros": "sums = gpu.empty"},
            symptom="is nan",
            hint="`gpu.empty` holds junk, and atomics add to it. Start from `gpu.zeros`.",
        ),
        Mistake(
            "no bounds test",
            {"    if index >= n_points * n_features:\n        return\n": ""},
            symptom="out of bounds",
        ),
        Mistake(
            "neighboring threads take neighboring points",
            {"index // n_features, index % n_features": "index % n_points, index // n_points"},
            symptom="another lane of their warp",
        ),
        Mistake(
            "each sum has an owner, who reads every label",
            {
                "    index = cuda.grid(1)\n": "    step = cuda.gridsize(1)\n"
                "    for cell in range(cuda.grid(1), sums.size, step):\n"
                "        k, d = cell // n_features, cell % n_features\n"
                "        for i in range(n_points):\n"
                "            if labels[i] == k:\n"
                "                sums[k, d] += points[i, d]\n"
                "    index = cuda.grid(1)\n",
                f"    {_ADD}\n": "",
            },
            symptom="sums gets 0 atomics",
        ),
    ],
)
