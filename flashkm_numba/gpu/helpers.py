"""Other processes that compile ahead, since Numba's compiler can use only one core.

They work backwards through a long list of kernels, and put what they finish in the cache on disk,
where the process that works forwards finds it. Nobody waits for them or reads from them, so one
that is slow or fails costs nothing.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module, util
from typing import TYPE_CHECKING, Any

import numba
import psutil

if TYPE_CHECKING:
    from flashkm_numba.gpu.recipe import Call

_MOST_HELPERS = 7
_FREE_BYTES_EACH = 2**31  # a helper takes a fifth of this
_HEAD_START = 2  # kernels that this process compiles in the time that another takes to start


@contextmanager
def helping(calls: list["Call"], cc: tuple[int, int]) -> Iterator[None]:
    """Helpers for these calls, which last as long as the context."""
    calls = calls[_HEAD_START:][::-1]
    n_helpers = min(
        _MOST_HELPERS,
        len(calls) - 2,
        numba.config.NUMBA_NUM_THREADS // 2 - 1,
        psutil.virtual_memory().available // _FREE_BYTES_EACH,
    )
    has_python = sys.executable and not hasattr(sys, "frozen")  # which would start the program
    with ExitStack() as stack:
        for i in range(n_helpers if has_python else 0):
            with suppress(OSError):
                helper = stack.enter_context(_start(calls[i::n_helpers], cc))
                stack.callback(helper.kill)
        yield


def _start(calls: list["Call"], cc: tuple[int, int]) -> subprocess.Popen[bytes]:
    with tempfile.TemporaryFile() as orders:
        pickle.dump(([call._replace(kernel=_name(call.kernel)) for call in calls], cc), orders)
        orders.seek(0)
        return subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=orders,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )


def _name(kernel: Any) -> tuple[str, str, tuple[Any, ...] | None]:
    """A kernel's module, its name there or that of its factory, and the factory's arguments."""
    function = kernel.py_func
    return function.__module__, function.__qualname__.split(".")[0], vars(kernel).get("constants")


def _named(module: str, name: str, constants: tuple[Any, ...] | None) -> Any:
    found = getattr(import_module(module), name)
    return found if constants is None else found(*constants)


if __name__ == "__main__":
    # The package's own code would only import scikit-learn, which takes as long as a kernel.
    sys.modules["flashkm_numba"] = util.module_from_spec(util.find_spec("flashkm_numba"))  # type: ignore[arg-type]
    from flashkm_numba.gpu.compiled import cubins_of

    share, capability = pickle.load(sys.stdin.buffer)
    cubins_of([call._replace(kernel=_named(*call.kernel)) for call in share], capability)
