"""What lesson 16 grades."""

from types import ModuleType

import numpy as np

from lessons.l15_certified_screen.trials import away_from_the_origin, doubts_given_to, survive
from lessons.lab.gpu import EmulatedGpu
from lessons.lab.runs import run
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import EXACT_ASSIGN, Case

CASES = (Case(1, 1, 1), Case(33, 11, 67), Case(131, 2, 5, "ties"), Case(9, 3, 5, "far"))
HALF_ULP = 2.0**-11  # of a float16 between 1 and 2


@claim(
    "the tensor cores' screen proves most labels",
    hint="`moved` should be a small number: the two errors, and nothing else.",
)
def few_doubts(work: ModuleType) -> str:
    case, gpu = Case(64, 8, 64), EmulatedGpu()
    done = run(work.assign, EXACT_ASSIGN.pose(case), gpu)
    n_doubts, n_hard = (doubts_given_to(kernel, gpu, done) for kernel in ("recheck", "settle"))
    require(n_doubts <= 8, f"At {case}, {n_doubts} points are screened again in float32.")
    return f"{case}: {n_doubts} points go on to float32, and {n_hard} to float64"


@claim(
    "labels are still exact where rounding to float16 changes the winner",
    hint="Rounding can move each distance by both errors, and the two distances in opposite ways.",
)
def rounding_is_covered(work: ModuleType) -> str:
    down, up = 1 + 0.98 * HALF_ULP, 1 + 1.02 * HALF_ULP
    survive(work, "centers that round the wrong way", [[0, 0]], [[down, down], [-up, 1.0]])
    # These centers are exact in float16, and the points lie on the line midway between them.
    along = np.linspace(-1, 1, 32)[:, None]
    points = [0.25, 0.75] + along * [1, 1.5]
    survive(work, "points that round the wrong way", points, [[1.0, 0.25], [-0.5, 1.25]])
    survive(work, "values that float16 cannot hold", [[1e5], [6e4]], [[1.0], [7e4], [1e5]])
    return "It survives rounded centers, rounded points and overflow."


@claim("the PTX has mma instructions, for a T4 too", hint="Use `mma_k8`, which needs only sm_75.")
def mma_in_the_ptx(work: ModuleType) -> str:
    done = run(work.assign, EXACT_ASSIGN.pose(CASES[0]), EmulatedGpu())
    done.launches = [launch for launch in done.launches if launch.name == "half_screen"]
    code = done.ptx((7, 5))["half_screen"]
    count = code.count("mma.sync.aligned.m16n8k8")
    require(count, "The PTX of half_screen has no mma.sync.aligned.m16n8k8.")
    require("m16n8k16" not in code, "m16n8k16 needs sm_80, which a T4 is not.")
    require("ld.local" not in code, "A local array is indexed by a variable, so it left registers.")
    return f"half_screen has {count} of mma.sync.aligned.m16n8k8"


LESSON = Lesson(
    __file__,
    title="Tensor cores, and the shipped kernel",
    summary="A warp multiplies matrices in float16, and the labels stay exact.",
    stages=[Stage("tensor cores", EXACT_ASSIGN, "assign", CASES, tensor_cores=True)],
    claims=[few_doubts, rounding_is_covered, mma_in_the_ptx],
    builds_on=15,
    experiments={"float16 screen, moved": away_from_the_origin},
    hints=[
        "One `mma_k8` takes two words of points, `xs[i]` and `xs[i + 1]` for i = 0 or 2, and one "
        "word of centers, `cs[j]`. Its four sums go in and come back in the same order.",
        "With `at = first + 2 * j`, the four sums are `dots[i, at]`, `dots[i, at + 1]`, "
        "`dots[i + 1, at]` and `dots[i + 1, at + 1]`.",
        "In `center_of`, the column is `2 * j + e`. The formula holds for the second band too, "
        "where j runs from 4 to 7.",
        "Each distance may have changed by `point_error + center_error`. Give the winner that much "
        "more and its rivals that much less, and ask whether it is still strictly nearer.",
    ],
    mistakes=[
        Mistake(
            "the two words of points swapped",
            {"mma_k8(xs[i], xs[i + 1],": "mma_k8(xs[i + 1], xs[i],"},
            symptom="but center|no center's index",
        ),
        Mistake(
            "each step starts from zero",
            {"cs[j], c0, c1, c2, c3)": "cs[j], float32(0), float32(0), float32(0), float32(0))"},
            symptom="but center",
        ),
        Mistake(
            "a lane's columns taken for adjacent centers",
            {"8 * (column // 2) + 2 * quad + column % 2": "N_DOTS * quad + column"},
            symptom="but center",
        ),
        Mistake(
            "the rounding of the centers left out",
            {"moved = point_error + center_error": "moved = point_error"},
            symptom="centers that round the wrong way",
        ),
        Mistake(
            "the rounding of the point left out",
            {"moved = point_error + center_error": "moved = center_error"},
            symptom="points that round the wrong way",
        ),
        Mistake(
            "everything is left to float32",
            {"return near + moved < far - moved": "return False"},
            symptom="64 points are screened again",
        ),
    ],
)
