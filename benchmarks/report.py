"""Markdown tables, printed a row at a time so that a run cut short keeps what it measured."""

from statistics import geometric_mean
from typing import Any

from benchmarks.race import OURS


class Table:
    """Times beside the peers'."""

    def __init__(self, title: str, peers: list[str]) -> None:
        self.names = [OURS, *peers]
        self.ratios: list[float] = []
        times = [f"{name}, ms" for name in self.names]
        wrong = "wrong labels: " + " / ".join(self.names)
        header = ["name", "dtype", "shape", "per", *times, "ratio", "floor", wrong, "notes"]
        self.widths = [17, 7, 31, 9, *(len(cell) for cell in header[4:-4]), 7, 5, len(wrong), 5]
        print(f"\n## {title}\n")
        self._print(header)
        self._print(["-" * width for width in self.widths])

    def _print(self, cells: list[str]) -> None:
        padded = (cell.ljust(width) for cell, width in zip(cells, self.widths, strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)

    def add(self, row: dict[str, Any]) -> None:
        """Print a result of `race`, with its "name" and "dtype"."""
        notes = [f"{name}: {ms:.4g} ms" for name, ms in row["ms"].items() if name not in self.names]
        notes += [f"{name} failed: {error}" for name, error in row["errors"].items()]
        self._print(
            [
                *(row[key] for key in ("name", "dtype", "shape", "unit")),
                *(_cell("{:.4g}", row["ms"].get(name)) for name in self.names),
                _cell("{:.2f}x", row["ratio"]),
                _cell("{:.0%}", row["floor_share"]),
                " / ".join(_share(row["wrong"].get(name)) for name in self.names),
                "; ".join(notes),
            ]
        )
        if row["ratio"]:
            self.ratios.append(row["ratio"])

    def summarize(self) -> None:
        """Print the geometric mean of the ratios, and the least."""
        if self.ratios:
            mean, least = geometric_mean(self.ratios), min(self.ratios)
            print(f"\nGeometric mean {mean:.2f}x the fastest peer; least {least:.2f}x.", flush=True)


def _cell(pattern: str, value: float | None) -> str:
    return "-" if value is None else pattern.format(value)


def _share(value: float | None) -> str:
    return "0" if value == 0 else _cell("{:.3%}", value)
