"""Steps in the form that the driver takes, so that launches bypass Numba's dispatcher.

The dispatcher costs about 45 microseconds a launch. Here arguments are packed once for a recipe,
and each program only adds its bases to the pointers.
"""

import struct
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from flashkm_numba.gpu.compiled import argument_kind, launches_early, machine_code
from flashkm_numba.gpu.plan import Device
from flashkm_numba.gpu.recipe import Call, Duplicate, Fill, Slot, Step, Steps
from flashkm_numba.gpu.runtime import Bases

_DYNAMIC_SHARED = cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_STATIC_SHARED = cupy.cuda.driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
_PARAMETER_BUFFER, _PARAMETER_SIZE, _PARAMETER_END = 1, 2, 0
_EARLY_IN_GRAPHS = 12030  # the first CUDA whose graphs have edges for early launches
_OWN = -1  # the base of pointers into the packed words themselves

# The driver's handle of each kernel, and the CuPy object that keeps it loaded.
_loaded: dict[tuple[Any, ...], tuple[Any, Any]] = {}


def load(steps: Iterable[Step], device_id: int, device: Device) -> list[Any]:
    """The driver's handle of each call's kernel."""
    calls = [step for step in steps if isinstance(step, Call)]
    keys = [(c.kernel.py_func, device_id, argument_kind(c.arguments)) for c in calls]
    missing = {key: call for key, call in zip(keys, calls, strict=True) if key not in _loaded}
    for key, (name, cubin) in zip(
        missing, machine_code([*missing.values()], device.capability), strict=True
    ):
        module = cupy.cuda.Module()
        module.load(cubin)
        function = module.get_function(name)
        spare = device.shared_bytes - cupy.cuda.driver.funcGetAttribute(
            _STATIC_SHARED, function.ptr
        )
        cupy.cuda.driver.funcSetAttribute(function.ptr, _DYNAMIC_SHARED, spare)
        _loaded.setdefault(key, (driver.CUfunction(function.ptr), function))
    return [_loaded[key][0] for key in keys]


@lru_cache(maxsize=1024)
def _configuration(blocks: int, threads: int, shared: int, stream: int, early: bool) -> Any:
    overlap, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared, stream
    config.attrs, config.numAttrs = [overlap], int(early)
    return config


class Packed:
    """Steps with their kernels loaded, and their arguments in one run of 64-bit words."""

    def __init__(self, steps: Steps, device_id: int, device: Device) -> None:
        version = cupy.cuda.runtime.driverGetVersion()
        self._early = launches_early(device.capability) and version >= _EARLY_IN_GRAPHS
        self._words: list[int] = []
        self._pointers: list[tuple[int, int]] = []  # a word, and the base that it counts from
        functions = iter(load(steps, device_id, device))
        self._steps = [
            (step, next(functions), self._add_call(step))
            if isinstance(step, Call)
            else (step, 0, 0)
            for step in steps
        ]
        self._template = np.array(self._words, np.int64)
        self._places, self._bases = np.array(self._pointers, np.intp).reshape(-1, 2).T.copy()

    def _add_pointer(self, base: int, offset: int) -> None:
        self._pointers.append((len(self._words), base))
        self._words.append(offset)

    def _add_argument(self, value: Any) -> None:
        if isinstance(value, Slot):
            # Numba's array: two null pointers, size, item size, address, shape and strides.
            self._words += 0, 0, value.size, value.dtype.itemsize
            self._add_pointer(value.base, value.offset)
            self._words += value.shape + value.strides
        elif isinstance(value, tuple):
            for member in value:
                self._add_argument(member)
        elif isinstance(value, float):
            self._words += struct.unpack("q", struct.pack("d", value))
        else:
            self._words.append(value)

    def _add_call(self, call: Call) -> int:
        """The offset of the list by which the driver finds the arguments and their size."""
        first = 8 * len(self._words)
        self._add_argument(call.arguments)
        end = 8 * len(self._words)
        self._words += end - first, _PARAMETER_BUFFER
        self._add_pointer(_OWN, first)
        self._words.append(_PARAMETER_SIZE)
        self._add_pointer(_OWN, end)
        self._words.append(_PARAMETER_END)
        return end + 8

    def launch(self, bases: Bases, stream: int) -> None:
        words, runtime = self._template.copy(), cupy.cuda.runtime
        own = words.ctypes.data
        words[self._places] += np.array((*bases, own))[self._bases]
        for step, function, options in self._steps:
            match step:
                case Call(kernel, blocks, threads, _, shared):
                    config = _configuration(blocks, threads, shared, stream, self._early)
                    (status,) = driver.cuLaunchKernelEx(config, function, 0, own + options)
                    if status:
                        name = kernel.py_func.__name__
                        raise RuntimeError(f"Launching {name} failed: {status.name}")
                case Fill(to, byte):
                    runtime.memsetAsync(bases[to.base] + to.offset, byte, to.nbytes, stream)
                case Duplicate(to, source):
                    ends = bases[to.base] + to.offset, bases[source.base] + source.offset
                    runtime.memcpyAsync(*ends, to.nbytes, runtime.memcpyDeviceToDevice, stream)
