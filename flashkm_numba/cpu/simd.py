"""The vector primitives that kernels are written in. Each is a few machine instructions.

Lane counts must be compile-time constants. An index is an integer or a tuple, and is not checked.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from flashkm_numba.cpu.jit import inline
from flashkm_numba.cpu.vector import I32, Vector, shuffle, spread

# What Numba compiles for, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can change.
_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
REGISTER_LANES = 16 if "+avx512bw" in _FEATURES else 8 if "+avx2" in _FEATURES else 4  # of 32 bits


def primitive(define: Callable[..., Any]) -> Any:
    """A Numba intrinsic: `define` maps argument types to a signature and the code to emit."""
    return intrinsic(prefer_literal=True)(define)


def _call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _suffix(vector: Vector) -> str:
    return f"v{vector.lanes}{'f' if vector.is_float else 'i'}{vector.dtype.bitwidth}"


def _pointer(context: Any, builder: Any, signature: Any, values: Any, vector: Vector) -> Any:
    """Emit the address of `array[index]`, which are the first two arguments."""
    (array_type, index_type), (array, index) = signature.args[:2], values[:2]
    pairs: Any = [(index, index_type)]
    if isinstance(index_type, types.BaseTuple):
        pairs = zip(cgutils.unpack_tuple(builder, index), index_type, strict=True)
    indices = [context.cast(builder, value, kind, types.intp) for value, kind in pairs]
    view = context.make_array(array_type)(context, builder, array)
    pointer = cgutils.get_item_pointer(context, builder, array_type, view, indices)
    return builder.bitcast(pointer, context.get_value_type(vector).as_pointer())


def _first_lanes(context: Any, builder: Any, count: Any, lanes: int) -> Any:
    """Emit the mask of the lanes below `count`, an int64."""
    kind = Vector(types.int32, lanes)  # narrow lanes take fewer registers
    capped = builder.select(
        builder.icmp_signed("<", count, count.type(lanes)), count, count.type(lanes)
    )
    counts = spread(context, builder, capped, types.int64, kind)
    return builder.icmp_signed("<", counts.type(list(range(lanes))), counts)


@primitive
def below(_: Any, count: Any, lanes: Any) -> Any:
    """The mask of the lanes below `count`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _first_lanes(context, builder, values[0], lanes.literal_value)

    return Vector(types.boolean, lanes.literal_value)(types.int64, lanes), emit


@primitive
def ramp(_: Any, lanes: Any) -> Any:
    """0, 1, 2, ... as int64."""
    vector = Vector(types.int64, lanes.literal_value)
    return vector(lanes), lambda context, *_: context.get_value_type(vector)([*range(vector.lanes)])


@primitive
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """The `lanes` consecutive elements from `array[index]` on, or as many as a vector has."""
    vector = Vector(array.dtype, lanes.lanes if isinstance(lanes, Vector) else lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, values, vector), align=1)

    return vector(array, index, lanes), emit


@primitive
def item(_: Any, array: Any, index: Any) -> Any:
    """`array[index]`, without the instructions that let an index count from the end."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, values, array.dtype), align=1)

    return array.dtype(array, index), emit


@primitive
def array_at(_: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """The memory at this address, as a C-ordered array. `shape` is a tuple."""
    kind = types.Array(dtype.dtype, len(shape), "C")

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        array, lengths = (
            context.make_array(kind)(context, builder),
            cgutils.unpack_tuple(builder, values[1]),
        )
        strides = [itemsize := cgutils.intp_t(kind.dtype.bitwidth // 8)]
        for length in lengths[:0:-1]:
            strides.insert(0, builder.mul(strides[0], length))
        populate_array(
            array, builder.inttoptr(values[0], array.data.type), lengths, strides, itemsize, None
        )
        return array._getvalue()

    return kind(types.int64, types.UniTuple(types.intp, len(shape)), dtype), emit


def _if_whole(builder: Any, count: Any, lanes: int) -> Any:
    """Emit a branch on whether `count` covers all lanes. Masked access is slow on many CPUs."""
    return builder.if_else(builder.icmp_signed(">=", count, count.type(lanes)), likely=True)


@primitive
def load_first(_: Any, array: Any, index: Any, lanes: Any, count: Any) -> Any:
    """`load` that touches at most `count` elements, and leaves the other lanes zero."""
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _pointer(context, builder, signature, values, vector)
        zeros, name = context.get_value_type(vector)(None), f"llvm.masked.load.{_suffix(vector)}.p0"
        result = cgutils.alloca_once(builder, zeros.type)
        with _if_whole(builder, values[3], vector.lanes) as (whole, partial):
            with whole:
                builder.store(builder.load(pointer, align=1), result)
            with partial:
                mask = _first_lanes(context, builder, values[3], vector.lanes)
                builder.store(
                    _call(builder, name, zeros.type, pointer, I32(1), mask, zeros), result
                )
        return builder.load(result)

    return vector(array, index, lanes, types.int64), emit


@primitive
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write the lanes to consecutive elements from `array[index]` on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _pointer(context, builder, signature, values, vector), align=1)

    return (types.none(array, index, vector), emit) if array.dtype == vector.dtype else None


@primitive
def store_first(_: Any, array: Any, index: Any, vector: Any, count: Any) -> Any:
    """`store` that writes at most `count` elements."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _pointer(context, builder, signature, values, vector)
        with _if_whole(builder, values[3], vector.lanes) as (whole, partial):
            with whole:
                builder.store(values[2], pointer, align=1)
            with partial:
                mask = _first_lanes(context, builder, values[3], vector.lanes)
                name = f"llvm.masked.store.{_suffix(vector)}.p0"
                _call(builder, name, ir.VoidType(), values[2], pointer, I32(1), mask)

    signature = types.none(array, index, vector, types.int64)
    return (signature, emit) if array.dtype == vector.dtype else None


@primitive
def fill(_: Any, value: Any, dtype: Any, lanes: Any) -> Any:
    """`value` in every lane."""
    vector = Vector(dtype.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return spread(context, builder, values[0], value, vector)

    return vector(value, dtype, lanes), emit


@primitive
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """The same numbers in another type, given as such or as `array.dtype`. Integers are signed."""
    result = Vector(dtype.dtype, vector.lanes)
    wider = result.dtype.bitwidth > vector.dtype.bitwidth
    if vector.is_float and result.is_float:
        name = "fpext" if wider else "fptrunc"
    elif vector.is_float or result.is_float:
        name = "fptosi" if vector.is_float else "sitofp"
    else:
        name = "sext" if wider else "trunc"

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return getattr(builder, name)(values[0], context.get_value_type(result))

    return result(vector, dtype), emit


@primitive
def reinterpret(_: Any, vector: Any, dtype: Any) -> Any:
    """The same bits in another type of the same size."""
    result = Vector(dtype.dtype, vector.lanes)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(vector, dtype), emit


@primitive
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """As `np.where`. One of the two may be a scalar."""
    vector = chosen if isinstance(chosen, Vector) else other

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        first = spread(context, builder, values[1], chosen, vector)
        return builder.select(values[0], first, spread(context, builder, values[2], other, vector))

    return vector(mask, chosen, other), emit


def _unary(name: str) -> Any:
    def define(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return _call(builder, f"llvm.{name}.{_suffix(vector)}", values[0].type, *values)

        return vector(vector), emit

    return primitive(define)


def _ternary(name: str) -> Any:
    def define(_: Any, vector: Any, factor: Any, addend: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(values, signature.args, strict=True)
            operands = [spread(context, builder, *pair, vector) for pair in pairs]
            return _call(builder, f"llvm.{name}.{_suffix(vector)}", values[0].type, *operands)

        return vector(vector, factor, addend), emit

    return primitive(define)


sqrt = _unary("sqrt")
absolute = _unary("fabs")
fused = _ternary("fma")  # a * b + c, rounded once
multiply_add = _ternary("fmuladd")  # a * b + c, fused only if this CPU has the instruction


def _by_halves(builder: Any, value: Any, count: int, combine: Callable[..., Any]) -> Any:
    """Emit the reduction of each of `count` equal parts: its lower half takes in its upper half."""
    while (half := value.type.count // count // 2) > 0:
        lows = [lane for lane in range(value.type.count) if not lane & half]
        highs = [lane + half for lane in lows]
        value = combine(builder, *(shuffle(builder, value, value, s) for s in (lows, highs)))
    return value


def _fold(combine: Callable[..., Any]) -> Any:
    """Reduce a vector by halves: lane `j` takes in lane `j + lanes / 2`, and so on."""

    def define(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return builder.extract_element(_by_halves(builder, values[0], 1, combine), I32(0))

        return vector.dtype(vector), emit

    return primitive(define)


total = _fold(ir.IRBuilder.fadd)
highest = _fold(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
lowest = _fold(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


@primitive
def bit_set(_: Any, mask: Any) -> Any:
    """An int64 whose bit `i` is lane `i` of the mask."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64(mask), emit


@primitive
def lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest set bit. `bits &= bits - 1` then clears it."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


@inline
def list_bits(bits: int, first: int, out: Any, count: int) -> int:
    """Extend `out[:count]` by `first` plus the position of each set bit. Return the new count."""
    while bits:
        out[np.uint64(count)] = first + lowest_bit(bits)
        bits &= bits - 1
        count += 1
    return count


@primitive
def count_bits(_: Any, bits: Any) -> Any:
    """How many bits are set."""
    return types.int64(types.int64), lambda context, builder, _, values: builder.ctpop(values[0])


@primitive
def lane(_: Any, vector: Any, index: Any) -> Any:
    """One lane's value."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return vector.dtype(vector, types.int32), emit


@primitive
def prefetch(_: Any, address: Any, n_lines: Any) -> Any:
    """Start bringing in a constant number of cache lines from here on. Any address is harmless."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        first = builder.inttoptr(values[0], cgutils.voidptr_t)
        for line in range(n_lines.literal_value):
            pointer = builder.gep(first, [I32(64 * line)])
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    return types.none(types.int64, n_lines), emit


@inline
def keep_two(best: Any, second: Any, winners: Any, score: Any, label: int) -> tuple[Any, Any, Any]:
    """Take in one more score: each lane's least, its next least, and the label of the least."""
    return min(best, score), min(second, max(best, score)), where(score < best, label, winners)


@primitive
def store_down(_: Any, array: Any, index: Any, vectors: Any) -> Any:
    """`store` a tuple of vectors at `array[index]` and at the same place in the next rows."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _pointer(context, builder, signature, values, vectors.dtype)
        stride = builder.extract_value(
            context.make_array(array)(context, builder, values[0]).strides, 0
        )
        for vector in cgutils.unpack_tuple(builder, values[2]):
            builder.store(vector, pointer, align=1)
            pointer = cgutils.pointer_add(builder, pointer, stride)

    return types.none(array, index, vectors), emit


def transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Emit the transpose of 8 vectors of 8 lanes, or of each 8 lanes of longer ones."""
    n = rows[0].type.count
    for hop in 1, 2, 4:  # swap the off-diagonal blocks of this size
        upper = [n + j - hop if j & hop else j for j in range(n)]
        lower = [n + j if j & hop else j + hop for j in range(n)]
        rows = [
            shuffle(builder, rows[i & ~hop], rows[i | hop], lower if i & hop else upper)
            for i in range(8)
        ]
    return rows


@primitive
def columns(_: Any, square: Any) -> Any:
    """The 8 columns of a vector that holds 8 rows of 8 lanes."""
    kind = types.UniTuple(Vector(square.dtype, 8), 8)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        rows = [shuffle(builder, values[0], values[0], range(i, i + 8)) for i in range(0, 64, 8)]
        return context.make_tuple(builder, kind, transposed(builder, rows))

    return kind(square), emit


def joined(builder: Any, parts: list[Any]) -> Any:
    """Emit one vector of these, end to end. Their number is a power of two."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return parts[0]


@primitive
def load_each(_: Any, address: Any, offsets: Any, dtype: Any, count: Any, lanes: Any) -> Any:
    """One vector of the `lanes` numbers at each of the first `count` `offsets` from `address`."""
    part = Vector(dtype.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        table, parts = context.make_array(offsets)(context, builder, values[1]).data, []
        pointer = context.get_value_type(part).as_pointer()
        for i in range(count.literal_value):
            start = builder.add(values[0], builder.load(builder.gep(table, [I32(i)])))
            parts.append(builder.load(builder.inttoptr(start, pointer), align=1))
        return joined(builder, parts)

    whole = Vector(part.dtype, part.lanes * count.literal_value)
    return whole(types.int64, offsets, dtype, count, lanes), emit


@primitive
def repeat(_: Any, vector: Any, count: Any) -> Any:
    """So many copies of a vector, end to end."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return joined(builder, [values[0]] * count.literal_value)

    return Vector(vector.dtype, vector.lanes * count.literal_value)(vector, count), emit


@primitive
def totals(_: Any, vector: Any, count: Any) -> Any:
    """The `total` of each of so many equal parts of a vector."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _by_halves(builder, values[0], count.literal_value, ir.IRBuilder.fadd)

    return Vector(vector.dtype, count.literal_value)(vector, count), emit


def _add_pair_products(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    """Emit `add_pair_products` for one register."""
    lanes, bits = REGISTER_LANES, 32 * REGISTER_LANES
    if {16: "+avx512vnni", 8: "+avxvnni"}.get(lanes) in _FEATURES:
        return _call(builder, f"llvm.x86.avx512.vpdpwssd.{bits}", sums.type, sums, left, right)
    halves = [builder.bitcast(v, ir.VectorType(ir.IntType(16), 2 * lanes)) for v in (left, right)]
    if lanes > 4:
        name = "llvm.x86.avx512.pmaddw.d.512" if lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return builder.add(sums, _call(builder, name, sums.type, *halves))
    products = builder.mul(*(builder.sext(v, ir.VectorType(I32, 2 * lanes)) for v in halves))
    even, odd = (shuffle(builder, products, products, range(i, 2 * lanes, 2)) for i in (0, 1))
    return builder.add(sums, builder.add(even, odd))


@primitive
def add_pair_products(_: Any, sums: Any, left: Any, right: Any) -> Any:
    """`sums + a0 * b0 + a1 * b1`, where each int32 of `left` and `right` holds two int16."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        operands = *values[:2], spread(context, builder, values[2], right, sums)
        parts = []
        for first in range(0, sums.lanes, REGISTER_LANES):
            lanes = range(first, first + REGISTER_LANES)
            parts.append(
                _add_pair_products(builder, *(shuffle(builder, v, v, lanes) for v in operands))
            )
        return joined(builder, parts)

    return sums(sums, left, right), emit
