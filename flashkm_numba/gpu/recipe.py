"""Launches and buffers, written down for one shape of input before any memory exists.

Working out a fit's launches takes Python longer than a small fit takes the GPU. A *recipe* names
each array by its offset from some base, so it serves every later call on inputs of that shape,
wherever they lie. A `runtime.Program` is a recipe that has been given its bases.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashkm_numba.gpu.plan import Device

SCRATCH, TABLES, FIRST_INPUT = 0, 1, 2  # the bases
WIDEST_LOAD = 32  # bytes; an input's offset is its address modulo this
_ALIGNMENT = 256

Form = tuple[Any, ...]  # the fields of a `Slot` after its base


@lru_cache(maxsize=1024)
def _row_major(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Slot:
    """An array whose address is known only relative to a base."""

    base: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    n_entries: int = 0  # if there are any, the address is that of a directory; see `runtime.Apart`

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def contiguous(self) -> bool:
        wanted = _row_major(self.shape, self.dtype.itemsize)
        return self.strides == wanted or all(
            n <= 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True)
        )

    def flat(self) -> "Slot":
        return replace(self, shape=(self.size,), strides=(self.dtype.itemsize,))

    def split(self, count: int) -> tuple["Slot", "Slot"]:
        """The first so many along the first axis, and the others."""
        head, rest = (count, *self.shape[1:]), (len(self) - count, *self.shape[1:])
        offset = self.offset + count * self.strides[0]
        return replace(self, shape=head), replace(self, offset=offset, shape=rest)

    def lines(self) -> list["Slot"]:
        """The parts along the first axis."""
        step, shape, strides = self.strides[0], self.shape[1:], self.strides[1:]
        offsets = (self.offset + i * step for i in range(len(self)))
        return [Slot(self.base, offset, shape, strides, self.dtype) for offset in offsets]

    def view(self, dtype: Any) -> "Slot":
        """As another type. One of another size changes the last axis, which must be contiguous."""
        dtype, (*shape, length), (*strides, step) = np.dtype(dtype), self.shape, self.strides
        old, new = self.dtype.itemsize, dtype.itemsize
        shape, strides = [*shape, length * old // new], [*strides, step * new // old]
        return replace(self, shape=tuple(shape), strides=tuple(strides), dtype=dtype)


class Call(NamedTuple):
    """A kernel's launch. Its arguments are slots, numbers and tuples of them."""

    kernel: Any
    blocks: int
    threads: int
    arguments: tuple[Any, ...]
    shared: int


class Fill(NamedTuple):
    """Set every byte of a contiguous slot."""

    target: Slot
    byte: int


class Duplicate(NamedTuple):
    """Copy one contiguous slot to another."""

    target: Slot
    source: Slot


Step = Call | Fill | Duplicate


def call(kernel: Any, blocks: int, threads: int, *arguments: Any, shared: int = 0) -> Call:
    return Call(kernel, blocks, threads, arguments, shared)


class Steps(list[Step]):
    """Steps that always run together."""

    packed: Any = None  # whatever the runtime derives from them
    _halves: "tuple[Steps, Steps] | None" = None

    def cut(self, count: int) -> "tuple[Steps, Steps]":
        """The first so many, and the others. The count must be the same in every call."""
        self._halves = self._halves or (Steps(self[:count]), Steps(self[count:]))
        return self._halves


class Recipe:
    """What a *writer*, `write(recipe, *facts, *inputs)`, fills in.

    A writer is a pure function of its facts, and of the forms of its inputs, which it gets as slots
    (or as None). What it returns becomes `parts`: further steps, and the slots of results.
    """

    def __init__(
        self,
        device: Device,
        write: Callable[..., Any],
        facts: tuple[Any, ...],
        forms: tuple[Form | None, ...],
    ) -> None:
        self.device = device
        self.setup = Steps()  # they run as soon as a program is made
        self._sizes, self._tables = [0, 0], list[tuple[Slot, NDArray[Any]]]()
        inputs = [form and Slot(base, *form) for base, form in enumerate(forms, FIRST_INPUT)]
        self.parts = write(self, *facts, *inputs)
        self.scratch_bytes = self._sizes[SCRATCH]

    def all_steps(self) -> list[Step]:
        """Those of the set-up, and those among the parts."""
        parts = self.parts if isinstance(self.parts, tuple) else ()
        return [step for part in (self.setup, *parts) if isinstance(part, Steps) for step in part]

    def _place(self, base: int, shape: int | tuple[int, ...], dtype: Any) -> Slot:
        shape, dtype = shape if isinstance(shape, tuple) else (shape,), np.dtype(dtype)
        slot = Slot(base, self._sizes[base], shape, _row_major(shape, dtype.itemsize), dtype)
        self._sizes[base] += slot.nbytes + -slot.nbytes % _ALIGNMENT
        return slot

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> Slot:
        return self._place(SCRATCH, shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Slot:
        """Scratch that the set-up clears."""
        slot = self.empty(shape, dtype)
        self.setup.append(Fill(slot, 0))
        return slot

    def table(self, values: Any, dtype: Any = np.int32) -> Slot:
        """Constants, which all programs of this recipe share."""
        values = np.ascontiguousarray(values, dtype)
        slot = self._place(TABLES, values.shape, dtype)
        self._tables.append((slot, values))
        return slot

    def take_tables(self) -> NDArray[np.uint8]:
        """What belongs at the base of the tables. The recipe then forgets it."""
        whole = np.zeros(self._sizes[TABLES], np.uint8)
        while self._tables:
            slot, values = self._tables.pop()
            whole[slot.offset : slot.offset + slot.nbytes] = values.reshape(-1).view(np.uint8)
        return whole
