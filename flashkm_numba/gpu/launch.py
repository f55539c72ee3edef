"""The real device: CuPy's memory and streams, and launches that bypass Numba's dispatcher.

The dispatcher costs about 45 microseconds a launch. Here arguments are packed once, the driver is
called directly, and a repeated step becomes a CUDA graph.
"""

import struct
from array import array as word_array
from collections.abc import Callable
from functools import cache, lru_cache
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

_pack_int, _pack_float = struct.Struct("q").pack, struct.Struct("d").pack
# Two null pointers, then the size, the item size, the address, the shape and the strides.
_PACK_ARRAY = [struct.Struct(f"16x{3 + 2 * ndim}q").pack for ndim in range(8)]

# Tables outlive a call. Cut from a large block of the caller's pool, one would keep all of it.
_TABLE_POOL = cupy.cuda.MemoryPool()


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


_Packed = tuple[bytes, Any, Any]  # an argument's words, its type, and itself to keep its id taken


def _pack(arguments: tuple[Any, ...], known: dict[int, _Packed]) -> tuple[bytes, tuple[Any, ...]]:
    """The arguments in 64-bit words as Numba's kernels expect them, and their types."""
    parts, kinds = [], []
    for value in arguments:
        kind: Any = type(value)
        if kind is int:
            words = _pack_int(value)
        elif kind is float:
            words = _pack_float(value)
        elif packed := known.get(id(value)):
            words, kind, _ = packed
        else:
            if isinstance(value, tuple):
                words, members = _pack(value, known)
                kind = kind, members
            else:
                shape = value.shape
                words = _PACK_ARRAY[len(shape)](
                    value.size, value.itemsize, value.data.ptr, *shape, *value.strides
                )
                kind = value.dtype, len(shape), value.flags.c_contiguous
            known[id(value)] = words, kind, value
        parts.append(words)
        kinds.append(kind)
    return b"".join(parts), tuple(kinds)


@lru_cache(maxsize=64)
def _table(device_id: int, make: Callable[..., NDArray[Any]], *key: Any) -> Array:
    args = [np.frombuffer(k[1], np.int64).reshape(k[0]) if type(k) is tuple else k for k in key]
    with cupy.cuda.using_allocator(_TABLE_POOL.malloc):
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
        # Kernels that are bound together share most arguments. Any launch empties this, so that it
        # keeps no array alive.
        self._packed: dict[int, _Packed] = {}

    def bind(self, kernel: Any, blocks: int, threads: int, *args: Any, shared: int = 0) -> Launch:
        words, kinds = _pack(args, self._packed)
        key = kernel.py_func, shared, self.device_id, kinds
        function, _ = _loaded.get(key) or _loaded.setdefault(
            key, _load(kernel, args, shared, self.device_id)
        )
        buffer, size = word_array("q", words), len(words)
        buffer.extend((size, _PARAMETER_BUFFER, 0, _PARAMETER_SIZE, 0, _PARAMETER_END))
        address = buffer.buffer_info()[0]
        buffer[-4], buffer[-2] = address, address + size
        options = address + size + 8

        def launch(_kept_alive: Any = (args, buffer)) -> None:
            self._packed.clear()
            (status,) = driver.cuLaunchKernel(
                function, blocks, 1, 1, threads, 1, 1, shared, self._target, 0, options
            )
            if status:
                raise RuntimeError(f"Launching {kernel.py_func.__name__} failed: {status.name}")

        return launch

    def filler(self, array: Array, byte: int) -> Launch:
        fill = cupy.cuda.runtime.memsetAsync
        return lambda: fill(array.data.ptr, byte, array.nbytes, self._target)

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
