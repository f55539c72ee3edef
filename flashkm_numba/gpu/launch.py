"""The real device: CuPy's memory and streams, and launches that bypass Numba's dispatcher.

The dispatcher costs about 45 microseconds a launch. Here arguments are packed once, the driver is
called directly, and a repeated step becomes a CUDA graph.
"""

import struct
from array import array as word_array
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from flashkm_numba.gpu.compiled import machine_code
from flashkm_numba.gpu.plan import Device
from flashkm_numba.gpu.runtime import Launch
from flashkm_numba.gpu.staging import StagedLane, copy_to_device
from flashkm_numba.interface import Array

_DYNAMIC_SHARED = cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_PARAMETER_BUFFER, _PARAMETER_SIZE, _PARAMETER_END = 1, 2, 0
_STEPS_BEFORE_A_GRAPH = 1  # the first step allocates and compiles, which a recording must not


@cache
def _limits(device_id: int) -> Device:
    card = cupy.cuda.runtime.getDeviceProperties(device_id)
    return Device(
        (card["major"], card["minor"]), card["multiProcessorCount"], card["sharedMemPerBlockOptin"]
    )


_loaded: dict[tuple[Any, ...], tuple[Any, Any]] = {}


def _load(kernel: Any, arguments: tuple[Any, ...], shared: int, device_id: int) -> tuple[Any, Any]:
    """The driver's handle of the kernel, and the CuPy object that keeps it loaded."""
    name, cubin = machine_code(kernel, arguments, _limits(device_id).capability)
    module = cupy.cuda.Module()
    module.load(cubin)
    function = module.get_function(name)
    if shared:
        cupy.cuda.driver.funcSetAttribute(function.ptr, _DYNAMIC_SHARED, shared)
    return driver.CUfunction(function.ptr), function


def _flatten(arguments: tuple[Any, ...], words: list[int], kinds: list[Any]) -> None:
    """Lay arguments out in 64-bit words as Numba's kernels expect them, and note their types."""
    for value in arguments:
        kind: Any = type(value)
        if kind is int:
            words.append(value)
        elif kind is float:
            words += struct.unpack("q", struct.pack("d", value))
        elif issubclass(kind, tuple):
            _flatten(value, words, kinds)
        else:
            shape = value.shape
            words += 0, 0, value.size, value.itemsize, value.data.ptr, *shape, *value.strides
            kind = value.dtype, len(shape), value.flags.c_contiguous
        kinds.append(kind)


@lru_cache(maxsize=64)
def _table(device_id: int, make: Callable[..., NDArray[Any]], *key: Any) -> Array:
    args = [np.frombuffer(k[1], np.int64).reshape(k[0]) if type(k) is tuple else k for k in key]
    table = cupy.asarray(make(*args))
    cupy.cuda.get_current_stream().synchronize()  # later calls may be on other streams
    return table


class CudaRuntime:
    """A `Runtime` on CuPy's current device and stream."""

    xp = cupy

    def __init__(self) -> None:
        self.device_id = cupy.cuda.runtime.getDevice()
        self.device = _limits(self.device_id)
        self.stream = cupy.cuda.get_current_stream()
        self._target = self.stream.ptr  # where launches go; elsewhere while a graph is recorded

    def bind(self, kernel: Any, blocks: int, threads: int, *args: Any, shared: int = 0) -> Launch:
        words: list[int] = []
        kinds = [kernel.py_func, shared, self.device_id]
        _flatten(args, words, kinds)
        key = tuple(kinds)
        function, _ = _loaded.get(key) or _loaded.setdefault(
            key, _load(kernel, args, shared, self.device_id)
        )
        size = 8 * len(words)
        buffer = word_array("q", [*words, size, _PARAMETER_BUFFER, 0, _PARAMETER_SIZE, 0, 0])
        address = buffer.buffer_info()[0]
        buffer[-4], buffer[-2], buffer[-1] = address, address + size, _PARAMETER_END
        options = address + size + 8

        def launch(_kept_alive: Any = (args, buffer)) -> None:
            (status,) = driver.cuLaunchKernel(
                function, blocks, 1, 1, threads, 1, 1, shared, self._target, 0, options
            )
            if status:
                raise RuntimeError(f"Launching {kernel.py_func.__name__} failed: {status.name}")

        return launch

    def filler(self, array: Array, byte: int) -> Launch:
        fill = partial(cupy.cuda.runtime.memsetAsync, array.data.ptr, byte, array.nbytes)

        def launch(_kept_alive: Any = array) -> None:
            fill(self._target)

        return launch

    def upload(self, array: Array, dtype: Any = None) -> Array:
        copy = cupy.empty(array.shape, array.dtype if dtype is None else dtype)
        if not isinstance(array, cupy.ndarray):
            copy_to_device(copy, array, self.stream)
        elif array.flags.c_contiguous and array.dtype == copy.dtype:
            self.copy(copy, array)
        else:
            copy[...] = array
        return copy

    def copy(self, target: Array, source: Array) -> None:
        target.data.copy_from_device_async(source.data, source.nbytes, self.stream)

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(cupy.asnumpy(array, self.stream))

    def lane(self) -> StagedLane:
        return StagedLane(self.stream)

    def free_bytes(self) -> int:
        pool = cupy.get_default_memory_pool()
        free = int(cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes())
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def table(self, make: Callable[..., NDArray[Any]], *args: Any) -> Array:
        key = [
            (a.shape, a.astype(np.int64, copy=False).tobytes()) if isinstance(a, np.ndarray) else a
            for a in args
        ]
        return _table(self.device_id, make, *key)

    def replayable(self, step: Launch) -> Launch:
        n_calls, graph = 0, None

        def replay() -> None:
            nonlocal n_calls, graph
            n_calls += 1
            if n_calls <= _STEPS_BEFORE_A_GRAPH:
                step()
            else:
                graph = graph or self._record(step)
                graph.launch(self.stream)

        return replay

    def _record(self, step: Launch) -> Any:
        """The default stream cannot be captured, so a graph is recorded on a stream of its own."""
        recorder = cupy.cuda.Stream(non_blocking=True)
        recorder.begin_capture()
        self._target = recorder.ptr
        try:
            step()
        finally:
            self._target = self.stream.ptr
            graph = recorder.end_capture()
        return graph
