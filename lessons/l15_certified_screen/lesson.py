"""What lesson 15 grades."""

from types import ModuleType

import numpy as np

from lessons.l15_certified_screen.trials import (
    away_from_the_origin,
    doubts_given_to,
    queued,
    rounding_trap,
    survive,
)
from lessons.lab.gpu import EmulatedGpu
from lessons.lab.runs import run
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import EXACT_ASSIGN, Case, make_centers, make_points
from reference import oracle

CASES = (Case(1, 1, 1), Case(70, 3, 9), Case(12, 2, 67, "ties"), Case(20, 9, 12, "far"))


@claim(
    "far from the origin wrong labels appear, and every one of them is doubted",
    hint="The error of a score grows with the lengths of the vectors, not with their distance.",
)
def wrong_labels_vanish(work: ModuleType) -> str:
    case, gpu = Case(64, 8, 32, "far"), EmulatedGpu()
    points, centers = make_points(case), make_centers(case)
    packed = work.as_packed(gpu, gpu.to_device(centers))
    labels, doubts = work.screen_points(gpu, gpu.to_device(points), packed)
    truth = oracle.squared_distances(points, centers).argmin(axis=1)
    wrong = np.flatnonzero(gpu.to_host(labels) != truth)
    require(len(wrong), "The screen makes no mistake here, so it is not the dot-product form.")
    missed = np.setdiff1d(wrong, queued(gpu, doubts))
    require(not len(missed), f"Points {missed.tolist()} are certified with a wrong label.")
    return f"{case}: the screen gets {len(wrong)} labels wrong, and certifies none of those"


@claim(
    "near the origin almost every label is certified",
    hint="A bound that doubts everything is true but useless. Is ROUNDOFF in it?",
)
def few_doubts(work: ModuleType) -> str:
    case, gpu = Case(64, 8, 32), EmulatedGpu()
    n_doubts = doubts_given_to("settle", gpu, run(work.assign, EXACT_ASSIGN.pose(case), gpu))
    require(n_doubts <= 2, f"At {case}, {n_doubts} points are settled in float64.")
    return f"{case}: {n_doubts} points are settled in float64"


@claim(
    "the labels are exact on inputs made to fool float32",
    hint="Check the bound term by term against the text, and what it does with NaN and infinity.",
)
def nothing_fools_it(work: ModuleType) -> str:
    survive(work, "rounding errors that all lean one way", *rounding_trap(24))
    survive(work, "differences that float32 cannot hold", [[1]], [[-(2.0**-30)], [2.0**-30]])
    survive(work, "scores that overflow", [[2e21]], [[-1e21], [1e21], [2e21]])
    tiny = (2.6 * 2.0**-149) ** 0.5  # its square is between two of the smallest floats
    survive(work, "scores that underflow", [[tiny]], [[tiny], [0.97 * tiny]])
    return "It survives one-sided rounding, tiny differences, overflow and underflow."


LESSON = Lesson(
    __file__,
    title="The dot-product trick, and a proof for each label",
    summary="Half the arithmetic, wrong labels, and a certificate that makes the answer exact.",
    stages=[Stage("certified screen", EXACT_ASSIGN, "assign", CASES)],
    claims=[wrong_labels_vanish, few_doubts, nothing_fools_it],
    builds_on=10,
    experiments={"float32 screen, moved": away_from_the_origin},
    hints=[
        "In `track`, the loser of `best` against `score` competes for second place with the old "
        "runner-up. Work that out before you change `best`.",
        "One score is off by at most `(n_features + 2) * ROUNDOFF * (length + longest)**2 / 2`. "
        "Multiply by SAFETY, and wrap each constant in `float32(...)`.",
        "The winner's score may be too low and the runner-up's too high, so the gap must exceed "
        "twice the error, plus TINY. Write `gap > margin`, which is False for NaN.",
        "`float64(x - c)` subtracts in float32 and widens the rounded result. Widen first.",
    ],
    mistakes=[
        Mistake(
            "the screen is trusted",
            {"gap > float32(2) * error + float32(TINY)": "gap > 0"},
            symptom="but center",
        ),
        Mistake(
            "a fixed tolerance",
            {"gap > float32(2) * error + float32(TINY)": "gap > float32(1e-3)"},
            symptom=r"but center.*\(far\)",
            hint="A wrong label was certified. The margin must grow with the vectors' lengths.",
        ),
        Mistake(
            "a beaten best is forgotten",
            {"max(best, score))": "runner_up if score < best else score)"},
            symptom="but center|certified with a wrong label",
        ),
        Mistake(
            "a bound that ignores D",
            {" * float32(n_features + 2)": ""},
            symptom="all lean one way",
            hint="Each of the D additions rounds, and the errors need not cancel.",
        ),
        Mistake(
            "everything is settled",
            {"gap > float32(2) * error + float32(TINY)": "False"},
            symptom="64 points are settled",
        ),
        Mistake(
            "the difference taken in float32",
            {"float64(x) - float64(c)": "float64(x - c)"},
            symptom="differences that float32 cannot hold",
            hint="Widen x and c before you subtract.",
        ),
        Mistake(
            "NaN passes for certain",
            {"return gap > float32(2) * error": "return not gap <= float32(2) * error"},
            symptom="scores that overflow",
            hint="Every comparison with NaN is False. Let False mean doubt.",
        ),
        Mistake(
            "no allowance for underflow",
            {" + float32(TINY)": ""},
            symptom="scores that underflow",
            hint="Among the smallest floats, errors are absolute and not relative. Add TINY.",
        ),
    ],
)
