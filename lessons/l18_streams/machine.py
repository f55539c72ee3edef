"""Streams, events and pinned memory: a model that finds hazards, and the real thing.

Both offer the same calls, so one pipeline runs on either, and both give its timeline.
"""

import os
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from flashkm_numba.gpu.compat import cuda
from lessons.lab import emulator
from lessons.lab.tasks import WrongAnswer

ENGINES = ("fill", "upload", "kernel")
FILL_THREADS = min(8, os.cpu_count() or 1)


class Span(NamedTuple):
    """One step of a pipeline on the time axis."""

    engine: str
    start: float
    end: float


class Costs(NamedTuple):
    """The model's time for one row, on each engine."""

    fill: float = 2
    upload: float = 1
    kernel: float = 3


class Hazard(WrongAnswer):
    """Two steps use the same memory, one of them writes it, and nothing puts them in order."""


@dataclass(frozen=True)
class Buffer:
    """Some rows of one allocation in the model."""

    name: str
    pinned: bool
    whole: NDArray[Any]
    rows: range

    @property
    def raw(self) -> NDArray[Any]:
        return self.whole[self.rows.start : self.rows.stop]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> "Buffer":
        return replace(self, rows=self.rows[rows])

    def overlaps(self, other: "Buffer") -> bool:
        return self.whole is other.whole and not set(self.rows).isdisjoint(other.rows)


class Moment(NamedTuple):
    """A place in a queue: when it is reached, and which steps are *sure* to be over by then."""

    time: float = 0
    done: frozenset[int] = frozenset()

    def join(self, other: "Moment") -> "Moment":
        return Moment(max(self.time, other.time), self.done | other.done)


class Step(NamedTuple):
    name: str
    span: Span
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]


@dataclass
class ModelEvent:
    machine: "Model"
    moment: Moment

    def synchronize(self) -> None:
        """Make the host wait for the event."""
        self.machine.host = self.machine.host.join(self.moment)


@dataclass
class ModelStream:
    machine: "Model"
    tail: Moment

    def upload(self, target: Buffer, source: Buffer | NDArray[Any]) -> None:
        """Queue a copy to the GPU. From memory that is not pinned, the host waits for it."""
        if not isinstance(source, Buffer):
            staging = Buffer("the driver's buffer", True, np.empty_like(source), range(len(source)))
            self.machine.fill(staging, source)
            self.upload(target, staging)
            return self.synchronize()
        if target.pinned or not source.pinned or len(target) != len(source):
            raise WrongAnswer(
                f"An upload goes from pinned rows to as many rows on the GPU, not from "
                f"{len(source)} of {source.name} to {len(target)} of {target.name}."
            )
        self.tail = self.machine.schedule("upload", self.tail, [source], [target])
        target.raw[...] = source.raw

    def launch(self, kernel: Any, grid: int, block: int, *args: Buffer) -> None:
        """Queue a kernel, which reads all its arguments but the last, and writes that."""
        for buffer in args:
            if buffer.pinned:
                raise WrongAnswer(f"The kernel was given {buffer.name}, which is on the host.")
        self.tail = self.machine.schedule("kernel", self.tail, args[:-1], args[-1:])
        emulator.launch(kernel, grid, block, *(buffer.raw for buffer in args))

    def record(self) -> ModelEvent:
        """An event that happens when all that is queued here so far has finished."""
        return ModelEvent(self.machine, self.tail.join(self.machine.host))

    def wait(self, event: ModelEvent) -> None:
        """Hold back what is queued here from now on, until the event. The host goes on."""
        self.tail = self.tail.join(event.moment)

    def synchronize(self) -> None:
        """Make the host wait until this stream is empty."""
        self.record().synchronize()


class Model:
    """A host, a link and a GPU, each of which does one step at a time.

    Hazards are found from the order that streams and events guarantee, never from the times, so
    a pipeline that works only while one engine happens to be the quicker fails here.
    """

    def __init__(self, costs: Costs | None = None) -> None:
        self.costs = costs or Costs()
        self.host = Moment()
        self.steps: list[Step] = []
        self.buffers: list[Buffer] = []

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        """Host memory that the GPU can copy from by itself."""
        return self._allocate(np.full(shape, -1, dtype), pinned=True)

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Buffer:
        """GPU memory."""
        return self._allocate(np.full(shape, -1, dtype), pinned=False)

    def to_device(self, array: NDArray[Any]) -> Buffer:
        return self._allocate(array.copy(), pinned=False)

    def to_host(self, buffer: Buffer) -> NDArray[Any]:
        """Wait for all streams, and copy the buffer back."""
        self.host = Moment(duration(self.timeline()), frozenset(range(len(self.steps))))
        return buffer.raw.copy()

    def stream(self) -> ModelStream:
        return ModelStream(self, Moment())

    def fill(self, target: Buffer, rows: NDArray[Any]) -> None:
        """Copy rows into pinned memory. This is the host's own work, so it returns when done."""
        if not target.pinned or len(target) != len(rows):
            raise WrongAnswer(f"{len(rows)} rows cannot fill {len(target)} of {target.name}.")
        self.host = self.schedule("fill", self.host, [], [target])
        target.raw[...] = rows

    def timeline(self) -> list[Span]:
        return [step.span for step in self.steps]

    def schedule(
        self, engine: str, after: Moment, reads: Sequence[Buffer], writes: Sequence[Buffer]
    ) -> Moment:
        """Start a step once it is issued, its queue has reached it and its engine is free."""
        after = after.join(self.host)
        earlier = [span for span in self.timeline() if span.engine == engine]
        start = max([after.time, *(span.end for span in earlier)])
        end = start + getattr(self.costs, engine) * len(writes[0])
        step = Step(f"{engine} {len(earlier)}", Span(engine, start, end), reads, writes)
        for i, other in enumerate(self.steps):
            if i not in after.done:
                _refuse_overlap(step, other)
        self.steps.append(step)
        return Moment(end, after.done | {len(self.steps) - 1})

    def _allocate(self, array: NDArray[Any], pinned: bool) -> Buffer:
        number = sum(buffer.pinned == pinned for buffer in self.buffers)
        name = f"{'pinned' if pinned else 'GPU'} buffer {number}"
        self.buffers.append(Buffer(name, pinned, array, range(len(array))))
        return self.buffers[-1]


def _refuse_overlap(step: Step, other: Step) -> None:
    for does, mine, doing, theirs in (
        ("read", step.reads, "writing", other.writes),
        ("overwrite", step.writes, "reading", other.reads),
        ("overwrite", step.writes, "writing", other.writes),
    ):
        for buffer in mine:
            if any(map(buffer.overlaps, theirs)):
                raise Hazard(
                    f"Hazard: {step.name} may {does} {buffer.name} while {other.name} is still "
                    f"{doing} it. No stream or event puts them in order."
                )


def duration(timeline: Sequence[Span]) -> float:
    """When the last step ends."""
    return max((span.end for span in timeline), default=0)


def busy(timeline: Sequence[Span], engine: str) -> float:
    """How long one engine works in all."""
    return sum(span.end - span.start for span in timeline if span.engine == engine)


class RealStream:
    """A Numba stream, with events around each step for the timeline."""

    def __init__(self, machine: "Real") -> None:
        self.machine, self.raw = machine, cuda.stream()

    def upload(self, target: Any, source: Any) -> None:
        self._timed("upload", lambda: target.copy_to_device(source, stream=self.raw))

    def launch(self, kernel: Any, grid: int, block: int, *args: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*Grid size.*")
            self._timed("kernel", lambda: kernel[grid, block, self.raw](*args))

    def record(self) -> Any:
        event = cuda.event()
        event.record(self.raw)
        return event

    def wait(self, event: Any) -> None:
        event.wait(self.raw)

    def synchronize(self) -> None:
        self.raw.synchronize()

    def _timed(self, engine: str, queue: Callable[[], None]) -> None:
        start = self.record()
        queue()
        self.machine.queued.append((engine, start, self.record()))


class Real:
    """`Model`'s calls on the current CUDA device. Times are milliseconds."""

    def __init__(self) -> None:
        self.queued: list[tuple[str, Any, Any]] = []
        self._fills: list[Span] = []
        self._pool = ThreadPoolExecutor(FILL_THREADS)
        # One instant on both the GPU's clock and the host's.
        self._origin = cuda.event()
        self._origin.record()
        self._origin.synchronize()
        self._host_origin = time.perf_counter()

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        return cuda.pinned_array(shape, np.dtype(dtype))

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Any:
        return cuda.device_array(shape, np.dtype(dtype))

    def to_device(self, array: NDArray[Any]) -> Any:
        return cuda.to_device(np.ascontiguousarray(array))

    def to_host(self, buffer: Any) -> NDArray[Any]:
        cuda.synchronize()
        return np.asarray(buffer.copy_to_host())

    def stream(self) -> RealStream:
        return RealStream(self)

    def fill(self, target: Any, rows: NDArray[Any]) -> None:
        """One core copies more slowly than the link does, so several share the rows."""
        start = self._now()
        parts = np.array_split(target, FILL_THREADS), np.array_split(rows, FILL_THREADS)
        list(self._pool.map(np.copyto, *parts))
        self._fills.append(Span("fill", start, self._now()))

    def timeline(self) -> list[Span]:
        """The steps so far, counted from the start of the first."""
        cuda.synchronize()
        spans = self._fills + [
            Span(engine, *(cuda.event_elapsed_time(self._origin, event) for event in events))
            for engine, *events in self.queued
        ]
        first = min(span.start for span in spans)
        return [Span(engine, start - first, end - first) for engine, start, end in spans]

    def _now(self) -> float:
        return 1e3 * (time.perf_counter() - self._host_origin)


Machine = Model | Real
