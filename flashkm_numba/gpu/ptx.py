"""The only inline PTX: hardware steps that Numba has no name for.

Each primitive is called from a kernel like a device function. Those that portable kernels use
have a Python twin in the emulator; those under "Hopper" run on sm_90a alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from flashkm_numba.gpu.compat import intrinsic

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_CONSTRAINTS = {"h": types.uint16, "r": types.uint32, "l": types.uint64, "f": types.float32}


def _primitive(result: Any, emit: Callable[..., Any]) -> Any:
    """A device function whose code is `emit(context, builder, operand_types, operands)`.

    `result` is its Numba type, or a function of the operands' types that gives it.
    """

    def typer(typing_context: Any, *operands: Any) -> Any:
        def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
            unpacked = [builder.extract_value(values[0], i) for i in range(len(operands))]
            value = emit(context, builder, operands, unpacked)
            if isinstance(value, list):
                return context.make_tuple(builder, returns, value)
            return context.get_dummy_value() if returns == types.void else value

        returns = result if isinstance(result, types.Type) else result(*operands)
        return returns(types.StarArgTuple.from_types(operands)), codegen

    return intrinsic(typer)


def _asm(
    builder: Any, text: str, constraints: Sequence[str], outputs: Sequence[Any], inputs: Any
) -> list[Any]:
    """Emit `text`. Only a statement that clobbers memory keeps its place in the program."""
    many = ir.LiteralStructType(outputs) if len(outputs) > 1 else None
    kind = ir.FunctionType(many or (*outputs, ir.VoidType())[0], [v.type for v in inputs])
    value = builder.asm(kind, text, ",".join(constraints), inputs, "~{memory}" in constraints)
    if "~{memory}" in constraints:
        value.attributes.add("convergent")  # never to be copied into the arms of a branch
    return [builder.extract_value(value, i) for i in range(len(outputs))] if many else [value]


def _instruction(text: str, outputs: str, inputs: str, ordered: bool = True) -> Any:
    """One PTX statement. A letter a register: h, r and l are 16, 32 and 64 bits, f is float32."""
    kinds = [_CONSTRAINTS[letter] for letter in outputs]
    constraints = [f"={letter}" for letter in outputs] + [*inputs] + ["~{memory}"] * ordered

    def emit(context: Any, builder: Any, given: Any, values: Any) -> Any:
        operands = [
            context.cast(builder, value, kind, _CONSTRAINTS[letter])
            for value, kind, letter in zip(values, given, inputs, strict=True)
        ]
        results = _asm(builder, text, constraints, [*map(context.get_value_type, kinds)], operands)
        return results if len(kinds) > 1 else results[0]

    return _primitive(types.Tuple(kinds) if len(kinds) > 1 else (*kinds, types.void)[0], emit)


def _element(context: Any, builder: Any, given: Any, values: Any) -> Any:
    """The pointer to an element of the array `values[0]`, by a tuple or, if C-ordered, flat."""
    array = context.make_array(given[0])(context, builder, values[0])
    if not isinstance(given[1], types.BaseTuple):
        return builder.gep(array.data, [context.cast(builder, values[1], given[1], types.int64)])
    indices = [
        context.cast(builder, builder.extract_value(values[1], i), kind, types.int64)
        for i, kind in enumerate(given[1])
    ]
    return cgutils.get_item_pointer(context, builder, given[0], array, indices)


def _vector_load(count: int) -> Any:
    def emit(context: Any, builder: Any, given: Any, values: Any) -> Any:
        kind = ir.VectorType(context.get_value_type(given[0].dtype), count)
        pointer = builder.bitcast(_element(context, builder, given, values), kind.as_pointer())
        vector = builder.load(pointer, align=count * given[0].dtype.bitwidth // 8, typ=kind)
        return [builder.extract_element(vector, _I32(i)) for i in range(count)]

    return _primitive(lambda array, index: types.UniTuple(array.dtype, count), emit)


def _emit_load_once(context: Any, builder: Any, given: Any, values: Any) -> Any:
    bits, element = given[0].dtype.bitwidth, context.get_value_type(given[0].dtype)
    address, words = _emit_address(context, builder, given, values), []
    count, word = (2, _I64) if bits == 64 else (4, ir.IntType(max(16, bits)))  # no 8-bit registers
    names, letter = ",".join(f"${i}" for i in range(count)), "hrl"[word.width // 32]
    for offset in range(0, bits // 2, 16):  # a load has up to 16 bytes
        text = f"ld.global.cs.v{count}.u{bits} {{{names}}}, [${count}+{offset}];"
        constraints = [f"={letter}"] * count + ["l", "~{memory}"]
        words += _asm(builder, text, constraints, [word] * count, [address])
    return [builder.bitcast(builder.trunc(each, ir.IntType(bits)), element) for each in words]


def _emit_vector_store(context: Any, builder: Any, given: Any, values: Any) -> None:
    count, dtype = len(given[2]), given[0].dtype
    vector = ir.Constant(ir.VectorType(context.get_value_type(dtype), count), ir.Undefined)
    for i in range(count):
        vector = builder.insert_element(vector, builder.extract_value(values[2], i), _I32(i))
    pointer = builder.bitcast(_element(context, builder, given, values), vector.type.as_pointer())
    builder.store(vector, pointer, align=count * dtype.bitwidth // 8)


def _emit_address(context: Any, builder: Any, given: Any, values: Any) -> Any:
    return builder.ptrtoint(_element(context, builder, given, values), _I64)


def _emit_prefetch(context: Any, builder: Any, given: Any, values: Any) -> None:
    address = _emit_address(context, builder, given, values)
    _asm(builder, "prefetch.global.L1 [$0];", ["l", "~{memory}"], [], [address])


def _emit_shared_address(context: Any, builder: Any, given: Any, values: Any) -> Any:
    pointer = _element(context, builder, given, values)
    shared = builder.addrspacecast(pointer, ir.IntType(8).as_pointer(3))
    return builder.trunc(builder.ptrtoint(shared, _I64), _I32)


def _emit_start_copy(context: Any, builder: Any, given: Any, values: Any) -> None:
    target = _emit_shared_address(context, builder, given, values)
    source = _emit_address(context, builder, given[2:], values[2:])
    text = "cp.async.cg.shared.global [$0], [$1], 16;"
    _asm(builder, text, ["r", "l", "~{memory}"], [], [target, source])


def _emit_load_matrices(context: Any, builder: Any, given: Any, values: Any) -> Any:
    text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0,$1,$2,$3}, [$4];"
    address = _emit_shared_address(context, builder, given, values)
    return _asm(builder, text, ["=r"] * 4 + ["r", "~{memory}"], [_I32] * 4, [address])


def _rows_type(points: Any, problem: Any) -> Any:
    return points if isinstance(points, types.Array) else points[1].copy(layout="A")


def _emit_rows_of(context: Any, builder: Any, given: Any, values: Any) -> Any:
    if isinstance(given[0], types.Array):
        return values[0]
    entries, blank = cgutils.unpack_tuple(builder, values[0])
    entries = context.make_array(given[0][0])(context, builder, entries)
    first = builder.mul(context.cast(builder, values[1], given[1], types.int64), _I64(3))
    address, *strides = (
        builder.load(builder.gep(entries.data, [builder.add(first, _I64(i))])) for i in range(3)
    )
    rows = context.make_array(_rows_type(*given))(context, builder, blank)
    # A generic pointer: given one cast from the global space, CUDA 13.0's linker may never return.
    rows.data = builder.inttoptr(address, rows.data.type)
    rows.strides = cgutils.pack_array(builder, strides)
    return rows._getvalue()


# rows_of(points, problem) is a matrix in which that problem's rows have their numbers in the batch:
# `points` itself, or else the one that a `kernels.common.Directory` points to.
rows_of = _primitive(_rows_type, _emit_rows_of)

# load4(array, index) and load2 give that many neighbors in one access, and store4(array, index,
# values) and store2 write them. The address must be a multiple of their size together.
load4 = _vector_load(4)
load2 = _vector_load(2)
store4 = _primitive(types.void, _emit_vector_store)
store2 = _primitive(types.void, _emit_vector_store)

# load4_once is load4 from global memory, for values that should be the first to leave the cache.
load4_once = _primitive(lambda array, index: types.UniTuple(array.dtype, 4), _emit_load_once)

# prefetch(array, index) starts bringing that element's line into the cache, and does not wait.
prefetch = _primitive(types.void, _emit_prefetch)

# float16 travels as its bits: to_half(float32) rounds to nearest, from_half(bits) is exact.
to_half = _instruction("cvt.rn.f16.f32 $0, $1;", "h", "f", ordered=False)
from_half = _instruction("cvt.f32.f16 $0, $1;", "f", "h", ordered=False)

# A float32 square root that may be a unit in the last place off, in one instruction and not ten.
rough_sqrt = _instruction("sqrt.approx.f32 $0, $1;", "f", "f", ordered=False)

# load_matrices(words, index): lanes 8m to 8m + 7 name the 16-byte rows of matrix m in shared
# memory, and lane l receives word l % 4 of row l // 4 of each of the four matrices.
load_matrices = _primitive(types.UniTuple(types.uint32, 4), _emit_load_matrices)

# A warp's tensor-core step on float16 pairs: c (16 x 8) + a (16 x 8) @ b (8 x 8).
# mma_k8(a0, a1, b, c0, c1, c2, c3): with g, q = divmod(lane, 4), a0 and a1 are columns 2q and
# 2q + 1 of rows g and g + 8, b is those rows of column g, and c is laid out like a.
mma_k8 = _instruction(
    "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {$0,$1,$2,$3}, {$4,$5}, {$6}, "
    "{$7,$8,$9,$10};",
    "ffff",
    "rrrffff",
)
# mma_k16(a0, a1, a2, a3, b0, b1, c0, c1, c2, c3) is two such steps in one, from sm_80 up.
mma_k16 = _instruction(
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, "
    "{$10,$11,$12,$13};",
    "ffff",
    "rrrrrrffff",
)
# start_copy4(shared, index, words, index) sets four words on their way to shared memory, from sm_80
# up, and wait_for_copies() returns when all of this thread's have landed.
start_copy4 = _primitive(types.void, _emit_start_copy)
wait_for_copies = _instruction("cp.async.wait_all;", "", "")

# From Hopper up, a kernel can be launched while the one before it still runs. This waits until that
# one is done and its writes can be seen, and then lets the next one be launched.
await_turn = _instruction("griddepcontrol.wait; griddepcontrol.launch_dependents;", "", "")

# Hopper. The copy engine and wgmma take addresses: of (array, flat index).
global_address = _primitive(types.uint64, _emit_address)
shared_address = _primitive(types.uint32, _emit_shared_address)

# An mbarrier flips its phase once enough threads, and all the bytes it expects, have arrived.
barrier_init = _instruction("mbarrier.init.shared::cta.b64 [$0], $1;", "", "rr")
barrier_arrive = _instruction("mbarrier.arrive.shared::cta.b64 _, [$0], $1;", "", "rr")
barrier_expect = _instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "", "rr")
barrier_wait = _instruction(
    "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; "
    "@!done bra AGAIN; }",
    "",
    "rr",
)
# bulk_copy(shared address, global address, bytes, barrier); bulk_prefetch(global address, bytes)
bulk_copy = _instruction(
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];",
    "",
    "rlrr",
)
bulk_prefetch = _instruction("cp.async.bulk.prefetch.L2.global [$0], $1;", "", "lr")
copy_engine_fence = _instruction("fence.proxy.async;", "", "")
# A copy that the assembler cannot see through, given a second operand of 0 that it cannot know.
opaque_copy = _instruction("xor.b32 $0, $1, $2;", "r", "rr")


def set_registers(count: int, more: bool) -> Any:
    """A primitive by which a warpgroup gives registers back, or takes more."""
    return _instruction(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};", "", "")


def _through_scores(
    builder: Any, scores: Any, n_scores: int, text: str, constraints: str = "", inputs: Any = ()
) -> None:
    """Emit `text` with the local array scores[2, n_scores] tied in and out, in wgmma's order."""
    order = [r * n_scores + j + i for j in range(0, n_scores, 2) for r in (0, 1) for i in (0, 1)]
    slots = [builder.gep(scores, [_I32(i)]) for i in order]
    tied = ["=f"] * len(slots) + [*map(str, range(len(slots))), *constraints, "~{memory}"]
    values = [*map(builder.load, slots), *inputs]
    for slot, value in zip(
        slots, _asm(builder, text, tied, [ir.FloatType()] * len(slots), values), strict=True
    ):
        builder.store(value, slot)


def warpgroup_multiply(width: int, depth: int) -> tuple[Any, Any]:
    """Primitives for scores (64 x width) += rows (64 x depth) @ a tile in shared memory.

    `start(scores, fragments, address)` sets the tensor cores going, and `wait(scores)` returns
    when they are done. Each thread holds two rows of both arrays, as for `mma_k16`.
    """
    n_scores, n_words, n = width // 4, depth // 8, width // 2
    # A tile's descriptor, in units of 16 bytes: its address, then how far apart its 8 x 8 matrices
    # lie along the features (8) and along the centers (`depth`).
    step_text = (
        f"{{ .reg .b64 tile; mov.b64 tile, {{${2 * n + 4}, {depth}}}; "
        f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.f16.f16 "
        f"{{{','.join(f'${i}' for i in range(n))}}}, "
        f"{{{','.join(f'${2 * n + i}' for i in range(4))}}}, tile, 1, 1, 1, 0; }}"
    )

    def data(context: Any, builder: Any, kind: Any, array: Any) -> Any:
        return context.make_array(kind)(context, builder, array).data

    def start(context: Any, builder: Any, given: Any, values: Any) -> None:
        scores, fragments = (data(context, builder, given[i], values[i]) for i in (0, 1))
        address = context.cast(builder, values[2], given[2], types.uint32)
        descriptor = builder.add(builder.lshr(address, _I32(4)), _I32(8 << 16))
        words = [builder.load(builder.gep(fragments, [_I32(i)])) for i in range(2 * n_words)]
        _through_scores(builder, scores, n_scores, "wgmma.fence.sync.aligned;")
        for word in range(0, n_words, 2):
            rows = [words[r * n_words + word + half] for half in (0, 1) for r in (0, 1)]
            tile = builder.add(descriptor, _I32(8 * word))
            _through_scores(builder, scores, n_scores, step_text, "rrrrr", [*rows, tile])
        _asm(builder, "wgmma.commit_group.sync.aligned;", ["~{memory}"], [], [])

    def wait(context: Any, builder: Any, given: Any, values: Any) -> None:
        scores = data(context, builder, given[0], values[0])
        _through_scores(builder, scores, n_scores, "wgmma.wait_group.sync.aligned 0;")

    return _primitive(types.void, start), _primitive(types.void, wait)
