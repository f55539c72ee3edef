"""Host to device at the speed of the bus.

The copy engine reads only pinned memory, and one thread cannot fill that fast enough. Several
threads therefore each copy pieces into two pinned buffers of their own, by turns.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import cupyx
import numpy as np
from numpy.typing import NDArray

from flashkm_numba.interface import Array

PIECE_BYTES = 1 << 22
MOST_THREADS = 8


def copy_to_device(target: Array, source: NDArray[Any], stream: Any) -> None:
    """Copy a host array of any dtype and strides into a C-ordered one, in order on `stream`.

    `source` may be changed once this returns.
    """
    if target.nbytes <= PIECE_BYTES:
        target.set(np.ascontiguousarray(source, target.dtype).reshape(target.shape), stream)
        return
    piece_rows = max(1, PIECE_BYTES * len(target) // target.nbytes)
    firsts = range(0, len(target), piece_rows)
    n_threads = min(MOST_THREADS, os.cpu_count() or 1, (len(firsts) + 1) // 2)

    def copy_share(thread: int) -> None:
        with target.device:
            buffers = cupyx.empty_pinned((2, piece_rows, *target.shape[1:]), target.dtype)
            sent = [cupy.cuda.Event(disable_timing=True) for _ in range(2)]
            try:
                for turn, first in enumerate(firsts[thread::n_threads]):
                    piece = target[first : first + piece_rows]
                    buffer = buffers[turn % 2, : len(piece)]
                    sent[turn % 2].synchronize()
                    buffer[...] = source[first : first + piece_rows]
                    piece.data.copy_from_host_async(buffer.ctypes.data, buffer.nbytes, stream)
                    sent[turn % 2].record(stream)
            finally:
                for event in sent:
                    event.synchronize()

    with ThreadPoolExecutor(n_threads) as pool:
        list(pool.map(copy_share, range(n_threads)))
