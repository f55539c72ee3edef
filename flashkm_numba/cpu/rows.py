"""Reading dense rows of any dtype and strides, as float64.

The dtype is a run-time value, so one compilation of each kernel serves every kind of input.
Most kernels work on a *strip*: 8 rows, transposed, so that a vector holds one feature of each.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from flashkm_numba.cpu import simd
from flashkm_numba.cpu.jit import aligned, inline, kernel, round_up, routine
from flashkm_numba.cpu.threads import NUMBER, START, STOP
from flashkm_numba.cpu.vector import Vector

STRIP = 8
_KINDS = ("f4", "f8", "f2", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8")


class Rows(NamedTuple):
    """Where a 2-D array lies in memory. Whoever holds this must keep the array alive."""

    address: int
    row_stride: int
    stride: int
    n_features: int
    kind: int
    itemsize: int
    end: int  # just past the array's last byte


def describe(array: NDArray[Any]) -> Rows:
    """The `Rows` of a 2-D array."""
    (n_rows, n_features), (row_stride, stride) = array.shape, array.strides
    address, itemsize = array.ctypes.data, array.itemsize
    kind = _KINDS.index(f"{array.dtype.kind.replace('b', 'u')}{itemsize}")
    last = max(0, (n_rows - 1) * row_stride) + max(0, (n_features - 1) * stride)
    stride = stride if n_features > 1 else itemsize
    return Rows(address, row_stride, stride, n_features, kind, itemsize, address + last + itemsize)


def new_strip(n_features: int) -> NDArray[np.float64]:
    """Room for a strip."""
    return aligned((round_up(n_features, STRIP), STRIP), np.float64)


def _widen_half(builder: Any, halves: Any, doubles: Any) -> Any:
    """Emit float16 to float64 with integer operations, which every CPU has."""
    integers = ir.VectorType(ir.IntType(64), doubles.count)
    bits = builder.zext(halves, integers)
    size = builder.and_(bits, integers(0x7FFF))
    moved = builder.shl(size, integers(42))
    finite = builder.fmul(builder.bitcast(moved, doubles), doubles(2.0**1008))
    special = builder.or_(moved, integers(0x7FF << 52))
    is_finite = builder.icmp_unsigned("<", size, integers(0x7C00))
    magnitude = builder.select(is_finite, builder.bitcast(finite, integers), special)
    sign = builder.shl(builder.xor(bits, size), integers(48))
    return builder.bitcast(builder.or_(magnitude, sign), doubles)


def _widen(builder: Any, kind: str, address: Any, doubles: Any) -> Any:
    """Emit the load of a vector of one kind of number, and its conversion to float64."""
    floats = {"f4": ir.FloatType(), "f8": ir.DoubleType()}
    stored = ir.VectorType(floats.get(kind, ir.IntType(8 * int(kind[1]))), doubles.count)
    raw = builder.load(builder.inttoptr(address, stored.as_pointer()), align=1)
    if kind == "f2":
        return _widen_half(builder, raw, doubles)
    conversions = {"f": builder.fpext, "u": builder.uitofp, "i": builder.sitofp}
    return conversions[kind[0]](raw, doubles)


@simd.primitive
def _read(_: Any, kind: Any, address: Any, lanes: Any, count: Any) -> Any:
    """`lanes` consecutive numbers as float64. All are read, but those from `count` on become 0."""
    vector = Vector(types.float64, lanes.literal_value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        doubles = context.get_value_type(vector)
        cases = [builder.append_basic_block(name) for name in _KINDS]
        done = builder.append_basic_block("done")
        switch = builder.switch(values[0], cases[0])
        builder.position_at_end(done)
        result = builder.phi(doubles)
        for code, case in enumerate(cases):
            switch.add_case(code, case)
            with builder.goto_block(case):
                result.add_incoming(_widen(builder, _KINDS[code], values[1], doubles), case)
                builder.branch(done)
        wanted = simd.first_lanes(context, builder, values[3], vector.lanes)
        return builder.select(wanted, result, doubles(None))

    return vector(types.int64, types.int64, lanes, types.int64), emit


@inline
def _load_line(rows: Rows, address: int, count: int, out: Any, first: int, step: int) -> None:
    """Read `count` numbers into `out[first]`, `out[first + step]`, ..., 8 to each, zero-padded."""
    n_vectors = (count + STRIP - 1) >> 3
    size = STRIP * rows.itemsize
    if rows.stride == rows.itemsize and address + n_vectors * size <= rows.end:
        for i in range(n_vectors):
            vector = _read(rows.kind, address + i * size, STRIP, count - i * STRIP)
            simd.store(out, (first + i * step, 0), vector)
    else:
        simd.store(out, (first + (n_vectors - 1) * step, 0), simd.fill(0, np.float64, STRIP))
        for i in range(count):
            number = _read(rows.kind, address + i * rows.stride, 1, 1)
            simd.store(out, (first + (i >> 3) * step, i & 7), number)


@routine
def load_row(rows: Rows, index: int, out: Any) -> None:
    """Read one row into the start of a strip's memory, untransposed."""
    _load_line(rows, rows.address + index * rows.row_stride, rows.n_features, out, 0, 1)


@routine
def load_strip(rows: Rows, indices: Any, first: int, count: int, strip: Any) -> None:
    """Read up to 8 of the `count` rows at `indices[first:]`. Spare lanes repeat the last row."""
    for lane in range(STRIP):
        address = rows.address + indices[first + min(lane, count - 1)] * rows.row_stride
        _load_line(rows, address, rows.n_features, strip, lane, STRIP)
    for feature in range(0, rows.n_features, STRIP):
        simd.transpose(strip, (feature, 0))


@kernel
def survey_pieces(pieces: Any, rows: Rows, buffer: Any, extremes: Any) -> None:
    """Write each piece's `extremes`: its least nonzero magnitude, and its largest or NaN."""
    for p in range(len(pieces)):
        n_lines, length = pieces[p, STOP] - pieces[p, START], rows.n_features
        between, along = rows.row_stride, rows.stride
        # Order does not matter here, so walk the longest lines that memory offers.
        if between == length * along:
            n_lines, length = 1, n_lines * length
        elif abs(between) < abs(along):
            n_lines, length, between, along = length, n_lines, along, between
        corner = rows.address + pieces[p, START] * rows.row_stride
        lines = Rows(corner, between, along, length, rows.kind, rows.itemsize, rows.end)
        least = simd.fill(np.inf, np.float64, STRIP)
        largest = simd.fill(0, np.int64, STRIP)  # as bits, which put NaN above infinity
        for line in range(n_lines):
            for first in range(0, length, buffer.size):
                count = min(buffer.size, length - first)
                _load_line(lines, corner + line * between + first * along, count, buffer, 0, 1)
                for i in range((count + STRIP - 1) >> 3):
                    size = simd.absolute(simd.load(buffer, (i, 0), STRIP))
                    least = min(least, simd.where(size == 0, np.inf, size))
                    largest = max(largest, simd.reinterpret(size, np.int64))
        sizes = simd.reinterpret(largest, np.float64)
        has_nan = simd.bit_set(sizes == sizes) != (1 << STRIP) - 1
        extremes[pieces[p, NUMBER], 0] = simd.lowest(least)
        extremes[pieces[p, NUMBER], 1] = np.nan if has_nan else simd.highest(sizes)
