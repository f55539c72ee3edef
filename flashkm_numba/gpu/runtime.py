"""What the host code needs from a device. `launch` has the real one; the course has an emulator."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from flashkm_numba.gpu.plan import Device
from flashkm_numba.gpu.recipe import WIDEST_LOAD, Form, Recipe, Slot, Steps
from flashkm_numba.interface import Array, Indices, Scattered

Bases = tuple[int, ...]


class Copy(NamedTuple):
    """Between a C-ordered array on the device and one of any dtype and strides on the host."""

    device: Array
    host: NDArray[Any]
    upward: bool = True  # to the device


class Lane(Protocol):
    """Copies that run beside the launches."""

    def start(self, copies: list[Copy]) -> None:
        """Return at once. The copies wait for the launches made so far, and for no later ones."""

    def wait(self) -> None:
        """Return when every copy is complete."""


class Runtime(Protocol):
    """Arrays and launches, all ordered on one stream."""

    xp: Any  # the array module
    device: Device

    def address(self, array: Array) -> int:
        """Of the first element."""

    def allocate(self, n_bytes: int) -> tuple[int, Any]:
        """Scratch memory: its address, and the object that owns it."""

    def recipe(
        self, write: Callable[..., Any], facts: tuple[Any, ...], forms: tuple[Form | None, ...]
    ) -> tuple[Recipe, Array]:
        """The writer's recipe, and its tables on the device. Arrays among the facts are int64."""

    def run(self, steps: Steps, bases: Bases) -> None:
        """Queue the steps."""

    def fetch(self, slot: Slot, bases: Bases) -> NDArray[Any]:
        """A contiguous slot on the host."""

    def upload(self, array: Array, dtype: Any = None) -> Array:
        """A C-ordered copy on the device, of an array here or there."""

    def download(self, array: Array) -> NDArray[Any]:
        """The array on the host."""

    def lane(self) -> Lane:
        """A new lane."""

    def free_bytes(self) -> int:
        """How much more can be allocated."""


class Apart(NamedTuple):
    """`interface.Scattered` rows as a program's input: the entries of a kernel's `Directory`."""

    entries: Array
    form: Form  # after the offset; its strides tell only what alignment all rows share

    @classmethod
    def of(cls, runtime: Runtime, rows: Scattered, starts: Indices) -> "Apart":
        entries = rows.places.copy()
        entries[:, 0] -= starts[:-1] * entries[:, 1]
        step = int(np.gcd.reduce(entries[:, :2], axis=None, initial=WIDEST_LOAD))
        unit = rows.itemsize * bool((entries[:, 2] == rows.itemsize).all())
        return cls(runtime.upload(entries), (rows.shape, (step, unit), rows.dtype, len(entries)))


class Program:
    """A recipe with its inputs and its own scratch memory. Making one runs the recipe's set-up."""

    def __init__(
        self,
        runtime: Runtime,
        write: Callable[..., Any],
        facts: tuple[Any, ...],
        *inputs: Array | None,
    ) -> None:
        forms: list[Form | None] = []
        bases = []
        for array in inputs:
            if array is None:
                address, form = 0, None
            elif type(array) is Apart:
                address, form = runtime.address(array.entries), array.form
            else:
                address, form = runtime.address(array), (array.shape, array.strides, array.dtype)
            offset = address % WIDEST_LOAD
            forms.append(form and (offset, *form))
            bases.append(address - offset)
        recipe, tables = runtime.recipe(write, facts, tuple(forms))
        scratch, memory = runtime.allocate(recipe.scratch_bytes)
        self.runtime, self.parts, self._owners = runtime, recipe.parts, (memory, tables, inputs)
        self.bases = scratch, runtime.address(tables), *bases
        runtime.run(recipe.setup, self.bases)

    def run(self, steps: Steps) -> None:
        self.runtime.run(steps, self.bases)

    def fetch(self, slot: Slot) -> NDArray[Any]:
        return self.runtime.fetch(slot, self.bases)

    def result(self) -> NDArray[Any]:
        """For a writer that returns just the slot of its result."""
        return self.runtime.fetch(self.parts, self.bases)
