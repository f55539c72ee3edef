"""Between host and device at the speed of the bus.

The copy engine reads only pinned memory, and one thread cannot fill that fast enough. Several
threads therefore each copy pieces into two pinned buffers of their own, by turns.
"""

import threading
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

# Each piece costs about 0.1 ms of Python, which threads cannot share, so pieces are large.
PIECE_BYTES = 1 << 23
MOST_THREADS = 8
_LEAST_STAGED_BYTES = 1 << 22

_own = threading.local()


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


def _buffers(device_id: int, n_bytes: int) -> deque[tuple[NDArray[np.uint8], Any]]:
    """This thread's two pinned buffers, each with the event after its last copy."""
    buffers: deque[tuple[NDArray[np.uint8], Any]] = vars(_own).setdefault(str(device_id), deque())
    if not buffers or len(buffers[0][0]) < n_bytes:
        while buffers:
            buffers.pop()[1].synchronize()
        for _ in range(2):
            memory = cupyx.empty_pinned(max(n_bytes, PIECE_BYTES), np.uint8)
            buffers.append((memory, cupy.cuda.Event(disable_timing=True)))
    return buffers


def _stage(copy: Copy, firsts: deque[int], piece_rows: int, stream: Any) -> None:
    """One thread's share of a copy: the pieces that it is the first to claim."""
    device, host, upward = copy
    with cupy.cuda.Device(device.device.id):
        for first in _claim(firsts):
            piece, rows = device[first : first + piece_rows], host[first : first + piece_rows]
            buffers = _buffers(device.device.id, piece.nbytes)
            buffers.rotate()
            memory, moved = buffers[0]
            buffer: NDArray[Any] = np.ndarray(piece.shape, piece.dtype, memory)
            moved.synchronize()
            if upward:
                buffer[...] = rows
            _queue_copy(piece, buffer, upward, stream)
            moved.record(stream)
            if not upward:
                moved.synchronize()
                rows[...] = buffer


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
    if target.nbytes <= _LEAST_STAGED_BYTES:
        source, runtime = np.ascontiguousarray(source, target.dtype), cupy.cuda.runtime
        ends = target.data.ptr, source.ctypes.data
        runtime.memcpyAsync(*ends, source.nbytes, runtime.memcpyHostToDevice, stream.ptr)
        return
    lane = StagedLane(stream)
    try:
        lane.start([Copy(target, source)])
    finally:
        lane.wait()
