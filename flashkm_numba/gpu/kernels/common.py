"""What kernels share: how they find their problem, and how they read a row."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

from numba import float32, float64, int32, uint32

from flashkm_numba.bits import bits_float32
from flashkm_numba.gpu.compat import cuda
from flashkm_numba.gpu.ptx import from_half, load4
from flashkm_numba.interface import Array
from flashkm_numba.rules import RUNNING, STATE

THREADS = 256  # a block, unless a kernel says otherwise

# Local arrays stay in registers only if every function that gets them is inlined.
device = cuda.jit(device=True, forceinline=True)


class Batch(NamedTuple):
    """Where each problem's centers are, and whether it still wants work.

    A lone problem can have several frames (`local_frames`). To a screen each of them is then a
    problem with panels of its own, and `owner` gives the one behind them.
    """

    center_starts: Array  # int32 [n_problems + 1]
    panel_starts: Array  # int32 [n_problems + 1]; a panel is a kernel's helping of centers
    progress: Array  # `Model.progress`, or zeros to include every problem


class Directory(NamedTuple):
    """Stands in for `points` when the problems lie apart. `ptx.rows_of` gives the rows of one."""

    entries: Array  # int64 [n_problems, 3]: where row 0 of the batch would be, and two strides
    blank: Array  # of the shape and dtype that all rows would have together; it is never read


def specialized(factory: Callable[..., Any]) -> Callable[..., Any]:
    """Cache a kernel factory, and note its arguments on the kernel as the key to compiled code."""

    @cache
    @wraps(factory)
    def build(*constants: Any) -> Any:
        kernel = factory(*constants)
        kernel.constants = constants
        return kernel

    return build


@device
def owner(batch: Batch, problem: int) -> int:
    return uint32(min(uint32(problem), uint32(len(batch.progress) - 1)))


@device
def is_running(batch: Batch, problem: int) -> bool:
    return batch.progress[owner(batch, problem), STATE] == RUNNING


@device
def stretch(starts: Array, problem: int) -> tuple[int, int]:
    """A problem's first index in a table of starts, and its count."""
    first = starts[uint32(problem)]
    return first, int32(starts[uint32(problem + 1)] - first)


@device
def entry(schedule: Array, index: int) -> tuple[int, int, int]:
    """One piece of a schedule: its problem, its first row, and the row after its last."""
    at = uint32(index)
    return schedule[at, 0], schedule[at, 1], schedule[at, 2]


@device
def per_row(values: Array, row: int) -> float:
    """The row's value in an array that has either one value a row or one for all."""
    return values[min(uint32(row), uint32(len(values) - 1))]


class Storage(NamedTuple):
    """How an array of rows lies in memory. 16-bit floats reach kernels as uint16."""

    dtype: str
    aligned: bool  # whether every row is made of whole, aligned vectors of four

    @property
    def narrow(self) -> bool:
        """Whether float32 holds its values."""
        return self.dtype in ("float16", "bfloat16", "float32")


@cache
def widener(dtype: str) -> Any:
    """`widen(stored)`: an element as float32 if that holds it, else as float64."""
    is_half, is_bfloat, is_single = dtype == "float16", dtype == "bfloat16", dtype == "float32"

    @device
    def widen(stored: Any) -> Any:
        if is_half:
            return from_half(stored)
        if is_bfloat:
            return bits_float32(int32(stored << 16))
        if is_single:
            return float32(stored)
        return float64(stored)

    return widen


@cache
def reader(dtype: str) -> Any:
    """`read(points, row, feature)`: a widened element."""
    widen = widener(dtype)

    @device
    def read(points: Array, row: int, feature: int) -> float:
        return widen(points[uint32(row), uint32(feature)])

    return read


@cache
def quad_reader(storage: Storage) -> Any:
    """`read4(points, row, feature)`: four elements, from a multiple of four on.

    Past the row's end it gives some of the row's elements again.
    """
    widen, aligned = widener(storage.dtype), storage.aligned

    @device
    def read4(points: Array, row: int, feature: int) -> tuple[Any, Any, Any, Any]:
        at, first, last = uint32(row), uint32(feature), uint32(points.shape[1] - 1)
        if aligned:
            a, b, c, d = load4(points, (at, uint32(min(first, uint32(last - 3)))))
        else:
            a = points[at, uint32(min(first, last))]
            b = points[at, uint32(min(uint32(first + 1), last))]
            c = points[at, uint32(min(uint32(first + 2), last))]
            d = points[at, uint32(min(uint32(first + 3), last))]
        return widen(a), widen(b), widen(c), widen(d)

    return read4
