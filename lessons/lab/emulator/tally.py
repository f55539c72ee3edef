"""Gather single threads' accesses into the requests that their warps would make."""

from typing import Any

from lessons.lab.emulator.faults import Line, kernel_frame, site_of
from lessons.lab.emulator.report import Counts, Report, Request, cost
from lessons.lab.emulator.threads import Stamp, now


class Tally:
    """Fills in a `Report`, a block at a time."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self._worst: dict[Any, tuple[int, Request]] = {}
        self._requests: dict[Any, Request] = {}
        self._branches: dict[Any, list[Any]] = {}
        self._shuffles: dict[Any, Line] = {}

    def access(self, array: Any, kind: str, address: int, width: int) -> Stamp:
        thread, (site, line, _) = now.thread, site_of(kernel_frame())
        key: Any = (site, thread.warp, thread.context, array.name, kind)
        request = self._requests.get(key)
        # One call of a twin may make several accesses.
        while request is not None and thread.lane in request.addresses:
            key = (*key, None)
            request = self._requests.get(key)
        if request is None:
            request = Request(line, array.name, array.memory.space, kind, width, {})
            self._requests[key] = request
        request.addresses[thread.lane] = address
        if kind == "atomic" and request.space == "global":
            self.report.pileups[array.name, address - array.origin] += 1
        return thread, thread.block.epoch, thread.tick, line

    def branch(self, site: int, line: Line, taken: bool) -> None:
        thread = now.thread
        seen = self._branches.setdefault((site, thread.warp, thread.context), [line, taken, False])
        if seen[1] is not taken:
            seen[2] = True

    def shuffle(self) -> None:
        site, line, _ = site_of(kernel_frame())
        self._shuffles[site, now.thread.warp, now.thread.context] = line

    def barrier(self) -> None:
        self.report.counts[site_of(kernel_frame())[1], ""].barriers += 1

    def end_block(self) -> None:
        counts = self.report.counts
        for key, request in self._requests.items():
            price, instruction = cost(request), (key[0], request.array, request.kind)
            _add(counts[request.line, request.array], request, price)
            if instruction not in self._worst or price > self._worst[instruction][0]:
                self._worst[instruction] = (price, request)
        for line, _, diverged in self._branches.values():
            counts[line, ""].branches += 1
            counts[line, ""].divergent_branches += diverged
        for line in self._shuffles.values():
            counts[line, ""].shuffles += 1
        steps = len(self._requests) + len(self._branches) + len(self._shuffles)
        self.report.block_steps.append(steps)
        self.report.requests = [request for _, request in self._worst.values()]
        self._requests, self._branches, self._shuffles = {}, {}, {}


def _add(counts: Counts, request: Request, price: int) -> None:
    n_lanes = len(request.addresses)
    match request.space, request.kind:
        case "global", "load":
            counts.global_loads += 1
            counts.global_load_sectors += price
            counts.global_load_bytes += n_lanes * request.width
        case "global", "store":
            counts.global_stores += 1
            counts.global_store_sectors += price
            counts.global_store_bytes += n_lanes * request.width
        case "global", "atomic":
            counts.global_atomics += n_lanes
            counts.global_atomic_collisions += price
        case "shared", "atomic":
            counts.shared_atomics += n_lanes
            counts.shared_atomic_collisions += price
        case "shared", kind:
            counts.shared_loads += kind == "load"
            counts.shared_stores += kind == "store"
            counts.shared_wavefronts += price
            counts.bank_conflicts += price - len(request.phases)
