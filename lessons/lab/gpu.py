"""The `gpu` object that a stage's host code is given, and its emulated form."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lessons.lab import emulator
from lessons.lab.emulator import BadLaunch, Report


def blocks_for(n_items: int, per_block: int) -> int:
    """The fewest blocks that cover `n_items`: a division that rounds up."""
    return -(-n_items // per_block)


class DeviceArray:
    """An array in GPU memory. Host code may slice it and hand it to kernels, but not read it."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self.shape: tuple[int, ...] = tuple(raw.shape)
        self.dtype: np.dtype[Any] = raw.dtype
        self.size = prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "DeviceArray":
        items = index if isinstance(index, tuple) else (index,)
        if len(items) == len(self.shape) and not any(isinstance(i, slice) for i in items):
            raise TypeError("The host cannot read GPU memory. Copy it with gpu.to_host(array).")
        return DeviceArray(self.raw[index])

    def __array__(self, *_: Any, **__: Any) -> NDArray[Any]:
        raise TypeError("NumPy cannot read GPU memory. Copy it with gpu.to_host(array).")

    def reshape(self, *shape: int) -> "DeviceArray":
        return DeviceArray(self.raw.reshape(*shape))

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"


@dataclass
class Launch:
    """One kernel launch. `report` is the emulator's, and is empty on a real GPU."""

    kernel: Any
    grid: Any
    block: Any
    args: tuple[Any, ...]
    shared_bytes: int = 0
    once_per_fit: bool = False
    report: Report = field(default_factory=Report)

    @property
    def name(self) -> str:
        return str(self.kernel.py_func.__name__)


def _unwrap(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        raise BadLaunch("A kernel was given a NumPy array. Copy it with gpu.to_device(array).")
    if isinstance(value, tuple):
        items = map(_unwrap, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value.raw if isinstance(value, DeviceArray) else value


class Gpu(ABC):
    """Allocates and launches, and remembers both. Nothing is freed while a stage runs."""

    n_multiprocessors: int

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.allocated_bytes = 0
        self._once_per_fit = False

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """Like `np.empty`: the array holds junk."""
        return self._track(self._empty(shape, np.dtype(dtype)))

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        array = self.empty(shape, dtype)
        self._clear(array.raw)
        return array

    def to_device(self, array: NDArray[Any]) -> DeviceArray:
        return self._track(self._upload(np.ascontiguousarray(array)))

    def launch(self, kernel: Any, grid: Any, block: Any, *args: Any, shared_bytes: int = 0) -> None:
        """What Numba spells `kernel[grid, block](*args)`."""
        launch = Launch(kernel, grid, block, _unwrap(args), shared_bytes, self._once_per_fit)
        self._run(launch)
        self.launches.append(launch)

    @contextmanager
    def once_per_fit(self) -> Iterator[None]:
        """Mark work that depends on the points alone, which iterations are not charged for."""
        self._once_per_fit = True
        try:
            yield
        finally:
            self._once_per_fit = False

    def _track(self, raw: Any) -> DeviceArray:
        array = DeviceArray(raw)
        self.allocated_bytes += array.nbytes
        return array

    @abstractmethod
    def to_host(self, array: DeviceArray) -> NDArray[Any]:
        """Wait for the kernels launched so far, and copy the array back."""

    @abstractmethod
    def _empty(self, shape: int | tuple[int, ...], dtype: np.dtype[Any]) -> Any: ...

    @abstractmethod
    def _clear(self, raw: Any) -> None: ...

    @abstractmethod
    def _upload(self, array: NDArray[Any]) -> Any: ...

    @abstractmethod
    def _run(self, launch: Launch) -> None: ...


class EmulatedGpu(Gpu):
    """Runs kernels on the emulator. `count` and `seed` are those of `emulator.launch`."""

    n_multiprocessors = 2

    def __init__(self, count: bool = False, seed: int | None = None) -> None:
        super().__init__()
        self.count, self.seed = count, seed

    def to_host(self, array: DeviceArray) -> NDArray[Any]:
        return np.array(array.raw)

    def _empty(self, shape: int | tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        # Fresh pages happen to be zero, which would hide an element that no thread writes.
        return np.full(shape, np.nan if dtype.kind == "f" else -1).astype(dtype)

    def _clear(self, raw: Any) -> None:
        raw[...] = 0

    def _upload(self, array: NDArray[Any]) -> Any:
        return array.copy()

    def _run(self, launch: Launch) -> None:
        launch.report = emulator.launch(
            launch.kernel,
            launch.grid,
            launch.block,
            *launch.args,
            shared_bytes=launch.shared_bytes,
            count=self.count,
            seed=self.seed,
        )
