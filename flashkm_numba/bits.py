"""Single machine operations that Python lacks, for code that both back ends compile.

Each is an ordinary Python function, which the emulator and the tests call, and one LLVM
instruction under Numba, on the CPU and the GPU alike.
"""

import math
import struct
from collections.abc import Callable
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

Function = TypeVar("Function", bound=Callable[..., Any])


def _compiles_to(signature: Any, emit: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make Numba replace the decorated function by `emit(builder, result_type, *operands)`."""

    def codegen(context: Any, builder: Any, _: Any, operands: Any) -> Any:
        return emit(builder, context.get_value_type(signature.return_type), *operands)

    unary = intrinsic(target="generic")(lambda typer, a: (signature, codegen))
    ternary = intrinsic(target="generic")(lambda typer, a, b, c: (signature, codegen))

    def decorate(function: Function) -> Function:
        register = overload(function, target="generic", strict=False)
        if len(signature.args) == 1:
            register(lambda a: lambda a: unary(a))
        else:
            register(lambda a, b, c: lambda a, b, c: ternary(a, b, c))
        return function

    return decorate


def _bitcast(builder: Any, result_type: Any, value: Any) -> Any:
    return builder.bitcast(value, result_type)


@_compiles_to(types.int64(types.float64), _bitcast)
def float64_bits(value: float) -> int:
    """The bits of a float64 as a signed integer."""
    return int(struct.unpack("q", struct.pack("d", value))[0])


@_compiles_to(types.float64(types.int64), _bitcast)
def bits_float64(bits: int) -> float:
    """The float64 with these bits."""
    return np.float64(struct.unpack("d", struct.pack("q", bits))[0])


@_compiles_to(types.int32(types.float32), _bitcast)
def float32_bits(value: Any) -> int:
    """The bits of a float32 as a signed integer. Non-negative floats sort as their bits do."""
    return int(np.float32(value).view(np.int32))


@_compiles_to(types.float32(types.int32), _bitcast)
def bits_float32(bits: int) -> Any:
    """The float32 with these bits."""
    return np.uint32(bits & 0xFFFFFFFF).view(np.float32)


def _fma(builder: Any, double: Any, *operands: Any) -> Any:
    return builder.fma(*operands)


@_compiles_to(types.float64(types.float64, types.float64, types.float64), _fma)
def fma(a: float, b: float, c: float) -> float:
    """a * b + c in float64, rounded once."""
    plain = np.float64(a) * np.float64(b) + np.float64(c)
    if c == 0 or not math.isfinite(plain):
        return plain
    return np.float64(Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c)))
