"""The library's GPU back end on the emulator: its real host code and its real portable kernels."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba.gpu.backend import GpuBackend
from flashkm_numba.gpu.plan import Device
from flashkm_numba.gpu.recipe import Call, Duplicate, Fill, Recipe, Slot, Steps
from flashkm_numba.gpu.runtime import Bases, Copy
from lessons.lab.emulator import launch

_GARBAGE = 0x5A


class _Arrays:
    """NumPy, except that `empty` holds garbage, as memory from a GPU's pool does."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def empty(shape: Any, dtype: Any) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        array.view(np.uint8)[...] = _GARBAGE
        return array


class _Lane:
    """Each copy spoils its target as early as a real one could, and ends as late."""

    def __init__(self) -> None:
        self._moves: list[tuple[NDArray[Any], NDArray[Any]]] = []

    def start(self, copies: list[Copy]) -> None:
        for device, host, upward in copies:
            target, source = (device, host) if upward else (host, device)
            target.view(np.uint8)[...] = _GARBAGE
            self._moves.append((target, source))

    def wait(self) -> None:
        for target, source in self._moves:
            target[...] = source
        self._moves = []


def resolved(argument: Any, bases: Bases) -> Any:
    """A kernel's argument, with the array at its address in place of each slot."""
    if isinstance(argument, Slot):
        layout = {"shape": argument.shape, "strides": argument.strides, "version": 3}
        data = {"data": (bases[argument.base] + argument.offset, False)}
        interface = layout | data | {"typestr": argument.dtype.str}
        return np.asarray(SimpleNamespace(__array_interface__=interface))
    if isinstance(argument, tuple):
        return tuple.__new__(type(argument), (resolved(member, bases) for member in argument))
    return argument


class EmulatedRuntime:
    """A `flashkm_numba.gpu.runtime.Runtime` whose device arrays are NumPy arrays."""

    xp: Any = _Arrays()

    def __init__(self, device: Device) -> None:
        self.device = device

    def address(self, array: NDArray[Any]) -> int:
        return array.ctypes.data

    def allocate(self, n_bytes: int) -> tuple[int, Any]:
        memory = self.xp.empty(n_bytes, np.uint8)
        return memory.ctypes.data, memory

    def recipe(self, write: Callable[..., Any], facts: Any, forms: Any) -> tuple[Recipe, Any]:
        recipe = Recipe(self.device, write, facts, forms)
        return recipe, recipe.take_tables()

    def run(self, steps: Steps, bases: Bases) -> None:
        for step in steps:
            match step:
                case Call(kernel, blocks, threads, arguments, shared):
                    launch(
                        kernel, blocks, threads, *resolved(arguments, bases), shared_bytes=shared
                    )
                case Fill(target, byte):
                    resolved(target, bases).view(np.uint8).fill(byte)
                case Duplicate(target, source):
                    resolved(target, bases)[...] = resolved(source, bases)

    def fetch(self, slot: Slot, bases: Bases) -> NDArray[Any]:
        return np.array(resolved(slot, bases))

    def upload(self, array: NDArray[Any], dtype: Any = None) -> NDArray[Any]:
        return np.array(array, dtype, order="C")

    def download(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.copy()

    def lane(self) -> _Lane:
        return _Lane()

    def free_bytes(self) -> int:
        return 1 << 30


def emulated_backend(capability: tuple[int, int] = (8, 0)) -> GpuBackend:
    """A two-multiprocessor card: (7, 0) has no `mma`, and (7, 5) is a T4."""
    return GpuBackend(EmulatedRuntime(Device(capability, 2, 48 << 10, small=True)))
