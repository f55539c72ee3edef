"""The caller's arrays in, as NumPy or CuPy, and results out, in the caller's kind.

Neither torch nor CuPy is imported to recognize an array: whoever holds one has imported it.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flashkm_numba.interface import Array


class Kind(NamedTuple):
    """Where an array came from, and so where results go."""

    library: str = "numpy"  # or "cupy" or "torch"
    home: Any = None  # that library's device object
    gpu: int | None = None  # the GPU on which it is used in place; None goes through the host


HOST = Kind()


def _is_a(array: Any, module: str, name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def is_dask(array: Any) -> bool:
    """Such an array counts as NumPy's, and passes `to_host`, `unwrap` and `wrap` as it is."""
    return _is_a(array, "dask.array", "Array")


def kind_of(array: Any) -> Kind:
    """Anything that is neither a tensor nor a CuPy array counts as NumPy's."""
    if type(array) is np.ndarray:
        return HOST
    if _is_a(array, "torch", "Tensor"):
        return Kind("torch", array.device, array.device.index if array.is_cuda else None)
    if _is_a(array, "cupy", "ndarray"):
        return Kind("cupy", array.device, array.device.id)
    return HOST


def to_host(array: Any) -> Any:
    """A tensor or a CuPy array as a NumPy array; anything else as it is."""
    library = kind_of(array).library
    if library == "torch":
        # NumPy has no bfloat16 of its own, and float32 holds each one exactly.
        narrow = array.dtype == sys.modules["torch"].bfloat16
        return (array.detach().cpu().float() if narrow else array).numpy(force=True)
    if library == "cupy":
        with array.device:
            return array.get()
    return array


def unwrap(array: Any, kind: Kind) -> Any:
    """A CuPy view of `array` if it lies with the data of `kind` on a GPU; else `to_host`."""
    if kind.gpu is None or kind_of(array) != kind:
        return to_host(array)
    if kind.library == "cupy":
        return array
    import cupy
    import torch

    # A bare capsule carries no stream, and needs none inside `ordered_with`.
    if array.dtype != torch.bfloat16:
        return cupy.from_dlpack(torch.to_dlpack(array.detach().resolve_neg()))
    from ml_dtypes import bfloat16

    return cupy.from_dlpack(torch.to_dlpack(array.detach().view(torch.int16))).view(bfloat16)


def wrap(array: Array, kind: Kind) -> Any:
    """A NumPy or CuPy result in the caller's kind, and on the caller's device."""
    if kind.gpu is None:
        array = to_host(array)
    if kind.library == "torch":
        import torch

        if isinstance(array, np.ndarray):
            return torch.from_numpy(array).to(kind.home)
        return torch.from_dlpack(array)
    if kind.library == "cupy":
        import cupy

        with kind.home:
            return cupy.asarray(array)
    return array


@dataclass
class _ForeignStream:
    """A stream handle under the CUDA stream protocol, which torch speaks only from 2.10 on."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@contextmanager
def ordered_with(kind: Kind) -> Iterator[None]:
    """Make the GPU of `kind` current, and queue CuPy's work on the caller's current stream."""
    import cupy

    with cupy.cuda.Device(kind.gpu):
        stream = cupy.cuda.get_current_stream()
        if kind.library == "torch":
            handle = sys.modules["torch"].cuda.current_stream(kind.home).cuda_stream
            streams = cupy.cuda.Stream
            stream = streams.from_external(_ForeignStream(handle)) if handle else streams.null
        with stream:
            yield
