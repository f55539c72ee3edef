"""A SIMD vector type for Numba, with NumPy's operators.

A `Vector` is an LLVM vector of any number of lanes; LLVM cuts it into as many registers as this CPU
needs. A scalar operand is converted to the vector's type and copied to every lane. Every operation
rounds once, as the scalar one does: nothing is fused or reordered.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

I32 = ir.IntType(32)


class Vector(types.Type):
    """`lanes` numbers of one type. Comparisons give vectors of booleans, called masks."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")

    @property
    def is_float(self) -> bool:
        """Whether the lanes are floating-point numbers."""
        return isinstance(self.dtype, types.Float)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def shuffle(builder: Any, first: Any, second: Any, picks: Any) -> Any:
    """Emit the choice of these lanes from two vectors laid end to end."""
    lanes = list(picks)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def spread(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    """Emit `value`, of Numba type `kind`, as a `vector`: a scalar goes to every lane."""
    if isinstance(kind, Vector):
        return value
    scalar = context.cast(builder, value, kind, vector.dtype)
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, single, single, [0] * vector.lanes)


def _lanewise(functions: list[Any], emit: Callable[..., Any], is_test: bool = False) -> None:
    """Teach Numba that, on vectors, `functions` are `emit(builder, vector_type, left, right)`."""

    def typer(left: Any, right: Any) -> Vector | None:
        vectors = {kind for kind in (left, right) if isinstance(kind, Vector)}
        if len(vectors) != 1:
            return None
        vector = vectors.pop()
        return Vector(types.boolean, vector.lanes) if is_test else vector

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = next(kind for kind in signature.args if isinstance(kind, Vector))
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, vector, *(spread(context, builder, *pair, vector) for pair in pairs))

    for function in functions:
        type_callable(function)(lambda context: typer)
        for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(function, *operands)(lower)


def _instruction(on_floats: str, on_integers: str) -> Callable[..., Any]:
    def emit(builder: Any, vector: Vector, left: Any, right: Any) -> Any:
        return getattr(builder, on_floats if vector.is_float else on_integers)(left, right)

    return emit


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, vector: Vector, left: Any, right: Any) -> Any:
        compare = builder.fcmp_ordered if vector.is_float else builder.icmp_signed
        return compare(symbol, left, right)

    return emit


def _choice(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, vector: Vector, left: Any, right: Any) -> Any:
        return builder.select(_comparison(symbol)(builder, vector, left, right), left, right)

    return emit


_lanewise([operator.add, operator.iadd], _instruction("fadd", "add"))
_lanewise([operator.sub, operator.isub], _instruction("fsub", "sub"))
_lanewise([operator.mul, operator.imul], _instruction("fmul", "mul"))
_lanewise([operator.truediv], _instruction("fdiv", "sdiv"))
_lanewise([operator.and_], _instruction("and_", "and_"))
_lanewise([operator.or_], _instruction("or_", "or_"))
_lanewise([operator.lshift], _instruction("shl", "shl"))
_lanewise([operator.rshift], _instruction("ashr", "ashr"))
_lanewise([operator.lt], _comparison("<"), is_test=True)
_lanewise([operator.le], _comparison("<="), is_test=True)
_lanewise([operator.gt], _comparison(">"), is_test=True)
_lanewise([operator.eq], _comparison("=="), is_test=True)
_lanewise([min], _choice("<"))
_lanewise([max], _choice(">"))
