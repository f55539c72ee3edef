"""What a launch did, in the units that the hardware charges for."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields

from lessons.lab.emulator.faults import Line

SECTOR_BYTES = 32
N_BANKS = 32
BANK_BYTES = 4


@dataclass
class Request:
    """One memory instruction of one warp: the byte address of each lane that takes part."""

    line: Line
    array: str
    space: str  # "global" or "shared"
    kind: str  # "load", "store" or "atomic"
    width: int  # bytes a lane
    addresses: dict[int, int]

    @property
    def sectors(self) -> set[int]:
        """The 32-byte sectors that must move to serve it."""
        return {address // SECTOR_BYTES for address in self.addresses.values()}

    @property
    def phases(self) -> list[list[int]]:
        """The groups of lanes that shared memory serves together: 128 bytes' worth at a time."""
        n_lanes = min(32, N_BANKS * BANK_BYTES // self.width)
        if n_lanes < 32 and self.kind == "load" and (self._paired(1) or self._paired(2)):
            n_lanes *= 2
        groups = defaultdict(list)
        for lane in sorted(self.addresses):
            groups[lane // n_lanes].append(lane)
        return list(groups.values())

    def _paired(self, hop: int) -> bool:
        return all(self.addresses.get(i ^ hop, at) == at for i, at in self.addresses.items())

    @property
    def wavefronts(self) -> int:
        """Passes through shared memory. A bank serves one word a pass, to any number of lanes."""
        total = 0
        for lanes in self.phases:
            # Wide accesses are aligned, so they collide exactly when their first words do.
            words = {self.addresses[lane] // BANK_BYTES for lane in lanes}
            banks = [word % N_BANKS for word in words]
            total += 1 if len(set(banks)) == len(banks) else max(Counter(banks).values())
        return total

    @property
    def collisions(self) -> int:
        """Lanes that must queue behind another lane at the same address."""
        return len(self.addresses) - len(set(self.addresses.values()))


@dataclass
class Counts:
    """Loads, stores, branches and shuffles count once a warp; atomics once a lane."""

    global_loads: int = 0
    global_load_sectors: int = 0
    global_load_bytes: int = 0  # asked for by the lanes; the sectors that move may hold more
    global_stores: int = 0
    global_store_sectors: int = 0
    global_store_bytes: int = 0
    shared_loads: int = 0
    shared_stores: int = 0
    shared_wavefronts: int = 0
    bank_conflicts: int = 0  # wavefronts beyond the fewest that the accesses' width allows
    global_atomics: int = 0
    global_atomic_collisions: int = 0  # within a warp's request; `Report.pileups` is grid-wide
    shared_atomics: int = 0
    shared_atomic_collisions: int = 0
    branches: int = 0
    divergent_branches: int = 0
    barriers: int = 0  # once a block
    shuffles: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    @property
    def sectors_per_load(self) -> float:
        return self.global_load_sectors / max(self.global_loads, 1)

    @property
    def sectors_per_store(self) -> float:
        return self.global_store_sectors / max(self.global_stores, 1)

    def __str__(self) -> str:
        return ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in vars(self).items() if n)


@dataclass
class Report:
    """The counts of one launch, or the sum of several. All are empty unless `count=True`."""

    n_threads: int = 0
    # By source line and array; "" for what concerns no array.
    counts: dict[tuple[Line, str], Counts] = field(default_factory=lambda: defaultdict(Counts))
    # For each memory instruction, its first request among those that cost the most.
    requests: list[Request] = field(default_factory=list)
    # Global atomics on each element, by array name and byte offset.
    pileups: Counter[tuple[str, int]] = field(default_factory=Counter)
    # Warp-level requests, branches and shuffles of each block: a rough measure of its work.
    block_steps: list[int] = field(default_factory=list)

    @property
    def total(self) -> Counts:
        return sum(self.counts.values(), Counts())

    @property
    def by_line(self) -> dict[Line, Counts]:
        lines: dict[Line, Counts] = defaultdict(Counts)
        for (line, _), counts in self.counts.items():
            lines[line] += counts
        return dict(sorted(lines.items()))

    def of(self, array: str) -> Counts:
        """The accesses to one array, by its name in the kernel's parameters or declaration."""
        return sum((c for (_, name), c in self.counts.items() if name == array), Counts())

    def worst_line(self, counter: str) -> Line:
        """The line that adds most to one of the `Counts`."""
        lines = self.by_line
        return max(lines, key=lambda line: getattr(lines[line], counter))

    def worst_request(self, space: str, kind: str = "", array: str = "") -> Request:
        """The costliest request to "global" or "shared" memory, of any kind and array or of one."""
        matches = [
            request
            for request in self.requests
            if request.space == space
            and kind in ("", request.kind)
            and array in ("", request.array)
        ]
        if not matches:
            raise LookupError(
                f"no {space} {kind or 'request'} on {array or 'any array'} was counted"
            )
        return max(matches, key=cost)

    @classmethod
    def sum(cls, reports: Iterable["Report"]) -> "Report":
        total = cls()
        for report in reports:
            total.n_threads += report.n_threads
            for key, counts in report.counts.items():
                total.counts[key] += counts
            total.requests += report.requests
            total.pileups += report.pileups
            total.block_steps += report.block_steps
        return total

    def __str__(self) -> str:
        return "\n".join(f"{line}\n    {counts}" for line, counts in self.by_line.items())


def cost(request: Request) -> int:
    """The number that the hardware's time for this request grows with."""
    if request.kind == "atomic":
        return request.collisions
    return len(request.sectors) if request.space == "global" else request.wavefronts
