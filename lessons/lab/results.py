"""Timings: how they are stored, and how they are shown as a table."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from lessons.course import ROOT
from lessons.lab.device import Card
from lessons.lab.tasks import Case

RECORD = ROOT / "record.json"
_EDGE = re.compile(r"(\w+) \d+ (starts|ends) \(ms\)")


@dataclass(frozen=True)
class Timing:
    """One stage on one case, or one experiment, which has `numbers` and no case."""

    lesson: int
    name: str
    ladder: str = ""
    case: Case | None = None
    yours: bool = False
    ms: float | None = None
    flops: int = 0
    traffic: int = 0
    peak_bytes: int = 0
    tensor_cores: bool = False
    kernels_ms: dict[str, float] = field(default_factory=dict)
    once_per_fit_ms: float = 0.0
    numbers: dict[str, float] = field(default_factory=dict)
    error: str = ""
    after_gap: bool = False  # the stage before it is not among these results

    @property
    def label(self) -> str:
        return f"{self.lesson} {self.name}" + (" (yours)" if self.yours else "")

    @property
    def totals(self) -> dict[str, float]:
        """The experiment's numbers, less those of its timeline."""
        return {name: value for name, value in self.numbers.items() if not _EDGE.fullmatch(name)}

    @property
    def timeline(self) -> dict[str, list[tuple[float, float]]]:
        """Each engine's steps, from pairs of numbers such as `fill 0 starts (ms)` and `ends`."""
        steps: dict[str, list[tuple[float, float]]] = {}
        for name, start in self.numbers.items():
            if (edge := _EDGE.fullmatch(name)) and edge[2] == "starts":
                end = self.numbers[name.replace(" starts ", " ends ")]
                steps.setdefault(edge[1], []).append((start, end))
        return steps

    def floor_ms(self, card: Card) -> float:
        """The roofline: the longer of moving the task's bytes and doing its arithmetic."""
        peak = card.tensor_flops if self.tensor_cores else card.float32_flops
        return 1e3 * max(self.traffic / card.bytes_per_s, self.flops / peak)


@dataclass
class Results:
    """Timings from one card, and the commands that made them."""

    card: Card
    commands: list[str]
    timings: list[Timing]
    recorded: bool = False

    @property
    def provenance(self) -> str:
        if self.recorded:
            return f"Recorded on {self.card.name} by `{'`, `'.join(self.commands)}`"
        return f"Measured just now on {self.card.name}"

    def ladders(self) -> dict[tuple[str, Case], list[Timing]]:
        """The stages' timings, grouped by ladder and case."""
        groups: dict[tuple[str, Case], list[Timing]] = {}
        for timing in self.timings:
            if timing.case:
                groups.setdefault((timing.ladder, timing.case), []).append(timing)
        return groups

    def first(self, name: str) -> Timing:
        """The experiment of this name, or the stage on the first of its cases."""
        return {timing.name: timing for timing in reversed(self.timings)}[name]

    def updated(self, newer: "Results") -> "Results":
        """These results with those that `newer` repeats replaced. Cards are never mixed."""
        again = {(t.lesson, t.name, t.case) for t in newer.timings}
        kept = [t for t in self.timings if (t.lesson, t.name, t.case) not in again]
        if not kept or self.card.name != newer.card.name:
            return newer
        timings = sorted(kept + newer.timings, key=lambda timing: timing.lesson)
        return Results(newer.card, list(dict.fromkeys(self.commands + newer.commands)), timings)

    def save(self, path: Path) -> None:
        timings = [asdict(timing) for timing in self.timings]
        record = {"card": asdict(self.card), "commands": self.commands, "timings": timings}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(record, indent=1) + "\n")

    def __str__(self) -> str:
        parts = [self.provenance + "."]
        for (ladder, case), timings in self.ladders().items():
            parts.append(f"{ladder}, {case}\n" + table(_HEADER, list(_rows(timings, self.card))))
        for timing in self.timings:
            if timing.error:
                parts.append(f"{timing.label} failed: {timing.error}")
            elif timing.numbers:
                rows = [[name, f"{value:,.4g}"] for name, value in timing.totals.items()]
                parts.append(table([timing.label, ""], rows))
                if timing.timeline:
                    parts.append(_timeline_table(timing.timeline))
        return "\n\n".join(parts)


def recorded(path: Path | None = None) -> Results | None:
    """The record that comes with the course, or None if there is none."""
    path = path or RECORD
    if not path.exists():
        return None
    record = json.loads(path.read_text())
    timings = [Timing(**fields) for fields in record["timings"]]
    timings = [replace(timing, case=timing.case and Case(*timing.case)) for timing in timings]
    return Results(Card(**record["card"]), record["commands"], timings, recorded=True)


_HEADER = ["stage", "ms", "vs before", "vs naive", "GB/s", "TFLOP/s", "peak MB", "of roofline"]


def _rows(timings: Sequence[Timing], card: Card) -> Iterator[list[str]]:
    """A learner's row follows the solution's, and is compared with the same stage before."""
    naive, before, last = timings[0].ms, None, None
    for timing in timings:
        if not timing.yours:
            before, last = None if timing.after_gap else last, timing.ms
        if timing.ms is None:
            yield [timing.label, "failed"]
            continue
        yield [
            timing.label,
            f"{timing.ms:,.3f}",
            *(f"{other / timing.ms:,.2f}x" if other else "-" for other in (before, naive)),
            f"{timing.traffic / timing.ms / 1e6:,.1f}",
            f"{timing.flops / timing.ms / 1e9:,.2f}",
            f"{timing.peak_bytes / 1e6:,.0f}",
            f"{timing.floor_ms(card) / timing.ms:.1%}",
        ]
        if timing.once_per_fit_ms:
            yield ["    and once a fit", f"{timing.once_per_fit_ms:,.3f}"]


def _timeline_table(timeline: dict[str, list[tuple[float, float]]]) -> str:
    rows = [
        [engine, *(f"{start:.1f}-{end:.1f}" for start, end in steps)]
        for engine, steps in timeline.items()
    ]
    return table(["step (ms)", *map(str, range(max(map(len, timeline.values()))))], rows)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Plain text columns: the first aligned left, the others right."""
    lines = [[*row, *[""] * (len(header) - len(row))] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in lines
    )
