"""Ask Numba which types it infers. Its rules are the same for the CPU, so this works anywhere."""

import linecache
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from numba.core import ir
from numba.core.compiler import run_frontend
from numba.core.registry import cpu_target
from numba.core.typed_passes import type_inference_stage


def types_by_line(function: Any, argument_types: Sequence[Any]) -> dict[tuple[int, str], set[str]]:
    """The types of the values on each line, by its number and text. `function` uses no `cuda`."""
    function = getattr(function, "py_func", function)
    code, typing, target = (
        run_frontend(function),
        cpu_target.typing_context,
        cpu_target.target_context,
    )
    typing.refresh()
    target.refresh()
    typemap = type_inference_stage(typing, target, code, tuple(argument_types), None).typemap
    lines = defaultdict(set)
    for block in code.blocks.values():
        for statement in block.find_insts(ir.Assign):
            # A literal is no arithmetic: `float32(0.5)` is folded, and any other use shows itself.
            if isinstance(statement.value, ir.Const) and statement.target.is_temp:
                continue
            number, name = statement.loc.line, str(typemap[statement.target.name])
            text = linecache.getline(function.__code__.co_filename, number).strip()
            if name.startswith(("float", "int", "uint")):
                lines[number, text].add(name)
    return dict(sorted(lines.items()))
