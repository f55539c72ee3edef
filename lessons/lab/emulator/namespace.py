"""The functions of the emulated `cuda`."""

import operator
import re
import sys
from collections.abc import Callable
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from lessons.lab.emulator import scalars
from lessons.lab.emulator.arrays import Array, LocalArray, fault, row_major
from lessons.lab.emulator.faults import BadLaunch, UninitializedRead, here, site_of
from lessons.lab.emulator.races import Memory
from lessons.lab.emulator.threads import ALL_LANES, WARP, meet, now

STATIC_SHARED_LIMIT = 48 * 1024
_JUNK = 0x5EADBEEF

# One prototype for each declaration of a local array; the launcher clears it.
local_prototypes: dict[Any, LocalArray] = {}


def lane() -> int:
    """The running thread's lane in its warp."""
    return now.laneid


def exchange(value: Any, mask: int = ALL_LANES) -> list[Any]:
    """Wait for the lanes in `mask`, and get all 32 lanes' values: None for a lane not there.

    The lanes share the list, so do not change it.
    """
    return meet("a warp-wide instruction", int(mask) & ALL_LANES, value)


def _grid(ndim: int) -> Any:
    if ndim == 1:
        return now.blockIdx.x * now.blockDim.x + now.threadIdx.x
    axes = zip(now.blockIdx, now.blockDim, now.threadIdx, strict=True)
    return tuple(block * width + thread for block, width, thread in axes)[:ndim]


def _gridsize(ndim: int) -> Any:
    sizes = tuple(map(operator.mul, now.gridDim, now.blockDim))
    return sizes[0] if ndim == 1 else sizes[:ndim]


def _call_site() -> int:
    return site_of(sys._getframe(2))[0]


def _declared(shape: Any, dtype: Any) -> tuple[str, np.dtype[Any], tuple[int, ...]]:
    assigned = re.match(r"(\w+)\s*=", here().text)
    extents = tuple(map(int, shape)) if isinstance(shape, tuple) else (int(shape),)
    return assigned[1] if assigned else "array", np.dtype(dtype), extents


def _local_array(shape: Any, dtype: Any, alignment: int | None = None) -> LocalArray:
    key = (_call_site(), shape, dtype)
    if key not in local_prototypes:
        name, dtype, shape = _declared(shape, dtype)
        local_prototypes[key] = LocalArray(name, dtype, shape, row_major(shape))
    return local_prototypes[key].fresh()


def _shared_bytes(n_bytes: int) -> tuple[Any, Memory]:
    memory = Memory("shared", n_bytes)
    now.block.shared_memories.append(memory)
    return np.full(n_bytes, 0xFF, np.uint8), memory


def _shared_array(shape: Any, dtype: Any, alignment: int | None = None) -> Any:
    block, key = now.block, (_call_site(), shape, dtype)
    if key not in block.shared_arrays:
        name, dtype, shape = _declared(shape, dtype)
        if shape == (0,):
            if "dynamic" not in block.shared_arrays:
                block.shared_arrays["dynamic"] = _shared_bytes(now.shared_bytes)
            raw, memory = block.shared_arrays["dynamic"]
            shape = (now.shared_bytes // dtype.itemsize,)
        else:
            raw, memory = _shared_bytes(prod(shape) * dtype.itemsize)
            block.static_bytes += len(raw)
            if block.static_bytes > STATIC_SHARED_LIMIT:
                raise fault(BadLaunch, f"{block.static_bytes} static shared bytes exceed 48 KB.")
        flat = raw[: prod(shape) * dtype.itemsize].view(dtype)
        block.shared_arrays[key] = Array(name, dtype, shape, row_major(shape)).place(
            flat, memory, 0
        )
    return block.shared_arrays[key]


def _syncthreads() -> None:
    now.block.barrier(_call_site(), False)


def _syncthreads_count(predicate: Any) -> int:
    return now.block.barrier(_call_site(), bool(predicate))


def _syncthreads_or(predicate: Any) -> int:
    return int(now.block.barrier(_call_site(), bool(predicate)) > 0)


def _syncthreads_and(predicate: Any) -> int:
    return int(now.block.barrier(_call_site(), not predicate) == 0)


def _syncwarp(mask: int = ALL_LANES) -> None:
    thread = now.thread
    thread.advance()
    clocks = meet("syncwarp", int(mask) & ALL_LANES, (thread.tick, thread.seen))
    if len(clocks) == WARP:
        # The first lane to go on merges what all have seen, and leaves it for the others.
        views = {id(clock[1]): clock[1] for clock in clocks if clock}.values()
        seen = map(max, *views, [clock[0] if clock else 0 for clock in clocks])
        clocks.append(tuple(seen))
    thread.seen = clocks[WARP]


def _threadfence() -> None:
    thread = now.thread
    thread.advance()
    thread.fence_tick, thread.block.fence_epoch = thread.tick, thread.block.epoch


def _shuffle(name: str, source_of: Callable[[int, int], int]) -> Callable[..., Any]:
    def shuffle(mask: int, value: Any, operand: int) -> Any:
        mask, source = int(mask) & ALL_LANES, source_of(now.laneid, int(operand))
        if now.tally:
            now.tally.shuffle()
        values = meet(name, mask, value)
        if not 0 <= source < WARP:
            return value
        if values[source] is not None:
            return values[source]
        if (mask & now.thread.warp.lanes) >> source & 1:
            raise fault(UninitializedRead, f"{name} reads lane {source}, which has returned.")
        # Reading outside the mask is legal, but the result is undefined: make any use of it show.
        return type(value)("nan") if isinstance(value, float | np.floating) else _JUNK

    return shuffle


def _votes(name: str, mask: int, predicate: Any) -> list[Any]:
    return meet(name, int(mask) & ALL_LANES, bool(predicate))


def _ballot_sync(mask: int, predicate: Any) -> int:
    bits = sum(1 << i for i, vote in enumerate(_votes("ballot_sync", mask, predicate)) if vote)
    return bits - (bits >> 31 << 32)  # Numba types the ballot as a signed integer


def _match_any_sync(mask: int, value: Any) -> int:
    values = meet("match_any_sync", int(mask) & ALL_LANES, value)
    bits = sum(1 << i for i, other in enumerate(values) if other is value or other == value)
    return bits - (bits >> 31 << 32)


def _atomic(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda array, index, operand: array.update(index, operation, operand)


def _cas(array: Array, index: Any, expected: Any, value: Any) -> Any:
    return array.update(index, lambda old, new: new if old == array.cast(expected) else old, value)


_FUNCTIONS = {
    "warpsize": WARP,
    "grid": _grid,
    "gridsize": _gridsize,
    "local": SimpleNamespace(array=_local_array),
    "shared": SimpleNamespace(array=_shared_array),
    "syncthreads": _syncthreads,
    "syncthreads_count": _syncthreads_count,
    "syncthreads_or": _syncthreads_or,
    "syncthreads_and": _syncthreads_and,
    "syncwarp": _syncwarp,
    "threadfence": _threadfence,
    "threadfence_block": lambda: None,
    "shfl_sync": _shuffle("shfl_sync", lambda lane, source: source % WARP),
    "shfl_up_sync": _shuffle("shfl_up_sync", operator.sub),
    "shfl_down_sync": _shuffle("shfl_down_sync", operator.add),
    "shfl_xor_sync": _shuffle("shfl_xor_sync", operator.xor),
    "ballot_sync": _ballot_sync,
    "any_sync": lambda mask, predicate: True in _votes("any_sync", mask, predicate),
    "all_sync": lambda mask, predicate: False not in _votes("all_sync", mask, predicate),
    "match_any_sync": _match_any_sync,
    "lanemask_lt": lambda: (1 << now.laneid) - 1,
    "popc": scalars.popc,
    "ffs": scalars.ffs,
    "clz": scalars.clz,
    "fma": scalars.fma,
    "selp": lambda predicate, chosen, otherwise: chosen if predicate else otherwise,
    "atomic": SimpleNamespace(
        add=_atomic(operator.add),
        sub=_atomic(operator.sub),
        min=_atomic(min),
        max=_atomic(max),
        and_=_atomic(operator.and_),
        or_=_atomic(operator.or_),
        xor=_atomic(operator.xor),
        exch=_atomic(lambda old, new: new),
        cas=_cas,
    ),
}
for _name, _function in _FUNCTIONS.items():
    setattr(now, _name, _function)

cuda = now
