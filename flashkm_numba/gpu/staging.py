"""Between host and device at the speed of the bus.

The copy engine reads only pinned memory, and one thread cannot fill that fast enough. Several
threads therefore each copy pieces into two pinned buffers of their own, by turns.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import cupy
import cupyx
import numba
import numpy as np
from numpy.typing import NDArray

from flashkm_numba.gpu.runtime import Copy
from flashkm_numba.interface import Array

PIECE_BYTES = 1 << 22
MOST_THREADS = 12


@cache
def _pool(n_threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_threads, thread_name_prefix="flashkm-staging")


def _needs_no_staging(copy: Copy) -> bool:
    host = copy.host
    if not (host.flags.c_contiguous and host.dtype == copy.device.dtype):
        return False
    place = cupy.cuda.runtime.pointerGetAttributes(host.ctypes.data).type
    return bool(place == cupy.cuda.runtime.memoryTypeHost)


def _queue_copy(device: Array, pinned: NDArray[Any], upward: bool, stream: Any) -> None:
    move = device.data.copy_from_host_async if upward else device.data.copy_to_host_async
    move(pinned.ctypes.data, pinned.nbytes, stream)


def _claim(firsts: deque[int]) -> Iterator[int]:
    """Take items that other threads are taking too."""
    while True:
        try:
            yield firsts.popleft()
        except IndexError:
            return


def _stage(copy: Copy, firsts: deque[int], piece_rows: int, stream: Any) -> None:
    """One thread's share of a copy: the pieces that it is the first to claim."""
    device, host, upward = copy
    with cupy.cuda.Device(device.device.id):
        buffers = cupyx.empty_pinned((2, piece_rows, *device.shape[1:]), device.dtype)
        moved = [cupy.cuda.Event(disable_timing=True) for _ in range(2)]
        try:
            for turn, first in enumerate(_claim(firsts)):
                rows, event = slice(first, first + piece_rows), moved[turn % 2]
                piece = device[rows]
                buffer = buffers[turn % 2, : len(piece)]
                if upward:
                    event.synchronize()
                    buffer[...] = host[rows]
                _queue_copy(piece, buffer, upward, stream)
                event.record(stream)
                if not upward:
                    event.synchronize()
                    host[rows] = buffer
        finally:
            for event in moved:
                event.synchronize()


class StagedLane:
    """A `runtime.Lane` with a stream of its own, whose copies follow the work on `leader`."""

    def __init__(self, leader: Any) -> None:
        self._stream, self._leader = cupy.cuda.Stream(non_blocking=True), leader
        self._copies: list[Copy] = []  # their arrays must outlive them
        self._shares: list[Future[None]] = []

    def start(self, copies: list[Copy]) -> None:
        self._stream.wait_event(self._leader.record())
        self._copies += copies
        n_threads = min(MOST_THREADS, numba.config.NUMBA_NUM_THREADS)
        for copy in copies:
            if _needs_no_staging(copy):
                _queue_copy(*copy, self._stream)
                continue
            n_rows = len(copy.device)
            piece_rows = max(1, PIECE_BYTES * n_rows // copy.device.nbytes)
            firsts = deque(range(0, n_rows, piece_rows))
            for _ in range(min(n_threads, len(firsts))):
                share = _pool(n_threads).submit(_stage, copy, firsts, piece_rows, self._stream)
                self._shares.append(share)

    def wait(self) -> None:
        try:
            for share in self._shares:
                share.result()
        finally:
            wait(self._shares)
            self._stream.synchronize()
            self._copies, self._shares = [], []


def copy_to_device(target: Array, source: NDArray[Any], stream: Any) -> None:
    """Copy a host array of any dtype and strides into a C-ordered one, in order on `stream`.

    `source` may be changed once this returns.
    """
    if target.nbytes <= PIECE_BYTES:
        target.set(np.ascontiguousarray(source, target.dtype).reshape(target.shape), stream)
        return
    lane = StagedLane(stream)
    try:
        lane.start([Copy(target, source)])
    finally:
        lane.wait()
