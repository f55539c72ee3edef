"""Python stand-ins for the PTX primitives that portable kernels use."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from flashkm_numba.gpu import ptx
from lessons.lab.emulator import exchange, lane, twin
from lessons.lab.emulator.arrays import Array


def _pair(array: Any, index: Any) -> Any:
    """The primitives also take a flat index into a matrix."""
    flat = array.ndim == 2 and not isinstance(index, tuple)
    return divmod(index, array.shape[1]) if flat else index


@twin(ptx.rows_of)
def rows_of(points: Any, problem: int) -> Any:
    """The emulator's device is the host, so a directory's addresses point into this process."""
    if not isinstance(points, tuple):
        return points
    entries, blank = points
    size = blank.itemsize
    start, *steps = (value // size for value in entries[problem])
    everything = {"data": (size, True), "shape": (2**57 // size,), "typestr": blank.dtype.str}
    flat = np.asarray(SimpleNamespace(__array_interface__=everything))
    rows = Array(blank.name, blank.dtype, blank.shape, tuple(steps))
    return rows.place(flat, blank.memory, size, start - 1)


@twin(ptx.load4)
@twin(ptx.load4_once)
def load4(array: Any, index: Any) -> Any:
    return array.load_run(_pair(array, index), 4)


@twin(ptx.load2)
def load2(array: Any, index: int) -> Any:
    return array.load_run(_pair(array, index), 2)


@twin(ptx.store4)
def store4(array: Any, index: int, values: Any) -> None:
    array.store_run(_pair(array, index), values)


@twin(ptx.store2)
def store2(array: Any, index: int, values: Any) -> None:
    array.store_run(_pair(array, index), values)


@twin(ptx.prefetch)
def prefetch(array: Any, index: int) -> None:
    """The emulator has no cache."""


@twin(ptx.start_copy4)
def start_copy4(shared: Any, to: int, words: Any, index: int) -> None:
    """It lands as early as a real one could, so a stage that is still being read shows a race."""
    shared.store_run(to, words.load_run(index, 4))


@twin(ptx.wait_for_copies)
def wait_for_copies() -> None:
    """They have landed."""


@twin(ptx.to_half)
def to_half(value: Any) -> int:
    return int(np.float32(value).astype(np.float16).view(np.uint16))


@twin(ptx.from_half)
def from_half(bits: int) -> Any:
    return np.uint16(bits & 0xFFFF).view(np.float16).astype(np.float32)


@twin(ptx.rough_sqrt)
def rough_sqrt(value: Any) -> Any:
    return np.sqrt(np.float32(value))


@twin(ptx.load_matrices)
def load_matrices(words: Any, index: int) -> tuple[int, ...]:
    rows = exchange(words.load_run(index, 4))
    group, quad = divmod(lane(), 4)
    return tuple(rows[8 * matrix + group][quad] for matrix in range(4))


def _multiply(a: tuple[int, ...], b: tuple[int, ...], c: tuple[Any, ...]) -> tuple[Any, ...]:
    """One lane works out the warp's 16 x 8 result, cut off toward zero as tensor cores do."""
    lanes, result = exchange((a, b, c)), None
    if lane() == 0:
        left, right = (
            np.array([given[i] for given in lanes], np.uint32).view(np.float16).astype(np.float64)
            for i in (0, 1)
        )
        left, right = left.reshape(8, 4, len(b), 2, 2), right.reshape(4, 2, 4, len(b), 2)
        exact = np.einsum("gkhre,qckhe->gqrc", left, right).reshape(32, 4)
        exact += np.array([given[2] for given in lanes], np.float64)
        result = exact.astype(np.float32)
        result = np.where(abs(result) > abs(exact), np.nextafter(result, np.float32(0)), result)
    return tuple(exchange(result)[0][lane()])


@twin(ptx.mma_k8)
def mma_k8(a0: int, a1: int, b: int, *c: Any) -> tuple[Any, ...]:
    return _multiply((a0, a1), (b,), c)


@twin(ptx.mma_k16)
def mma_k16(a0: int, a1: int, a2: int, a3: int, b0: int, b1: int, *c: Any) -> tuple[Any, ...]:
    return _multiply((a0, a1, a2, a3), (b0, b1), c)
