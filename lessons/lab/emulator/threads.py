"""Threads, and the scheduler that runs one block of them from barrier to barrier."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from greenlet import greenlet

from lessons.lab.emulator.faults import KERNEL_MARK, Deadlock, KernelCrash, KernelFault, Line, here

if TYPE_CHECKING:
    from lessons.lab.emulator.tally import Tally

WARP = 32
ALL_LANES = 0xFFFFFFFF
_NOTHING_SEEN = (0,) * WARP


class Dim3(NamedTuple):
    x: int
    y: int = 1
    z: int = 1


# When an access happened: the thread, its block's barriers so far, its own syncwarps and fences
# so far, and the line if the launch is counting.
Stamp = tuple["Thread", int, int, Line | None]


class EmulatedCuda:
    """What is running. Kernels see this object as `cuda`; namespace.py adds the functions."""

    threadIdx: Dim3
    blockIdx: Dim3
    blockDim: Dim3
    gridDim: Dim3
    laneid: int
    thread: Thread
    block: Block
    stamp: Stamp
    tally: Tally | None
    shared_bytes: int


now = EmulatedCuda()


class Meeting:
    """Lanes of one warp gathering at a shuffle, vote or syncwarp."""

    __slots__ = ("missing", "name", "values", "waiting")

    def __init__(self, name: str, missing: int) -> None:
        self.name, self.missing = name, missing
        self.values: list[Any] = [None] * WARP
        self.waiting: list[Thread] = []


class Warp:
    __slots__ = ("alive", "lanes", "meetings")

    def __init__(self, n_lanes: int) -> None:
        self.lanes = self.alive = (1 << n_lanes) - 1
        self.meetings: dict[int, Meeting] = {}


class Thread:
    __slots__ = (
        "block",
        "context",
        "fence_tick",
        "index",
        "lane",
        "rank",
        "seen",
        "tick",
        "warp",
        "worker",
    )

    def __init__(self, block: Block, rank: int, index: Dim3) -> None:
        self.block, self.rank, self.index = block, rank, index
        self.warp, self.lane = block.warps[rank // WARP], rank % WARP
        self.worker: Any = None
        self.tick = self.fence_tick = 0
        # For each lane of the warp, the tick before which its accesses precede this thread's.
        self.seen: tuple[int, ...] = _NOTHING_SEEN
        # Stands for the calls and loop iterations that the thread is in.
        self.context = 0

    def advance(self) -> None:
        """Make this thread's later accesses distinguishable from its earlier ones."""
        self.tick += 1
        now.stamp = (self, self.block.epoch, self.tick, None)

    def __str__(self) -> str:
        thread, block = _short(self.index, now.blockDim), _short(self.block.index, now.gridDim)
        return f"thread {thread} of block {block}"


def _short(index: Dim3, extent: Dim3) -> str:
    if extent.z > 1:
        return str(tuple(index))
    return str(index[:2] if extent.y > 1 else index.x)


class Block:
    """The threads of one block and the places where they wait."""

    def __init__(self, index: Dim3, thread_indices: list[Dim3]) -> None:
        self.index, self.n_alive = index, len(thread_indices)
        self.warps = [Warp(min(WARP, self.n_alive - i)) for i in range(0, self.n_alive, WARP)]
        self.threads = [Thread(self, rank, at) for rank, at in enumerate(thread_indices)]
        self.ready = deque(self.threads)
        self.epoch = self.fence_epoch = 0
        self.used_global_atomic = False
        self.shared_arrays: dict[Any, Any] = {}
        self.shared_memories: list[Any] = []
        self.static_bytes = 0
        self.at_barrier: list[Thread] = []
        self.barrier_site: Any = None
        self.votes = self.last_votes = 0

    def barrier(self, site: Any, vote: bool) -> int:
        """Wait for every thread that has not returned. Gives the number of true votes."""
        if not self.at_barrier:
            self.barrier_site = site
            if now.tally:
                now.tally.barrier()
        elif site != self.barrier_site:
            raise Deadlock(
                "Threads of one block wait at different barriers.",
                *_waiters(self.at_barrier),
                (f"{now.thread} waits", here()),
            )
        self.votes += vote
        self.at_barrier.append(now.thread)
        if len(self.at_barrier) == self.n_alive:
            self._open_barrier()
        now.thread.worker.parent.switch()
        return self.last_votes

    def _open_barrier(self) -> None:
        self.epoch += 1
        self.last_votes, self.votes = self.votes, 0
        self.ready.extend(self.at_barrier)
        self.at_barrier = []
        for memory in self.shared_memories:
            memory.forget()

    def retire(self, thread: Thread) -> None:
        """A thread that has returned counts as arrived, wherever the others wait."""
        thread.worker = None
        self.n_alive -= 1
        warp, others = thread.warp, ~(1 << thread.lane)
        warp.alive &= others
        if warp.meetings:
            for mask, meeting in list(warp.meetings.items()):
                meeting.missing &= others
                if not meeting.missing:
                    self.ready.extendleft(reversed(warp.meetings.pop(mask).waiting))
        if self.at_barrier and len(self.at_barrier) == self.n_alive:
            self._open_barrier()


def meet(name: str, mask: int, value: Any) -> list[Any]:
    """Wait for the lanes in `mask`. Gives every lane's value, and None for those not there."""
    thread = now.thread
    warp, bit = thread.warp, 1 << thread.lane
    meeting = warp.meetings.get(mask)
    if meeting is None:
        meeting = warp.meetings[mask] = Meeting(name, mask & warp.alive)
    if not mask & bit:
        problem = f"Lane {thread.lane} calls {name} but is not in its mask, {mask:#010x}."
        raise Deadlock(problem, (str(thread), here()))
    if meeting.name != name:
        problem = f"Lanes with one mask wait at both {meeting.name} and {name}."
        raise Deadlock(problem, *_waiters(meeting.waiting), (f"{thread} waits", here()))
    meeting.values[thread.lane] = value
    meeting.missing ^= bit
    if meeting.missing:
        meeting.waiting.append(thread)
        thread.worker.parent.switch()
    else:
        del warp.meetings[mask]
        thread.block.ready.extendleft(reversed(meeting.waiting))
    return meeting.values


def _waiters(threads: Iterable[Thread]) -> list[tuple[str, Line]]:
    """Suspended threads, as runs of neighbors that wait on one line."""

    def line(thread: Thread) -> Line:
        frame = thread.worker.gr_frame
        while KERNEL_MARK not in frame.f_globals:
            frame = frame.f_back
        return Line.of(frame)

    runs = []
    for where, run in groupby(sorted(threads, key=lambda thread: thread.rank), line):
        first, *rest = run
        runs.append((f"{first} and {len(rest)} more wait" if rest else f"{first} waits", where))
    return runs[:6]


def _crash(error: Exception) -> KernelCrash:
    line, traceback = None, error.__traceback__
    while traceback:
        if KERNEL_MARK in traceback.tb_frame.f_globals:
            line = Line(traceback.tb_frame.f_code.co_filename, traceback.tb_lineno)
        traceback = traceback.tb_next
    return KernelCrash(f"{type(error).__name__}: {error}", (str(now.thread), line))


class Scheduler:
    """Runs blocks one after another, on greenlets that it reuses."""

    def __init__(self, body: Callable[[], None]) -> None:
        self.body = body
        self.workers: list[Any] = []
        self.idle: list[Any] = []

    def _work(self) -> None:
        with np.errstate(all="ignore"):
            while True:
                self.body()
                worker = now.thread.worker
                now.block.retire(now.thread)
                self.idle.append(worker)
                worker.parent.switch()

    def run(self, block: Block) -> None:
        now.block, now.blockIdx = block, block.index
        ready, idle = block.ready, self.idle
        try:
            while ready:
                now.thread = thread = ready.popleft()
                now.threadIdx, now.laneid = thread.index, thread.lane
                now.stamp = (thread, block.epoch, thread.tick, None)
                if thread.worker is None:
                    if not idle:
                        idle.append(greenlet(self._work))
                        self.workers.append(idle[0])
                    thread.worker = idle.pop()
                thread.worker.switch()
        except KernelFault:
            raise
        except Exception as error:
            raise _crash(error) from error
        if block.n_alive:
            stuck = [thread for thread in block.threads if thread.worker is not None]
            raise Deadlock("Every thread left waits for one that never arrives.", *_waiters(stuck))
        # Stamps keep the block alive; its shared memory need not stay with it.
        block.shared_arrays, block.shared_memories, block.threads = {}, [], []

    def close(self) -> None:
        for worker in self.workers:
            worker.throw()
