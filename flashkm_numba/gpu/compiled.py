"""Machine code for a kernel and its arguments, kept on disk between processes.

Numba's own cache would miss edits to device functions in other files, and cannot tell a factory's
kernels apart, so the key here covers every source file and the factory's constants.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numba
from numba import types

from flashkm_numba.collector import uncollected
from flashkm_numba.gpu.compat import compile_unlinked, cuda, link
from flashkm_numba.gpu.helpers import hired
from flashkm_numba.gpu.kernels.common import device
from flashkm_numba.gpu.ptx import await_turn
from flashkm_numba.gpu.recipe import Call, Slot

_PACKAGE = Path(__file__).parent.parent
_LONG_LIST = 5  # kernels that repay starting helpers
_FIRST_OF_MANY = {"survey", "adopt_centers"}  # if a call lacks its first kernel, it lacks others
_SLOWEST = {"sum_segments", "update", "flash_assign_hopper"}  # to compile, so they go first
_SOURCES = (
    "gpu/kernels/*.py",
    "gpu/comp*.py",
    "gpu/ptx.py",
    "gpu/tiles.py",
    "bits.py",
    "exact.py",
    "rules.py",
)


def argument_kind(argument: Any) -> Any:
    """What decides an argument's type. It is much quicker to find and to compare."""
    if isinstance(argument, Slot):
        return argument.dtype, len(argument.shape), argument.contiguous
    if isinstance(argument, tuple):
        return type(argument), *map(argument_kind, argument)
    return type(argument)


def numba_type(argument: Any) -> Any:
    """The type that a kernel sees."""
    if isinstance(argument, Slot):
        layout = "C" if argument.contiguous else "A"
        return types.Array(numba.from_dtype(argument.dtype), len(argument.shape), layout)
    if isinstance(argument, tuple):
        return types.BaseTuple.from_types([*map(numba_type, argument)], type(argument))
    return types.float64 if isinstance(argument, float) else types.int64


@cache
def _folder() -> Path:
    digest = hashlib.sha256(f"{numba.__version__} {version('numba-cuda')}".encode())
    for path in sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern)):
        digest.update(path.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("NUMBA_CACHE_DIR") or home, "flashkm_numba", digest.hexdigest()[:16])


def _path(call: Call, cc: tuple[int, int]) -> Path:
    signature = [str(numba_type(argument)) for argument in call.arguments]
    key = repr((getattr(call.kernel, "constants", ()), signature, cc)).encode()
    return _folder() / f"{call.kernel.py_func.__name__}-{hashlib.sha256(key).hexdigest()[:16]}"


def _read(path: Path) -> bytes | None:
    with suppress(OSError, ValueError):
        digest, cubin = path.read_bytes().split(b"\n", 1)
        if digest == hashlib.sha256(cubin).hexdigest().encode():
            return cubin
    return None


def _link_and_keep(code: bytes, cc: tuple[int, int], path: Path) -> bytes:
    cubin = link(code, cc)
    with suppress(OSError):  # a read-only home only costs the next process time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(cubin).hexdigest().encode() + b"\n" + cubin)
        os.replace(file.name, path)
    return cubin


def launches_early(cc: tuple[int, int]) -> bool:
    """Whether a kernel's launch can overlap the end of the one before, which saves microseconds."""
    return cc >= (9, 0)


def _waiting(kernel: Any) -> Any:
    """The kernel behind a wait for its turn. A tuple of arguments is passed just as they are."""
    body = device(kernel.py_func)

    def waiting(arguments: Any) -> None:
        await_turn()
        body(*arguments)

    waiting.__qualname__ = kernel.py_func.__name__  # for profilers
    return cuda.jit(launch_bounds=kernel.targetoptions.get("launch_bounds"))(waiting)


def cubins_of(calls: Iterable[Call], cc: tuple[int, int]) -> dict[Path, bytes]:
    """From the cache, or else into it. Threads link some kernels while Numba types the next."""
    cubins: dict[Path, bytes] = {}
    linking: dict[Path, Future[bytes]] = {}
    with uncollected(), ThreadPoolExecutor(2) as linkers:
        for call in calls:
            path = _path(call, cc)
            if cubin := _read(path):
                cubins[path] = cubin
                continue
            kernel, signature = call.kernel, [*map(numba_type, call.arguments)]
            if launches_early(cc):
                kernel, signature = _waiting(kernel), [types.Tuple(signature)]
            code = compile_unlinked(kernel, signature, cc)
            linking[path] = linkers.submit(_link_and_keep, code, cc, path)
    return cubins | {path: future.result() for path, future in linking.items()}


def warm_up() -> None:
    """Load the compiler, which takes as long as two kernels."""
    cc = (8, 0)
    link(compile_unlinked(cuda.jit(lambda: None), [], cc), cc)


def _compile_with_helpers(calls: list[Call], cc: tuple[int, int]) -> dict[Path, bytes]:
    """This process's share, if there are helpers. They leave theirs in the cache."""
    with suppress(OSError):
        _folder().mkdir(parents=True, exist_ok=True)
    names = {call.kernel.py_func.__name__ for call in calls}
    is_much = len(calls) >= _LONG_LIST or not names.isdisjoint(_FIRST_OF_MANY)
    with hired(is_much and os.access(_folder(), os.W_OK)) as crew:
        if not crew:
            return {}
        calls = sorted(calls, key=lambda call: call.kernel.py_func.__name__ not in _SLOWEST)
        own = cubins_of(crew.share(calls, cc), cc)
        crew.wait_for([path for call in calls if (path := _path(call, cc)) not in own])
        return own


def machine_code(calls: list[Call], cc: tuple[int, int]) -> list[tuple[str, bytes]]:
    """Each call's entry point and cubin."""
    paths = [_path(call, cc) for call in calls]
    by_path = dict(zip(paths, calls, strict=True))
    missing = [call for path, call in by_path.items() if not os.path.exists(path)]
    done = _compile_with_helpers(missing, cc) if missing else {}
    done |= cubins_of((call for path, call in by_path.items() if path not in done), cc)
    return [(re.findall(rb"\.text\.(_Z\w+)", done[path])[0].decode(), done[path]) for path in paths]
