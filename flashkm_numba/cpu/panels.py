"""Reading dense rows as float32. A *panel* is two registers' worth of rows, transposed."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from flashkm_numba.cpu import simd
from flashkm_numba.cpu.distances import squared_lengths
from flashkm_numba.cpu.jit import aligned, inline, routine
from flashkm_numba.cpu.rows import (
    COLUMN_LOOKAHEAD,
    FLOAT32,
    LEAST_LOOKAHEAD,
    STRIP,
    Rows,
    load_strip,
    new_strip,
)
from flashkm_numba.cpu.vector import I32, Vector, shuffle

PANEL = 32 if simd.REGISTER_LANES == 16 else 16
FEATURE_LINES = PANEL // 16  # the cache lines in one feature of a panel
_ALL = (1 << PANEL) - 1  # a bit for each row
_HALF = PANEL // 2  # the rows that are transposed together
SHORTEST_DIRECTION = 2.0**-900  # of a squared length; under it, dot products may underflow


class Loader(NamedTuple):
    """Room for a panel, and for filling it."""

    strip: Any
    panel: Any  # float32 [n_features padded, PANEL]
    slots: Any  # int64 [PANEL]: where each row is


def new_loader(n_features: int) -> Loader:
    """A `Loader` for rows of this length."""
    strip = new_strip(n_features)
    return Loader(strip, aligned((len(strip), PANEL), np.float32), np.empty(PANEL, np.int64))


@simd.primitive
def _read_columns(_: Any, address: Any, offsets: Any) -> Any:
    """The 8 columns of the float32 numbers at each of the first `offsets` from `address`."""
    columns = types.UniTuple(Vector(types.float32, _HALF), STRIP)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        table, lines = context.make_array(offsets)(context, builder, values[1]).data, []
        pointer = ir.VectorType(ir.FloatType(), STRIP).as_pointer()
        for lane in range(_HALF):
            start = builder.add(values[0], builder.load(builder.gep(table, [I32(lane)])))
            lines.append(builder.load(builder.inttoptr(start, pointer), align=1))
        if _HALF > STRIP:  # two squares side by side fill a register
            lines = [
                shuffle(builder, lines[i], lines[i + STRIP], range(_HALF)) for i in range(STRIP)
            ]
        return context.make_tuple(builder, columns, simd.transposed(builder, lines))

    return columns(types.int64, offsets), emit


@inline
def copy_floats(rows: Rows, picks: Any, loader: Loader) -> bool:
    """Read the rows that a vector of indices names, if they are float32 in C or Fortran order.

    Return whether they were.
    """
    _, panel, slots = loader
    offsets = picks * rows.row_stride
    first = simd.lane(offsets, 0)
    if rows.kind == FLOAT32 and simd.bit_set(offsets == simd.ramp(PANEL) * 4 + first) == _ALL:
        for feature in range(rows.n_features):
            address = rows.address + first + feature * rows.stride
            simd.prefetch(address + COLUMN_LOOKAHEAD, FEATURE_LINES)
            column = simd.array_at(address, (PANEL,), np.float32)
            simd.store(panel, (feature, 0), simd.load(column, 0, PANEL))
        return True
    overruns = simd.bit_set(offsets > rows.end - rows.address - 4 * len(panel))
    if rows.kind != FLOAT32 or rows.stride != 4 or overruns:
        return False
    simd.store(slots, 0, offsets)
    for lane in range(0, PANEL, _HALF):
        own = slots[lane:]
        for feature in range(0, len(panel), STRIP):
            simd.store_down(panel, (feature, lane), _read_columns(rows.address + 4 * feature, own))
    return True


@routine
def convert_rows(
    rows: Rows, picks: Any, count: int, shifts: Any, scale: float, normalize: bool, loader: Loader
) -> None:
    """Read the first `count` of any rows, as `(x - shifts) * scale` rounded once to float32.

    Each is first scaled to unit length if asked.
    """
    strip, panel, slots = loader
    simd.store(slots, 0, picks)
    for lane in range(0, min(count, PANEL), STRIP):
        load_strip(rows, simd.load(slots, lane, STRIP), strip)
        unit = simd.fill(1, np.float64, STRIP)
        if normalize:
            length = squared_lengths(strip, rows.n_features)
            # A row with no usable direction becomes NaN, which nothing trusts.
            unit = simd.where(length < SHORTEST_DIRECTION, np.nan, 1 / simd.sqrt(length))
        for feature in range(rows.n_features):
            x = (simd.load(strip, (feature, 0), STRIP) * unit - simd.item(shifts, feature)) * scale
            simd.store(panel, (feature, lane), simd.convert(x, np.float32))


@inline
def next_panel(rows: Rows, first: int) -> int:
    """The address to prefetch from while working on the panel that begins with this row.

    The CPU's own prefetcher loses track of so many rows at once, and rests while they are used.
    """
    return rows.address + first * rows.row_stride + max(PANEL * rows.row_stride, LEAST_LOOKAHEAD)
