"""Arrays as a kernel sees them: every access is checked, and counted if the launch counts."""

from collections.abc import Callable, Iterator, Sequence
from math import isnan, prod
from operator import index as as_integer
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lessons.lab.emulator.faults import (
    KernelFault,
    Misaligned,
    OutOfBounds,
    UninitializedRead,
    here,
)
from lessons.lab.emulator.races import Memory
from lessons.lab.emulator.scalars import cast_to
from lessons.lab.emulator.threads import Stamp, now


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The steps, in elements, of a contiguous array."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


class View:
    """A strided window on flat `data`. Subclasses say what loading and storing involve."""

    data: Any

    def __init__(
        self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], steps: tuple[int, ...]
    ) -> None:
        self.name, self.dtype, self.itemsize = name, dtype, dtype.itemsize
        self.cast = cast_to(dtype)
        self.shape, self.steps, self.ndim, self.start = shape, steps, len(shape), 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(step * self.itemsize for step in self.steps)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError

    def locate(self, index: Any) -> Any:
        """The position in `data` of one element, or else the view that the index selects."""
        if type(index) is int:
            if self.ndim == 1 and 0 <= index < self.shape[0]:
                return self.start + index * self.steps[0]
        elif type(index) is tuple and len(index) == 2 == self.ndim:
            row, column = index
            if type(row) is type(column) is int:
                (n_rows, n_columns), (down, across) = self.shape, self.steps
                if 0 <= row < n_rows and 0 <= column < n_columns:
                    return self.start + row * down + column * across
        return self._locate_any(index if type(index) is tuple else (index,))

    def _locate_any(self, index: tuple[Any, ...]) -> Any:
        if len(index) > self.ndim:
            raise IndexError(f"{len(index)} indices for {self.name}, of shape {self.shape}")
        start, shape, steps = self.start, [], []
        for item, extent, step in zip(index, self.shape, self.steps, strict=False):
            if type(item) is slice:
                first, stop, stride = item.indices(extent)
                start += first * step
                shape.append(len(range(first, stop, stride)))
                steps.append(stride * step)
            elif 0 <= item < extent:
                start += as_integer(item) * step
            else:
                raise self._outside(index)
        if len(index) == self.ndim and not shape:
            return start
        rest = slice(len(index), None)
        return self._window(start, (*shape, *self.shape[rest]), (*steps, *self.steps[rest]))

    def _window(self, start: int, shape: tuple[int, ...], steps: tuple[int, ...]) -> Self:
        view = object.__new__(type(self))
        view.__dict__ = self.__dict__.copy()
        view.start, view.shape, view.steps, view.ndim = start, shape, steps, len(shape)
        return view

    def reshape(self, *shape: Any) -> Self:
        shape = shape[0] if type(shape[0]) is tuple else shape
        if self.steps != row_major(self.shape) or prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.name} from {self.shape} to {shape}")
        return self._window(self.start, shape, row_major(shape))

    def _fill(self, value: Any) -> None:
        for index in np.ndindex(self.shape):
            self[index] = value[index] if isinstance(value, View) else value  # type: ignore[index]

    def _locate_run(self, index: Any, n: int) -> int:
        at: int = self.locate(index)
        index = index if type(index) is tuple else (index,)
        if index[-1] + n > self.shape[-1]:
            raise self._outside((*index[:-1], f"{index[-1]}:{index[-1] + n}"))
        if n > 1 and self.steps[-1] != 1:
            raise fault(Misaligned, f"A vector access needs adjacent elements of {self.name}.")
        return at

    def _outside(self, index: tuple[Any, ...]) -> KernelFault:
        element = f"{self.name}[{', '.join(map(str, index))}]"
        return fault(OutOfBounds, f"{element} is out of bounds: the shape is {self.shape}.")


def fault(kind: type[KernelFault], problem: str) -> KernelFault:
    """A fault of the running thread on its current line."""
    return kind(problem, (str(now.thread), here()))


class LocalArray(View):
    """An array that belongs to one thread. None marks an element that was never written."""

    def __getitem__(self, index: Any) -> Any:
        at = self.locate(index)
        if type(at) is not int:
            return at
        value = self.data[at]
        if value is None:
            problem = f"Element {index} of local array {self.name} is read before it is written."
            raise fault(UninitializedRead, problem)
        return value

    def __setitem__(self, index: Any, value: Any) -> None:
        at = self.locate(index)
        if type(at) is int:
            self.data[at] = value if type(value) is self.cast else self.cast(value)
        else:
            at._fill(value)

    def fresh(self) -> Self:
        """An unwritten array of the same name and layout."""
        array = self._window(0, self.shape, self.steps)
        array.data = [None] * self.size
        return array

    def load_run(self, index: Any, n: int) -> tuple[Any, ...]:
        return tuple(self._window(self._locate_run(index, n), (n,), (1,)))

    def store_run(self, index: Any, values: Sequence[Any]) -> None:
        at = self._locate_run(index, len(values))
        self.data[at : at + len(values)] = map(self.cast, values)


class Array(View):
    """An array in global or shared memory. `origin` is the byte address of `flat[0]`."""

    def place(self, flat: NDArray[Any], memory: Memory, origin: int, start: int = 0) -> Self:
        # A memoryview yields Python integers, and is quicker than NumPy at it.
        self.flat, self.data = flat, flat.data if flat.dtype.kind in "iub" else flat
        self.memory, self.origin, self.start = memory, origin, start
        self.layout = (start, self.shape, self.steps)
        return self

    def view(self, dtype: Any) -> "Array":
        """The same bytes as another type; the last axis must be contiguous."""
        dtype = np.dtype(dtype)
        size = dtype.itemsize
        shape = (*self.shape[:-1], self.shape[-1] * self.itemsize // size)
        steps = (*(stride // size for stride in self.strides[:-1]), 1)
        origin = self.origin + self.start * self.itemsize
        if self.steps[-1] != 1 or any(n % size for n in (origin, *self.strides[:-1])):
            raise fault(Misaligned, f"{self.name} is not laid out for a view as {dtype}.")
        raw = self.flat[self.start :].view(np.uint8)
        flat = raw[: len(raw) // size * size].view(dtype)
        return Array(self.name, dtype, shape, steps).place(flat, self.memory, origin)

    def element(self, address: int) -> str:
        """The element at this address, as an index into the whole array."""
        start, shape, steps = self.layout
        rest, index = (address - self.origin) // self.itemsize - start, [0] * len(shape)
        for axis in sorted(range(len(shape)), key=lambda axis: -abs(steps[axis])):
            if shape[axis] > 1 and steps[axis]:
                index[axis], rest = divmod(rest, steps[axis])
        return f"{self.name}[{', '.join(map(str, index))}]"

    def __getitem__(self, index: Any) -> Any:
        at = self.locate(index)
        if type(at) is not int:
            return at
        address, memory, tally = self.origin + at * self.itemsize, self.memory, now.tally
        stamp = tally.access(self, "load", address, self.itemsize) if tally else now.stamp
        # `_note_load`, spelled out: this is the emulator's hottest path.
        if address in memory.writes:
            memory.check_load(self, address, memory.writes[address])
        elif memory.defined is not None and not memory.defined[address]:
            raise self._undefined(address)
        memory.reads[address].append(stamp)
        return self.data[at]

    def __setitem__(self, index: Any, value: Any) -> None:
        at = self.locate(index)
        if type(at) is int:
            self._store(at, value, self._stamp("store", at, 1))
        else:
            at._fill(value)

    def load_run(self, index: Any, n: int) -> tuple[Any, ...]:
        """`n` consecutive elements of the last axis, as one vector load."""
        at = self._locate_vector(index, n)
        stamp, first = self._stamp("load", at, n), self.origin + at * self.itemsize
        for address in range(first, first + n * self.itemsize, self.itemsize):
            self._note_load(address, stamp)
        return tuple(self.data[at : at + n])

    def store_run(self, index: Any, values: Sequence[Any]) -> None:
        """Write consecutive elements of the last axis, as one vector store."""
        at = self._locate_vector(index, len(values))
        stamp = self._stamp("store", at, len(values))
        for offset, value in enumerate(values):
            self._store(at + offset, value, stamp)

    def update(self, index: Any, operation: Callable[[Any, Any], Any], operand: Any) -> Any:
        """Atomically replace an element by `operation(old, operand)`, and give the old value."""
        at = self.locate(index)
        if type(at) is not int:
            raise IndexError(f"an atomic on {self.name} needs {self.ndim} indices, as a tuple")
        address, memory = self.origin + at * self.itemsize, self.memory
        if memory.defined is None:
            now.block.used_global_atomic = True
        elif not memory.defined[address]:
            raise self._undefined(address)
        memory.atomic(self, address, self._stamp("atomic", at, 1))
        old = self.data[at]
        self.data[at] = self.cast(operation(old, self.cast(operand)))
        return old

    def _locate_vector(self, index: Any, n: int) -> int:
        at, width = self._locate_run(index, n), n * self.itemsize
        address = self.origin + at * self.itemsize
        if address % width:
            problem = f"{self.element(address)} is not aligned for a {width}-byte access."
            raise fault(Misaligned, problem)
        return at

    def _stamp(self, kind: str, at: int, n: int) -> Stamp:
        if now.tally:
            return now.tally.access(self, kind, self.origin + at * self.itemsize, n * self.itemsize)
        return now.stamp

    def _note_load(self, address: int, stamp: Stamp) -> None:
        memory = self.memory
        if address in memory.writes:
            memory.check_load(self, address, memory.writes[address])
        elif memory.defined is not None and not memory.defined[address]:
            raise self._undefined(address)
        memory.reads[address].append(stamp)

    def _store(self, at: int, value: Any, stamp: Stamp) -> None:
        address, memory, old = self.origin + at * self.itemsize, self.memory, self.data[at]
        self.data[at] = new = value if type(value) is self.cast else self.cast(value)
        if address in memory.writes or address in memory.reads:
            changed = old != new and not (isnan(old) and isnan(new))
            memory.store(self, address, stamp, changed)
        else:
            memory.writes[address] = stamp
        if memory.defined is not None:
            memory.defined[address : address + self.itemsize] = b"\1" * self.itemsize

    def _undefined(self, address: int) -> KernelFault:
        return fault(
            UninitializedRead,
            f"{self.element(address)} in shared memory is read before any thread has written it: "
            "a store is missing, or the barrier after it.",
        )
