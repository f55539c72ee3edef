"""The only import of the CUDA compiler, and the quirks of its versions."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

# numba-cuda still names this alias, which NumPy 2.5 removed.
vars(np).setdefault("row_stack", np.vstack)

from numba import cuda as _cuda  # noqa: E402
from numba.cuda.extending import intrinsic  # noqa: E402

__all__ = ["HAS_COMPILER", "compile_ptx", "cuda", "intrinsic", "link_cubin"]

cuda: Any = _cuda

# Without NVIDIA's package, Numba's own `cuda.jit` still decorates, which is all the emulator needs.
HAS_COMPILER = find_spec("numba_cuda") is not None


def _target(cc: tuple[int, int]) -> tuple[Any, ...]:
    """wgmma exists only in Hopper's architecture-specific target, sm_90a."""
    return (*cc, "a") if cc == (9, 0) else cc


def compile_ptx(kernel: Any, argument_types: Sequence[Any], cc: tuple[int, int]) -> str:
    """Compile a `@cuda.jit` kernel for compute capability `cc`. No GPU is needed."""
    from types import SimpleNamespace
    from unittest.mock import patch

    from numba.core.compiler_lock import global_compiler_lock

    # A call to a device function asks for the current device, whatever `cc` says.
    device = SimpleNamespace(compute_capability=cc)
    with global_compiler_lock, patch("numba.cuda.dispatcher.get_current_device", lambda: device):
        code, _ = cuda.compile_ptx(
            kernel.py_func,
            tuple(argument_types),
            cc=_target(cc),
            launch_bounds=kernel.targetoptions.get("launch_bounds"),
        )
    return str(code)


def link_cubin(ptx: str, cc: tuple[int, int]) -> bytes:
    """Turn PTX into machine code, which a driver older than the compiler also loads."""
    from cuda.core import Linker, LinkerOptions, ObjectCode

    options = LinkerOptions(arch="sm_" + "".join(map(str, _target(cc))))
    return bytes(Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin").code)
