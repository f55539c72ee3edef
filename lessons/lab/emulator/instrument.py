"""Make a kernel report its branches, loop iterations and calls, when the launch counts.

Threads run one at a time here, but a warp executes an instruction for all its lanes at once.
Lanes share an instruction if they reach it through the same calls in the same iterations, so each
thread keeps a hash of those: its *context*. A launch that does not count only has its while loops
bounded, so that an endless one is reported.
"""

import ast
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from lessons.lab.emulator.arrays import fault
from lessons.lab.emulator.faults import EndlessLoop, Line, site_of
from lessons.lab.emulator.threads import now

MAX_ITERATIONS = 100_000

_lines: list[Line] = []


def _branch(site: int, condition: Any) -> bool:
    taken = bool(condition)
    if now.tally:
        now.tally.branch(site, _lines[site], taken)
    return taken


def _iterate(site: int, items: Iterable[Any], tested: bool = True) -> Iterator[Any]:
    thread, trips = now.thread, 0
    outer = thread.context
    try:
        for item in items:
            thread.context = hash((outer, site, trips))
            trips += 1
            if tested:
                _branch(site, True)
            yield item
        thread.context = hash((outer, site, trips))
        _branch(site, False)
    finally:
        thread.context = outer


def _repeat(site: int) -> Iterator[Any]:
    trips = range(MAX_ITERATIONS)
    yield from _iterate(site, trips, tested=False) if now.tally else trips
    raise fault(EndlessLoop, f"A while loop has not ended after {MAX_ITERATIONS:,} iterations.")


HOOKS = {"_branch_": _branch, "_iterate_": _iterate, "_repeat_": _repeat}


def called(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give each call site of a device function its own context, as inlining would."""

    def call(*args: Any, **keywords: Any) -> Any:
        thread = now.thread
        outer = thread.context
        thread.context = hash((outer, site_of(sys._getframe(1))[0]))
        result = function(*args, **keywords)
        thread.context = outer
        return result

    return call


class _LoopBounder(ast.NodeTransformer):
    def __init__(self, filename: str) -> None:
        self.filename = filename

    def _hook(self, name: str, at: ast.expr, *operands: ast.expr) -> ast.expr:
        _lines.append(Line(self.filename, at.lineno))
        site = ast.Constant(len(_lines) - 1)
        return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), [site, *operands], []), at)

    def _tested(self, test: ast.expr) -> ast.expr:
        return test

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        step = ast.If(self._tested(node.test), node.body, [*node.orelse, ast.Break()])
        loop = ast.For(
            ast.Name("_trip_", ast.Store()), self._hook("_repeat_", node.test), [step], []
        )
        return ast.copy_location(loop, node)


class _Tracer(_LoopBounder):
    def _tested(self, test: ast.expr) -> ast.expr:
        return self._hook("_branch_", test, test)

    def visit_If(self, node: ast.If) -> ast.AST:
        self.generic_visit(node)
        node.test = self._tested(node.test)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        node.iter = self._hook("_iterate_", node.iter, node.iter)
        return node


def traced(code: CodeType, count: bool) -> CodeType:
    """`code` recompiled with the hooks. Without its source, it stays as it is."""
    # Code objects compare equal across files, so the filename is part of the key.
    return _traced(code, code.co_filename, count)


@lru_cache(maxsize=1024)
def _traced(code: CodeType, filename: str, count: bool) -> CodeType:
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        return code
    if not count and not any(line.lstrip().startswith("while") for line in lines):
        return code
    # An enclosing function keeps the closure's variables free, and takes any indentation.
    header = f"def _factory_({', '.join(code.co_freevars)}):\n"
    tree = ast.parse(header + "".join(" " + line for line in lines))
    ast.increment_lineno(tree, first - 2)
    rewriter = _Tracer(filename) if count else _LoopBounder(filename)
    tree = ast.fix_missing_locations(rewriter.visit(tree))
    result = compile(tree, filename, "exec")
    for name in ("_factory_", code.co_name):
        result = next(c for c in result.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return result
