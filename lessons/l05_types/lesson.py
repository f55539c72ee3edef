"""What lesson 5 grades."""

import re
from collections import Counter
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import numpy as np
from numba import float32, int32

from flashkm_numba.gpu.compat import HAS_COMPILER, cuda
from flashkm_numba.interface import Array
from lessons.l05_types.inference import types_by_line
from lessons.lab.device import RealGpu
from lessons.lab.runs import measure
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import (
    ROUNDOFF,
    Case,
    Problem,
    Task,
    WrongAnswer,
    expect_array,
    make_centers,
    make_labels,
    make_points,
)


def _require_close(name: str, got: Any, wanted: Array, roundings: int) -> None:
    expect_array(name, got, wanted.shape, "f")
    for at in np.argwhere(~(abs(got - wanted) <= roundings * ROUNDOFF * abs(wanted)))[:1]:
        index = tuple(at)
        raise WrongAnswer(f"{name}{at.tolist()} is {got[index]:.7g}, not {wanted[index]:.7g}.")


def _pose(case: Case) -> Problem:
    labels, centers = make_labels(case), make_centers(case)
    sums = np.zeros_like(centers)
    np.add.at(sums, labels, make_points(case))
    counts = np.bincount(labels, minlength=case.n_clusters).astype(np.int32)
    means = np.where(counts[:, None] > 0, sums / np.maximum(counts, 1)[:, None], centers)

    def verify(moved: Any = None, shifts: Any = None, *_: Any) -> None:
        _require_close("moved", moved, means, 3)
        lengths = np.linalg.norm(moved.astype(np.float64) - centers, axis=1)
        _require_close("shifts", shifts, lengths, case.n_features + 4)

    return Problem((sums, counts, centers), verify)


# K x D numbers take about as long as a launch does, so there is nothing here for the bench.
MOVE = Task(
    ladder="move",
    exactness="means and shifts up to float32 rounding",
    pose=_pose,
    cases=(Case(1, 1, 1), Case(19, 2, 3, "ties"), Case(40, 37, 5, "far"), Case(150, 3, 131)),
    count_case=Case(64, 8, 8),
    bench_cases=(),
    flops=lambda case: 4 * case.n_clusters * case.n_features,
    traffic=lambda case: 12 * case.n_clusters * case.n_features,
)


@claim(
    "Numba infers no float64 on any line",
    hint="A Python float is a float64, and so is a float32 combined with an integer. Wrap the "
    "literal or the integer in `float32(...)`, not the result.",
)
def no_line_is_wide(work: ModuleType) -> str:
    for function, arguments in (work.mean, (float32, int32)), (work.distance, [float32[::1]] * 2):
        for (number, text), names in types_by_line(function, arguments).items():
            require("float64" not in names, f"Line {number} holds a float64: {text}")
    return "`mean` and `distance` stay in float32."


@lru_cache(maxsize=1)
def _instructions(work: ModuleType) -> dict[str, Counter[str]]:
    code = measure(work.move_centers, MOVE, Case(5, 4, 3)).ptx((7, 5))
    opcode = re.compile(r"^\s+(?:@!?%p\d+\s+)?([a-z]\w*(?:\.\w+)+)\s", re.MULTILINE)
    return {name: Counter(opcode.findall(ptx)) for name, ptx in code.items()}


def _require_none(work: ModuleType, pattern: str) -> Counter[str]:
    for name, counts in _instructions(work).items():
        found = [f"{n} {opcode}" for opcode, n in counts.items() if re.search(pattern, opcode)]
        require(not found, f"The PTX of `{name}` has {', '.join(found)}.")
    return sum(_instructions(work).values(), Counter[str]())


@claim(
    "no f64 is left in the PTX",
    hint="`cvt.f64.f32` marks the place where a float32 met something wider. Cast that thing.",
)
def no_f64(work: ModuleType) -> str:
    counts = _require_none(work, "f64")
    return "Floating point: " + ", ".join(sorted(name for name in counts if "f32" in name))


@claim(
    "no 64-bit division is left in the PTX",
    hint="Cast both operands to `uint32` before `//` and `%`. Casting the result is too late.",
)
def no_wide_division(work: ModuleType) -> str:
    counts = _require_none(work, r"^(div|rem)\.[su]64")
    return "Division: " + ", ".join(sorted(name for name in counts if name[:3] in ("div", "rem")))


@cuda.jit
def decay_wide(values: Array, n_steps: int) -> None:
    value = values[cuda.grid(1)]
    for _ in range(n_steps):
        value = value * 0.75 + 0.125
    values[cuda.grid(1)] = value


@cuda.jit
def decay_cast_late(values: Array, n_steps: int) -> None:
    value = values[cuda.grid(1)]
    for _ in range(n_steps):
        value = float32(value * 0.75 + 0.125)
    values[cuda.grid(1)] = value


@cuda.jit
def decay_narrow(values: Array, n_steps: int) -> None:
    value = values[cuda.grid(1)]
    for _ in range(n_steps):
        value = value * float32(0.75) + float32(0.125)
    values[cuda.grid(1)] = value


def bare_literals(gpu: RealGpu, _: ModuleType) -> dict[str, float]:
    """One multiply-add in a long loop, written in three ways."""
    values, times = gpu.zeros(1 << 20, "float32"), {}
    kernels = {
        "literals cast (ms)": decay_narrow,
        "bare literals (ms)": decay_wide,
        "result cast (ms)": decay_cast_late,
    }
    for name, kernel in kernels.items():
        step = partial(gpu.launch, kernel, len(values) // 256, 256, values, 4096)
        step()
        times[name] = gpu.time(step)[0]
    return times


# Only the PTX shows this one.
_CAST_TOO_LATE = Mistake(
    "the indices are cast after the division",
    {
        "uint32(index) // uint32(width), uint32(index) % uint32(width)": (
            "uint32(index // width), uint32(index % width)"
        )
    },
    symptom=r"div\.[su]64",
)

LESSON = Lesson(
    __file__,
    title="Floats, and the types you did not ask for",
    summary="What float32 can hold, where Numba widens it in silence, and how to read the PTX.",
    stages=[Stage("move centers", MOVE, "move_centers")],
    claims=[no_line_is_wide, no_f64, no_wide_division],
    experiments={"bare literals": bare_literals},
    hints=[
        "The starter's answers are right already. Look at each operator, and ask what types meet "
        "there.",
        "A float32 over an int32 is a float64. Make the count a float32 first.",
        "`distance` widens twice: where `total` starts, and in the exponent `0.5`. `math.sqrt` "
        "keeps the type that it is given, and a whole exponent such as `** 2` does too.",
        "Cast `index` and `width` to `uint32` before you divide them.",
    ],
    mistakes=[
        Mistake(
            "the quotient is cast, not the count",
            {"total / float32(count)": "float32(total / count)"},
            symptom=r"holds a float64: return float32\(total / count",
            hint="The division is over before this cast happens. Cast what goes into it.",
        ),
        Mistake(
            "the sum starts from 0.0",
            {"total = float32(0)": "total = 0.0"},
            symptom="holds a float64: total = 0.0",
        ),
        Mistake(
            "the sum starts from 0",
            {"total = float32(0)": "total = 0"},
            symptom="holds a float64: total = 0$",
            hint="A variable has one type, and to hold an int64 and a float32 it takes float64.",
        ),
        Mistake(
            "the root as a power",
            {"math.sqrt(total)": "total**0.5"},
            symptom=r"holds a float64: return total\*\*0.5",
        ),
        Mistake(
            "the root forgotten",
            {"math.sqrt(total)": "total"},
            symptom=r"shifts\[\d+\] is",
        ),
        *([_CAST_TOO_LATE] if HAS_COMPILER else []),
    ],
)
