"""What lesson 18 grades."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from lessons.l18_streams.machine import ENGINES, Costs, Machine, Model, Real, Span, busy, duration
from lessons.lab.device import RealGpu, has_gpu
from lessons.lab.spec import Lesson, Mistake, Skipped, claim, require
from lessons.lab.tasks import ASSIGN, Case, WrongAnswer

N_CHUNKS = 8
CHUNK_ROWS = 2**19  # with 32 features, 64 MB
TRIAL_CLUSTERS = 16


def trace(pipeline: Callable[..., Any], machine: Machine, case: Case, rows: int) -> list[Span]:
    """Run a pipeline with chunks of `rows` rows, check its labels, and give its timeline."""
    problem = ASSIGN.pose(case)
    points, centers = problem.inputs
    try:
        problem.verify(pipeline(machine, points, centers, rows))
    except WrongAnswer as error:
        raise WrongAnswer(f"{error}\nAt {case}, in chunks of {rows}.") from error
    return machine.timeline()


@claim(
    "the labels are right for any size of chunk, and no step can overtake one that it needs",
    hint="Each buffer is written by one step and read by the next. Both orders need an event.",
)
def right_and_free_of_hazards(work: ModuleType) -> str:
    trials = (
        (Case(1, 1, 1), 1),
        (Case(3, 1, 2), 1),
        (Case(19, 2, 11, "ties"), 4),
        (Case(5, 9, 3), 8),
    )
    for case, rows in trials:
        trace(work.assign_overlapped, Model(), case, rows)
    return "One chunk, many, a short last one, and one longer than the data."


@claim(
    "memory holds two chunks on each side, however many go through",
    hint="Use the two slots in turn, and allocate nothing in the loop.",
)
def memory_is_bounded(work: ModuleType) -> str:
    case, rows, model = Case(48, 8, 2), 4, Model()
    trace(work.assign_overlapped, model, case, rows)
    chunk, others = 4 * rows * case.n_features, 4 * (case.n_clusters * case.n_features + 48)
    for side, pinned, most in ("Pinned", True, 2 * chunk), ("GPU", False, 2 * chunk + others):
        used = sum(buffer.whole.nbytes for buffer in model.buffers if buffer.pinned == pinned)
        require(used <= most, f"{side} memory holds {used:,} bytes, where {most:,} would do.")
    return "12 chunks go through two pinned buffers and two on the GPU."


@claim(
    "copies hide behind compute: once it has started, the slowest engine never waits",
    hint="Who waits for more than it needs? The host needs only its pinned buffer back.",
)
def the_slowest_engine_never_waits(work: ModuleType) -> str:
    evidence = []
    for costs in Costs(2, 1, 4), Costs(1, 4, 2), Costs(4, 2, 1), Costs(1, 1, 1):
        timeline = trace(work.assign_overlapped, Model(costs), Case(N_CHUNKS, 1, 2), 1)
        took, least = duration(timeline), sum(costs) + (N_CHUNKS - 1) * max(costs)
        summary = f"With {costs}, {N_CHUNKS} chunks take {took}"
        require(took <= least, f"{summary}, where {least} would do.")
        evidence.append(f"{summary}; in turns, {N_CHUNKS * sum(costs)}.")
    return "\n".join(evidence)


@claim(
    "the pipeline gives the right labels on real streams",
    hint="Use only the calls that the lesson's table lists.",
)
def right_on_a_gpu(work: ModuleType) -> str:
    if not has_gpu():
        raise Skipped("it needs a GPU")
    case = Case(200_003, 16, 32)
    trace(work.assign_overlapped, Real(), case, 30_000)
    return f"{case}, in 7 chunks."


def overlap(gpu: RealGpu, solution: ModuleType) -> dict[str, float]:
    """Both pipelines, with one center, and with as many as make the kernel the slowest step.

    The second overlapped run is kept step by step, for the lesson to draw.
    """

    def timed(pipeline: Callable[..., Any], n_clusters: int) -> list[Span]:
        case = Case(N_CHUNKS * CHUNK_ROWS, 32, n_clusters)
        # The host's steps suffer from whatever else it does, so take the best of a few runs.
        return min((trace(pipeline, Real(), case, CHUNK_ROWS) for _ in range(3)), key=duration)

    trial = timed(solution.assign_in_turns, TRIAL_CLUSTERS)
    fill, upload, kernel = (busy(trial, engine) for engine in ENGINES)
    n_clusters = max(2, round(TRIAL_CLUSTERS * 1.5 * max(fill, upload) / kernel))

    points = ASSIGN.pose(Case(N_CHUNKS * CHUNK_ROWS, 32, 1)).inputs[0]
    machine, pageable = Real(), gpu.empty(points.shape, "float32")
    machine.stream().upload(pageable.raw, points)
    megabytes = points.nbytes / 1e6
    numbers = {
        "upload from NumPy (GB/s)": megabytes / duration(machine.timeline()),
        "upload from pinned (GB/s)": megabytes / upload,
        "fill (GB/s)": megabytes / fill,
    }
    for k in 1, n_clusters:
        timeline = timed(solution.assign_overlapped, k)
        numbers[f"K={k}: in turns (ms)"] = duration(timed(solution.assign_in_turns, k))
        numbers[f"K={k}: overlapped (ms)"] = duration(timeline)
        numbers[f"K={k}: its busiest engine (ms)"] = max(busy(timeline, e) for e in ENGINES)
    for engine in ENGINES:
        for i, span in enumerate(span for span in timeline if span.engine == engine):
            numbers[f"{engine} {i} starts (ms)"] = span.start
            numbers[f"{engine} {i} ends (ms)"] = span.end
    return numbers


_HOST_WAITS = "        uploaded[slot].synchronize()\n"
_DONE = "        computed[slot] = computing.record()\n"

LESSON = Lesson(
    __file__,
    title="Beyond memory: chunks, pinned buffers and streams",
    summary="Stream the points through the GPU, and hide the copies behind the kernels.",
    claims=[
        right_and_free_of_hazards,
        memory_is_bounded,
        the_slowest_engine_never_waits,
        right_on_a_gpu,
    ],
    experiments={"overlap": overlap},
    hints=[
        "Start from the three steps of `assign_in_turns`, with no waits at all, and let the check "
        "name the hazards one by one.",
        "After the upload, set `uploaded[slot] = copying.record()`; after the kernel, do likewise "
        "for `computed[slot]`. Until then, each still holds the event from two chunks ago.",
        "A stream waits with `stream.wait(event)`, which costs the host nothing. The fill is the "
        "host's own work, so there the host must wait, with `event.synchronize()`.",
        "The fill needs this slot's last upload to be over; the upload, this slot's last kernel; "
        "and the kernel, the upload just queued.",
    ],
    mistakes=[
        Mistake(
            "the kernel does not wait for its upload",
            {"        computing.wait(uploaded[slot])\n": ""},
            symptom=r"kernel \d+ may read",
            hint="Different streams have no order. Record an event after the upload, and have the "
            "kernel's stream wait for it.",
        ),
        Mistake(
            "the upload does not wait for the slot's last kernel",
            {"        copying.wait(computed[slot])\n": ""},
            symptom=r"upload \d+ may overwrite",
            hint="The GPU buffer is free only once the kernel from two chunks ago has finished.",
        ),
        Mistake(
            "the host refills a buffer that is still being sent",
            {_HOST_WAITS: "        copying.wait(uploaded[slot])\n"},
            symptom=r"fill \d+ may overwrite",
            hint="`upload` only queues the copy, and `stream.wait` does not hold the host back. "
            "Use `event.synchronize()`.",
        ),
        Mistake(
            "safe, by waiting for everything",
            {_DONE: _DONE + "        computing.synchronize()\n"},
            symptom="chunks take",
        ),
        Mistake(
            "the host waits for the kernel, not for the upload",
            {_HOST_WAITS: "        computed[slot].synchronize()\n"},
            symptom="chunks take",
        ),
        Mistake(
            "one stream for both",
            {"machine.stream(), machine.stream()": "[machine.stream()] * 2"},
            symptom="chunks take",
        ),
        Mistake(
            "uploads straight from the NumPy array",
            {"        machine.fill(staging, rows)\n": "", "(chunk, staging)": "(chunk, rows)"},
            symptom="chunks take",
        ),
        Mistake(
            "a new buffer for each chunk",
            {"chunks[slot][:n]": 'machine.empty((n, n_features), "float32")'},
            symptom="GPU memory holds",
        ),
    ],
)
