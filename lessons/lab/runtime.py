"""The library's GPU back end on the emulator: its real host code and its real portable kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashkm_numba.gpu.backend import GpuBackend
from flashkm_numba.gpu.plan import Device
from flashkm_numba.gpu.runtime import Copy, Launch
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


class EmulatedRuntime:
    """A `flashkm_numba.gpu.runtime.Runtime` whose device arrays are NumPy arrays."""

    xp: Any = _Arrays()

    def __init__(self, device: Device) -> None:
        self.device = device

    def bind(self, kernel: Any, blocks: int, threads: int, *args: Any, shared: int = 0) -> Launch:
        def run() -> None:
            launch(kernel, blocks, threads, *args, shared_bytes=shared)

        return run

    def filler(self, array: NDArray[Any], byte: int) -> Launch:
        return lambda: array.view(np.uint8).fill(byte)

    def upload(self, array: NDArray[Any], dtype: Any = None) -> NDArray[Any]:
        return np.array(array, dtype, order="C")

    def copy(self, target: NDArray[Any], source: NDArray[Any]) -> None:
        target[...] = source

    def download(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.copy()

    def lane(self) -> _Lane:
        return _Lane()

    def free_bytes(self) -> int:
        return 1 << 30

    def table(self, make: Callable[..., NDArray[Any]], *args: Any) -> NDArray[Any]:
        return make(*args)

    def replayable(self, step: Launch) -> Launch:
        return step


def emulated_backend(capability: tuple[int, int] = (8, 0)) -> GpuBackend:
    """A two-multiprocessor card: (7, 0) has no `mma`, and (7, 5) is a T4."""
    return GpuBackend(EmulatedRuntime(Device(capability, 2, 48 << 10, small=True)))
