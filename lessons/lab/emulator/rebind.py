"""Copy a kernel so that the names it uses lead to the emulator instead of the compiler."""

import builtins
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from lessons.lab.emulator import instrument
from lessons.lab.emulator.faults import KERNEL_MARK
from lessons.lab.emulator.namespace import cuda
from lessons.lab.emulator.scalars import MATH, cast_to

Function = TypeVar("Function", bound=Callable[..., Any])

# By id, because primitives need not be hashable. Holding the primitive keeps its id unique.
_TWINS: dict[int, tuple[Any, Any]] = {id(old): (old, new) for old, new in MATH.items()}


def twin(primitive: Any) -> Callable[[Function], Function]:
    """Register the decorated function as what emulated kernels call in place of `primitive`."""

    def register(stand_in: Function) -> Function:
        _TWINS[id(primitive)] = (primitive, stand_in)
        return stand_in

    return register


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> frozenset[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)


def _cells(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a factory may leave a variable unset on this path
            yield name, cell.cell_contents


class _Module:
    """A module whose attributes are translated on first use."""

    def __init__(self, module: ModuleType, translate: Callable[[Any], Any]) -> None:
        self._module, self._translate = module, translate

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = self._translate(getattr(self._module, name))
        return value


class Rebinder:
    """Translates one launch's kernel, so a constant patched between launches takes effect."""

    def __init__(self, count: bool) -> None:
        self.count = count
        self.functions: dict[FunctionType, Callable[..., Any]] = {}

    def translate(self, value: Any) -> Any:
        if id(value) in _TWINS:
            return _TWINS[id(value)][1]
        if isinstance(value, ModuleType):
            return cuda if value.__name__ == "numba.cuda" else _Module(value, self.translate)
        if isinstance(value, np.integer | np.bool_):
            return value.item()
        if isinstance(value, tuple):
            items = map(self.translate, value)
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, type) and issubclass(value, np.integer):
            return cast_to(np.dtype(value))
        if type(value).__module__.startswith("numba."):
            if hasattr(value, "py_func"):
                return self.function(value.py_func)
            if type(value).__name__ in ("Integer", "Float", "Boolean"):
                return cast_to(np.dtype(value.name))
        return value

    def function(self, original: FunctionType) -> Callable[..., Any]:
        if original in self.functions:
            return self.functions[original]
        code = instrument.traced(original.__code__, self.count)
        scope: dict[str, Any] = {"__builtins__": builtins, KERNEL_MARK: True, **instrument.HOOKS}
        cells = {name: CellType() for name in code.co_freevars}
        copy = FunctionType(code, scope, original.__name__, None, tuple(cells.values()))
        # Registered before its names are translated, in case one of them leads back to it.
        self.functions[original] = instrument.called(copy) if self.count else copy
        copy.__defaults__ = self.translate(original.__defaults__)
        for name in _names(original.__code__) & original.__globals__.keys():
            scope[name] = self.translate(original.__globals__[name])
        for name, value in _cells(original):
            if name in cells:
                cells[name].cell_contents = self.translate(value)
        return self.functions[original]
