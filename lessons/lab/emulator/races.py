"""Which accesses a GPU would keep in order, and the history that shows those it would not.

Elements are known by their first byte, so where two dtypes alias the same memory, only accesses
that start at the same byte are compared.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from lessons.lab.emulator.faults import Race, here
from lessons.lab.emulator.threads import Stamp, now


def precedes(stamp: Stamp) -> bool:
    """Is the access with this stamp sure to be over before the running thread's next one?"""
    other, epoch, tick, _ = stamp
    thread = now.thread
    if other is thread:
        return True
    if other.block is thread.block:
        synced = other.warp is thread.warp and tick < thread.seen[other.lane]
        return synced or epoch < thread.block.epoch
    # Blocks can hand data over only by a threadfence and an atomic that the receiver observes.
    fenced = tick < other.fence_tick or epoch < other.block.fence_epoch
    return fenced and other.block.used_global_atomic and thread.block.used_global_atomic


class Writers:
    """An element's last writers, if several: stores of one same value, then atomics."""

    __slots__ = ("atomics", "stores")

    def __init__(self, *stores: Stamp) -> None:
        self.stores = list(stores)
        self.atomics: list[Stamp] = []


class Memory:
    """The accesses to global memory, or to one allocation of shared memory, by byte address."""

    def __init__(self, space: str, n_bytes: int | None = None) -> None:
        self.space = space
        self.defined = None if n_bytes is None else bytearray(n_bytes)
        self.writes: dict[int, Stamp | Writers] = {}
        self.reads: defaultdict[int, list[Stamp]] = defaultdict(list)

    def forget(self) -> None:
        """After a barrier, nothing earlier in shared memory can race."""
        self.writes.clear()
        self.reads.clear()

    def check_load(self, array: Any, address: int, last: Stamp | Writers) -> None:
        if isinstance(last, Writers):
            self._after_a_store(last, array, address, "reads")
            self._after(last.atomics, "updated it atomically", array, address, "reads")
        elif not precedes(last):
            raise self._race(last, "wrote it", array, address, "reads")

    def store(self, array: Any, address: int, stamp: Stamp, changed: bool) -> None:
        last = self.writes.get(address)
        if last is not None:
            writers = last if isinstance(last, Writers) else Writers(last)
            self._after(writers.atomics, "updated it atomically", array, address, "writes")
            if not changed and not writers.atomics:
                writers.stores.append(stamp)
                self.writes[address] = writers
                return
            self._after(writers.stores, "wrote it", array, address, "writes")
        if address in self.reads:
            self._after(self.reads.pop(address), "read it", array, address, "writes")
        self.writes[address] = stamp

    def atomic(self, array: Any, address: int, stamp: Stamp) -> None:
        last = self.writes.get(address)
        if not isinstance(last, Writers):
            last = self.writes[address] = Writers() if last is None else Writers(last)
        if last.stores:
            self._after_a_store(last, array, address, "atomically updates")
        if address in self.reads:
            self._after(self.reads[address], "read it", array, address, "atomically updates")
        last.atomics.append(stamp)

    def _after_a_store(self, last: Writers, array: Any, address: int, does: str) -> None:
        """All the stores wrote one value, so it is enough that any of them is over."""
        if last.stores and not any(map(precedes, reversed(last.stores))):
            raise self._race(last.stores[0], "wrote it", array, address, does)

    def _after(
        self, stamps: Iterable[Stamp], did: str, array: Any, address: int, does: str
    ) -> None:
        for stamp in stamps:
            if not precedes(stamp):
                raise self._race(stamp, did, array, address, does)

    def _race(self, stamp: Stamp, did: str, array: Any, address: int, does: str) -> Race:
        other, thread = stamp[0], now.thread
        if other.block is not thread.block:
            why = "the threads are in different blocks, which run in any order"
        elif other.warp is thread.warp:
            why = "no syncthreads or syncwarp lies between the two accesses"
        else:
            why = "no syncthreads lies between the two accesses"
        return Race(
            f"Race on {array.element(address)} in {self.space} memory: {why}.",
            (f"{other} {did}", stamp[3]),
            (f"{thread} {does} it", here()),
        )
