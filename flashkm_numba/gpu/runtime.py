"""What the host code needs from a device. `launch` has the real one; the course has an emulator."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from flashkm_numba.gpu.kernels.common import Storage
from flashkm_numba.gpu.plan import Device
from flashkm_numba.interface import Array

Launch = Callable[[], None]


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

    def bind(self, kernel: Any, blocks: int, threads: int, *args: Any, shared: int = 0) -> Launch:
        """A launch that is ready to be made any number of times."""

    def filler(self, array: Array, byte: int) -> Launch:
        """A launch that sets every byte of a contiguous array."""

    def upload(self, array: Array, dtype: Any = None) -> Array:
        """A C-ordered copy on the device, of an array here or there."""

    def copy(self, target: Array, source: Array) -> None:
        """Copy between two C-ordered arrays of one dtype on the device."""

    def download(self, array: Array) -> NDArray[Any]:
        """The array on the host."""

    def lane(self) -> Lane:
        """A new lane."""

    def free_bytes(self) -> int:
        """How much more can be allocated."""

    def table(self, make: Callable[..., NDArray[Any]], *args: Any) -> Array:
        """`make(*args)` on the device, for reading only. Arrays in `args` hold integers."""

    def replayable(self, step: Launch) -> Launch:
        """A quicker way to repeat the launches that `step` makes."""


def as_stored(points: Array) -> Array:
    """The rows as kernels take them: types that Numba lacks are viewed as integers."""
    if points.dtype.kind in "fV" and points.dtype.itemsize == 2:
        return points.view(np.uint16)
    return points.view(np.uint8) if points.dtype.kind == "b" else points


@cache
def _name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # which NumPy works out anew each time, in microseconds


def storage_of(array: Array) -> Storage:
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    whole = array.flags.c_contiguous and array.shape[1] % 4 == 0
    return Storage(_name(array.dtype), whole and address % (4 * array.itemsize) == 0)


def as_int32(values: NDArray[Any]) -> NDArray[np.int32]:
    return values.astype(np.int32)


def same(values: NDArray[Any]) -> NDArray[Any]:
    return values


def nothing(dtype: str, ndim: int) -> NDArray[Any]:
    return np.empty((0,) * ndim, dtype)


def ones(count: int) -> NDArray[np.float64]:
    return np.ones(count)


def run_all(launches: list[Launch]) -> None:
    for launch in launches:
        launch()
