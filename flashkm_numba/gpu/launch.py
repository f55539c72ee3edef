"""The real device: CuPy's memory and streams, remembered recipes, and CUDA graphs.

Neither cache keeps a call's memory. A recipe has only small tables, and a graph is replayed only
when its steps come again at the very same addresses, which a memory pool makes the usual case.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from flashkm_numba.gpu.packed import Packed, load
from flashkm_numba.gpu.plan import Device
from flashkm_numba.gpu.recipe import Form, Recipe, Slot, Steps
from flashkm_numba.gpu.runtime import Bases
from flashkm_numba.gpu.staging import StagedLane, copy_to_device
from flashkm_numba.interface import Array

_LAUNCHES_BEFORE_A_GRAPH = 2  # recording costs about as much as two plain launches of the steps

# Tables outlive a call. Cut from a large block of the caller's pool, one would keep all of it.
_TABLE_POOL = cupy.cuda.MemoryPool()
_MOST_IDLE_TABLE_BYTES = 1 << 24


@cache
def _limits(device_id: int) -> Device:
    card = cupy.cuda.runtime.getDeviceProperties(device_id)
    limits = "multiProcessorCount", "sharedMemPerBlockOptin", "l2CacheSize"
    return Device((card["major"], card["minor"]), *(card[name] for name in limits))


@lru_cache(maxsize=64)
def _recipe(
    device_id: int, device: Device, write: Any, facts: tuple[Any, ...], forms: Any
) -> tuple[Recipe, Array]:
    facts = tuple(np.frombuffer(fact, np.int64) if type(fact) is bytes else fact for fact in facts)
    recipe, stream = Recipe(device, write, facts, forms), cupy.cuda.get_current_stream()
    load(recipe.all_steps(), device_id, _limits(device_id))  # a long list compiles side by side
    values = recipe.take_tables()
    if _TABLE_POOL.free_bytes() > _MOST_IDLE_TABLE_BYTES:
        _TABLE_POOL.free_all_blocks()
    with cupy.cuda.using_allocator(_TABLE_POOL.malloc):
        tables = cupy.empty(len(values), np.uint8)
    tables.set(values, stream)
    stream.synchronize()  # later calls may be on other streams
    return recipe, tables


class _Repeats:
    """Launches that become a graph if they come often enough."""

    def __init__(self, packed: Packed, bases: Bases) -> None:
        self._packed, self._bases, self._count = packed, bases, 0
        self._graph: Any = None

    def launch(self, stream: Any) -> None:
        self._count += 1
        if self._count <= _LAUNCHES_BEFORE_A_GRAPH:
            self._packed.launch(self._bases, stream.ptr)
        else:
            self._graph = self._graph or self._record()
            self._graph.launch(stream)

    def _record(self) -> Any:
        """The default stream cannot be captured, so a graph is recorded on a stream of its own."""
        recorder = cupy.cuda.Stream(non_blocking=True)
        recorder.begin_capture()
        try:
            self._packed.launch(self._bases, recorder.ptr)
        finally:
            graph = recorder.end_capture()
        return graph


_repeats = lru_cache(maxsize=128)(_Repeats)


def forget_recipes() -> None:
    """Free the tables. Whoever changes the planner or a kernel in a process must call this."""
    _recipe.cache_clear()
    _repeats.cache_clear()
    _TABLE_POOL.free_all_blocks()


class CudaRuntime:
    """A `Runtime` on CuPy's current device and stream."""

    xp = cupy

    def __init__(self) -> None:
        self.device_id = cupy.cuda.runtime.getDevice()
        self.device = _limits(self.device_id)
        self.stream = cupy.cuda.get_current_stream()

    def address(self, array: Array) -> int:
        return array.data.ptr  # type: ignore[no-any-return]

    def allocate(self, n_bytes: int) -> tuple[int, Any]:
        memory = cupy.cuda.alloc(n_bytes)
        return memory.ptr, memory

    def recipe(
        self, write: Callable[..., Any], facts: tuple[Any, ...], forms: tuple[Form | None, ...]
    ) -> tuple[Recipe, Array]:
        keys = [
            f.astype(np.int64, copy=False).tobytes() if type(f) is np.ndarray else f for f in facts
        ]
        return _recipe(self.device_id, self.device, write, tuple(keys), forms)

    def run(self, steps: Steps, bases: Bases) -> None:
        if not steps:
            return
        if steps.packed is None:
            steps.packed = Packed(steps, self.device_id, _limits(self.device_id))
        _repeats(steps.packed, bases).launch(self.stream)

    def fetch(self, slot: Slot, bases: Bases) -> NDArray[Any]:
        return self._read(bases[slot.base] + slot.offset, slot)

    def _read(self, address: int, like: Any) -> NDArray[Any]:
        host, runtime = np.empty(like.shape, like.dtype), cupy.cuda.runtime
        ends = host.ctypes.data, address
        runtime.memcpyAsync(*ends, host.nbytes, runtime.memcpyDeviceToHost, self.stream.ptr)
        self.stream.synchronize()
        return host

    def upload(self, array: Array, dtype: Any = None) -> Array:
        copy = cupy.empty(array.shape, array.dtype if dtype is None else dtype)
        if not isinstance(array, cupy.ndarray):
            copy_to_device(copy, array, self.stream)
        elif array.flags.c_contiguous and array.dtype == copy.dtype:
            copy.data.copy_from_device_async(array.data, array.nbytes, self.stream)
        else:
            copy[...] = array
        return copy

    def download(self, array: Array) -> NDArray[Any]:
        if isinstance(array, np.ndarray):
            return array
        array = cupy.ascontiguousarray(array)
        return self._read(array.data.ptr, array)

    def lane(self) -> StagedLane:
        return StagedLane(self.stream)

    def free_bytes(self) -> int:
        pool = cupy.get_default_memory_pool()
        free = int(cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes())
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free
