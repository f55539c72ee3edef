"""What lesson 4 grades."""

from math import isclose
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from lessons.l02_distance_matrix import solution as matrix
from lessons.l03_scatter_atomics import solution as scatter
from lessons.l04_measuring import probes
from lessons.l04_measuring.toy import LAUNCH_MS, ToyGpu
from lessons.lab.results import Results, recorded, table
from lessons.lab.runs import measure
from lessons.lab.spec import Lesson, Mistake, Skipped, claim, require
from lessons.lab.tasks import ASSIGN, UPDATE, Case, make_labels

TOLERANCE = 3


@claim(
    "the stopwatch reads the kernel's time: not the compiler's, the queue's or a hiccup's",
    hint="Launch once untimed. Then, each time: record, launch, record, wait. Take the median.",
)
def the_stopwatch_is_true(work: ModuleType) -> str:
    for kernel_ms, repeats in (2.0, 1), (2.0, 3), (7.0, 5):
        gpu = ToyGpu(kernel_ms)
        reading = work.time_ms(gpu.launch, gpu.event, repeats)
        require(reading is not None, "`time_ms` returned nothing.")
        require(
            abs(reading - kernel_ms) <= 2 * LAUNCH_MS,
            f"With repeats={repeats}, a kernel of {kernel_ms} ms is timed at {reading:.2f} ms.",
        )
    return f"A kernel of {kernel_ms} ms on the toy GPU reads {reading:.2f} ms."


@claim(
    "the model counts what the emulator counts",
    hint="At each feature, a warp of `fill_distances` touches 1 line of points and 32 of centers.",
)
def the_counts_are_right(work: ModuleType) -> str:
    evidence = []
    for case in Case(8, 32, 64), Case(32, 32, 32):
        n, d, k = case[:3]
        model, total = work.matrix_work(n, d, k), measure(matrix.assign, ASSIGN, case).report.total
        require(model is not None, "`matrix_work` returned nothing.")
        # Rows of 128 bytes or more put each sector that these loads touch in a line of its own.
        lines, moved = total.global_load_sectors, ASSIGN.traffic(case) + 8 * n * k
        for name, wanted in ("cache_lines", lines), ("memory_bytes", moved):
            got = getattr(model, name)
            require(
                isclose(got, wanted, rel_tol=0.07),
                f"At {case} your {name} is {got:,.0f}, but should be about {wanted:,}.",
            )
        require(2 <= model.flops / (n * d * k) <= 4, "Count 2 flops for each feature of each pair.")
        require(model.atomics == model.queue == 0, "Lesson 2 makes no atomics.")
        evidence.append(f"{case}: {model.cache_lines:,.0f} lines modeled, {lines:,} counted")
    case = Case(64, 32, 4, "skewed")
    report = measure(scatter.update, UPDATE, case).report
    model = work.scatter_work(*case[:2], np.bincount(make_labels(case)).max())
    counted = report.total.global_atomics, max(report.pileups.values())
    require(
        (model.atomics, model.queue) == counted,
        f"At {case} lesson 3 makes {counted[0]:,} atomics, in queues of up to {counted[1]}.",
    )
    return "\n".join(evidence)


@claim(
    "the slowest part decides the time",
    hint="Divide each amount by its rate, take the largest, and turn seconds into milliseconds.",
)
def the_slowest_part_decides(work: ModuleType) -> str:
    per_second = work.Work(1000.0, 200.0, 50.0, 40.0, 2.0)
    for name in work.Work._fields:
        job = per_second._replace(**{name: 3 * getattr(per_second, name)})
        got = work.predict(job, per_second)
        require(
            isinstance(got, tuple) and isclose(got[0], 3000) and got[1] == name,
            f"If {name} needs 3 s and each other part 1 s, `predict` should give "
            f"{(3000.0, name)}, not {got}.",
        )
    return "Each of the five was named when it was the slowest."


class Forecast(NamedTuple):
    """The model's word on one recorded time."""

    stage: str
    roofline_ms: float
    model_ms: float
    limit: str
    measured_ms: float


def recorded_rates(work: ModuleType, record: Results) -> Any:
    """The card's rates as a `Work`, or None if its probes were not run."""
    for timing in record.timings:
        if set(probes.RATES) <= set(timing.numbers):
            units = zip(probes.RATES, (1e9, 1e9, 1e9, 1e6), strict=True)
            measured = (timing.numbers[name] * unit for name, unit in units)
            return work.Work(record.card.float32_flops, *measured)
    return None


def forecasts(work: ModuleType, record: Results | None) -> list[Forecast]:
    """Predict the recorded times of lessons 2 and 3, from the probes' rates alone."""
    if record is None or (per_second := recorded_rates(work, record)) is None:
        return []
    rows = []
    for timing in record.timings:
        if timing.lesson in (2, 3) and (case := timing.case) and timing.ms:
            if timing.lesson == 2:
                job = work.matrix_work(*case[:3])
            else:
                job = work.scatter_work(*case[:2], int(np.bincount(make_labels(case)).max()))
            name = f"{timing.label}, K={case.n_clusters:,} {case.data}"
            model_ms, limit = work.predict(job, per_second)
            rows.append(Forecast(name, timing.floor_ms(record.card), model_ms, limit, timing.ms))
    return rows


def forecast_table(rows: list[Forecast]) -> str:
    header = ["stage", "roofline ms", "model ms", "limit", "recorded ms"]
    return table(header, [[x if isinstance(x, str) else f"{x:,.2f}" for x in row] for row in rows])


@claim(
    f"the model predicts the recorded times of lessons 2 and 3 within a factor of {TOLERANCE}",
    hint="Compare your `Work` for that stage with the emulator's counts at a small size.",
)
def the_model_predicts(work: ModuleType) -> str:
    rows = forecasts(work, recorded())
    if not rows:
        raise Skipped("the course's record has no times for them")
    for row in rows:
        require(
            1 / TOLERANCE <= row.measured_ms / row.model_ms <= TOLERANCE,
            f"{row.stage} is modeled at {row.model_ms:.3g} ms, but took {row.measured_ms:.3g} ms.",
        )
    return forecast_table(rows)


LESSON = Lesson(
    __file__,
    title="Measuring, and knowing what to expect",
    summary="Events, the roofline, a model that names the bottleneck, and life without a profiler.",
    claims=[
        the_stopwatch_is_true,
        the_counts_are_right,
        the_slowest_part_decides,
        the_model_predicts,
    ],
    experiments={
        "five stopwatches": probes.stopwatches,
        "rates": probes.rates,
        "launch cost": probes.launch_cost,
    },
    hints=[
        "An event is a marker in the GPU's queue. Put one on each side of the launch, and "
        "`synchronize()` the second before you call `start.elapsed_time(stop)`.",
        "`fill_distances` has N x K / 32 warps, and each goes D times round its loop. How many "
        "rows of `points` does one trip touch, and how many of `centers`?",
        "Memory sees the points, the centers and the labels once, and the matrix twice: 4 bytes a "
        "number.",
        "`zip(work, per_second)` pairs each amount with its rate. Parts that overlap take as long "
        "as the slowest.",
    ],
    mistakes=[
        Mistake(
            "no warm-up",
            {"    launch()\n    times = []": "    times = []"},
            symptom="repeats=1, .* at 502",
            hint="The first launch compiles the kernel. Make it before you start timing.",
        ),
        Mistake(
            "no wait for the second event",
            {"        stop.synchronize()\n": ""},
            symptom="NOT_READY",
            hint="The host is ahead of the GPU. Wait for the second event before you read it.",
        ),
        Mistake(
            "the mean of the times",
            {"median(times)": "sum(times) / repeats"},
            symptom=r"repeats=3, .* at 12\.",
            hint="One of the launches was held up. Which average ignores an outlier?",
        ),
        Mistake(
            "a line for each load, whatever it touches",
            {"(1 + 32)": "2"},
            symptom="your cache_lines",
        ),
        Mistake(
            "the matrix left out",
            {" + 2 * n_pairs),": "),"},
            symptom="your memory_bytes",
            hint="Count the points, centers and labels once, and the matrix both out and back.",
        ),
        Mistake(
            "the times added up",
            {
                "max(zip(times, Work._fields, strict=True))": (
                    "sum(times), Work._fields[times.index(max(times))]"
                )
            },
            symptom=r"not \(7000",
        ),
        Mistake(
            "the roofline alone",
            {"zip(times, Work._fields, strict=True)": "zip(times[:2], Work._fields)"},
            symptom="If cache_lines needs",
        ),
    ],
)
