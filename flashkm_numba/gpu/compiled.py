"""Machine code for a kernel and its arguments, kept on disk between processes.

Numba's own cache would miss edits to device functions in other files, and cannot tell a factory's
kernels apart, so the key here covers every source file and the factory's constants.
"""

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numba
from numba import types

from flashkm_numba.gpu.compat import compile_cubin

_PACKAGE = Path(__file__).parent.parent
_SOURCES = ("gpu/**/*.py", "bits.py", "exact.py", "rules.py")


def numba_type(argument: Any) -> Any:
    """The type that a kernel sees. Unlike `numba.typeof`, this waits for no stream."""
    if isinstance(argument, int | float):
        return types.int64 if isinstance(argument, int) else types.float64
    if isinstance(argument, tuple):
        return types.BaseTuple.from_types([*map(numba_type, argument)], type(argument))
    layout = "C" if argument.flags.c_contiguous else "A"
    return types.Array(numba.from_dtype(argument.dtype), argument.ndim, layout)


@cache
def _folder() -> Path:
    digest = hashlib.sha256(f"{numba.__version__} {version('numba-cuda')}".encode())
    for path in sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern)):
        digest.update(path.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("NUMBA_CACHE_DIR") or home, "flashkm_numba", digest.hexdigest()[:16])


def machine_code(kernel: Any, arguments: tuple[Any, ...], cc: tuple[int, int]) -> tuple[str, bytes]:
    """The entry point's name and the cubin, for arguments of these types."""
    signature = [*map(numba_type, arguments)]
    key = repr((getattr(kernel, "constants", ()), [*map(str, signature)], cc)).encode()
    path = _folder() / f"{kernel.py_func.__name__}-{hashlib.sha256(key).hexdigest()[:16]}"
    with suppress(OSError, ValueError):
        digest, name, cubin = path.read_bytes().split(b"\n", 2)
        if digest == hashlib.sha256(cubin).hexdigest().encode():
            return name.decode(), cubin
    cubin = compile_cubin(kernel, signature, cc)
    entry = re.findall(rb"\.text\.(_Z\w+)", cubin)[0].decode()
    with suppress(OSError):  # a read-only home only costs the next process time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(f"{hashlib.sha256(cubin).hexdigest()}\n{entry}\n".encode() + cubin)
        os.replace(file.name, path)
    return entry, cubin
