"""The caller's arrays in, as NumPy or CuPy, and results out, in the caller's kind.

Neither torch nor CuPy is imported to recognize an array: whoever holds one has imported it.
"""

import mmap
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from flashkm_numba.interface import Array, Indices


class Kind(NamedTuple):
    """Where an array came from, and so where results go."""

    library: str = "numpy"  # or "cupy" or "torch"
    home: Any = None  # that library's device object
    gpu: int | None = None  # the GPU on which it is used in place; None goes through the host


HOST = Kind()
_ARRAY_TYPES = {"numpy": "ndarray", "cupy": "ndarray", "torch": "Tensor", "dask.array": "Array"}


def library_of(array: Any) -> str | None:
    """The module whose array this is, if it is one of those that are known here."""
    return _library_of_type(array.__class__)


@lru_cache
def _library_of_type(array_type: type) -> str | None:
    for module, name in _ARRAY_TYPES.items():
        if issubclass(array_type, getattr(sys.modules.get(module), name, ())):
            return module
    return None


def is_dask(array: Any) -> bool:
    """Such an array counts as NumPy's, and passes `to_host`, `unwrap` and `wrap` as it is."""
    return library_of(array) == "dask.array"


def is_dask_frame(value: Any) -> bool:
    """Whether this is a DataFrame or a Series of Dask's, which NumPy would gather whole."""
    return hasattr(type(value), "to_dask_array")


def is_lazy(value: Any) -> bool:
    """Whether this is an array or a frame of Dask's, whose rows may be on other machines."""
    return is_dask(value) or is_dask_frame(value)


def kind_of(array: Any) -> Kind:
    """Anything that is neither a tensor nor a CuPy array counts as NumPy's."""
    library = library_of(array)
    if library == "torch":
        home = array.device
        return Kind(library, home, home.index if array.is_cuda else None)
    if library == "cupy":
        home = array.device
        return Kind(library, home, home.id)
    return HOST


def check_file(array: Array) -> None:
    """Refuse a memory map whose file has shrunk: reading past the end would kill the process."""
    while isinstance(base := getattr(array, "base", None), np.ndarray):
        array = base
    if isinstance(array, np.memmap) and isinstance(base, mmap.mmap):
        expected = array.offset + array.nbytes
        if base.size() < expected:
            raise ValueError(
                f"{array.filename} is truncated: it has {base.size():,} bytes, and its map needs "
                f"{expected:,}."
            )


def to_host(array: Any) -> Any:
    """A tensor or a CuPy array as a NumPy array; anything else as it is."""
    library = library_of(array)
    if library == "torch":
        # NumPy has no bfloat16 of its own, and float32 holds each one exactly.
        narrow = array.dtype == sys.modules["torch"].bfloat16
        return (array.detach().cpu().float() if narrow else array).numpy(force=True)
    if library == "cupy":
        with array.device:
            return array.get()
    return array


def gathered(array: Any) -> Any:
    """`to_host`, for a Dask array too, whose blocks may be CuPy's."""
    return to_host(array.compute() if is_dask(array) else array)


def unwrap(array: Any, kind: Kind) -> Any:
    """A CuPy view of `array` if it lies with the data of `kind` on a GPU; else `to_host`."""
    if kind.gpu is None or kind_of(array) != kind:
        return to_host(array)
    if kind.library == "cupy":
        return array
    import cupy
    import torch

    if array.requires_grad or array.is_neg():
        array = array.detach().resolve_neg()
    # A bare capsule carries no stream, and needs none on the `stream_of` its tensor.
    if array.dtype != torch.bfloat16:
        return cupy.from_dlpack(torch.to_dlpack(array))
    from ml_dtypes import bfloat16

    return cupy.from_dlpack(torch.to_dlpack(array.view(torch.int16))).view(bfloat16)


def wrap(array: Array, kind: Kind) -> Any:
    """A NumPy or CuPy result in the caller's kind, and on the caller's device."""
    if kind.gpu is None:
        array = to_host(array)
    if kind.library == "numpy":
        return array
    if isinstance(array, np.ndarray) and (kind.library == "cupy" or kind.gpu is not None):
        import cupy

        with kind.home if kind.gpu is None else nullcontext():
            array, host = cupy.empty(array.shape, array.dtype), array
            array.set(host)  # `asarray` would take a detour through pinned memory
    if kind.library == "cupy":
        return array
    import torch

    if isinstance(array, np.ndarray):
        return torch.from_numpy(array).to(kind.home)
    return torch.from_dlpack(array.__dlpack__(stream=-1))  # both are on one stream already


def are_alike(parts: Sequence[Any]) -> bool:
    """Whether these are plain matrices of one library, device, dtype and width, none empty."""
    if len({*map(type, parts)}) != 1 or library_of(parts[0]) not in ("torch", "cupy"):
        return False
    if library_of(parts[0]) == "torch":
        strided = sys.modules["torch"].strided
        if any(part.layout != strided or part.is_neg() for part in parts):
            return False
    forms = {(str(part.device), part.dtype, part.shape[1:]) for part in parts}
    return len(forms) == 1 and parts[0].ndim == 2 and all(part.shape[0] for part in parts)


def places(parts: Sequence[Any]) -> Indices:
    """Where alike matrices lie on their GPU, as `interface.Scattered` has it."""
    if library_of(parts[0]) == "cupy":
        return np.array([(part.data.ptr, *part.strides) for part in parts], np.int64)
    found = np.array([(part.data_ptr(), *part.stride()) for part in parts], np.int64)
    found[:, 1:] *= parts[0].element_size()
    return found


def joined(parts: Sequence[Any]) -> Any:
    """Alike matrices end to end. Their own library is far quicker at it than unwrapping each."""
    if library_of(parts[0]) == "cupy":
        with parts[0].device:
            return sys.modules["cupy"].concatenate(parts)
    with sys.modules["torch"].no_grad():
        return sys.modules["torch"].cat(parts)


def cut(array: Any, sizes: Sequence[int]) -> list[Any]:
    """Views of consecutive runs of rows."""
    if library_of(array) == "torch":
        return list(array.split(sizes))
    return [array[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


@dataclass
class _ForeignStream:
    """A stream handle under the CUDA stream protocol, which torch speaks only from 2.10 on."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def stream_of(kind: Kind) -> Any:
    """The caller's current stream, as CuPy's. The GPU of `kind` must be current."""
    cuda = sys.modules["cupy"].cuda
    if kind.library != "torch":
        return cuda.get_current_stream()
    # As Triton does: `torch.cuda.current_stream` takes as long as three launches.
    handle = sys.modules["torch"]._C._cuda_getCurrentRawStream(kind.gpu)
    return cuda.Stream.from_external(_ForeignStream(handle)) if handle else cuda.Stream.null
