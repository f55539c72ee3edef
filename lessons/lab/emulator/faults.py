"""What can go wrong in a kernel, and where in its source."""

import linecache
import sys
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

# Present in the globals of every rebound function, which tells its frames from the emulator's.
KERNEL_MARK = "__emulated__"


class Line(NamedTuple):
    """A line of kernel source."""

    filename: str
    number: int

    @classmethod
    def of(cls, frame: FrameType) -> "Line":
        return cls(frame.f_code.co_filename, frame.f_lineno)

    @property
    def text(self) -> str:
        return linecache.getline(self.filename, self.number).strip()

    def __str__(self) -> str:
        return f"{Path(self.filename).name}:{self.number}: {self.text}"


def kernel_frame() -> FrameType:
    """The innermost running frame of kernel source."""
    frame = sys._getframe(1)
    while KERNEL_MARK not in frame.f_globals and frame.f_back is not None:
        frame = frame.f_back
    return frame


_sites: dict[tuple[int, int], tuple[int, Line, CodeType]] = {}


def site_of(frame: FrameType) -> tuple[int, Line, CodeType]:
    """A number for the expression that `frame` is evaluating, its line, and its code.

    The bytecode offset will not do: it shifts as Python specializes an instruction. Keeping the
    code keeps its id from being reused.
    """
    key = (id(frame.f_code), frame.f_lasti)
    if key not in _sites:
        span = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        _sites[key] = (hash((key[0], span)), Line.of(frame), frame.f_code)
    return _sites[key]


def here() -> Line:
    """The line that the running thread has reached."""
    return Line.of(kernel_frame())


class KernelFault(Exception):
    """A kernel did something that is wrong or undefined on a GPU.

    `culprits` says who did what, and on which line.
    """

    def __init__(self, problem: str, *culprits: tuple[str, Line | None]) -> None:
        self.problem, self.culprits = problem, culprits
        details = [f"\n  {who}" + (f" at {line}" if line else "") for who, line in culprits]
        super().__init__(problem + "".join(details))


class OutOfBounds(KernelFault):
    """An index is negative or past the end."""


class Misaligned(KernelFault):
    """A vector access does not start at a multiple of its size."""


class Race(KernelFault):
    """Two threads touch one element, one of them writes, and nothing orders them."""


class UninitializedRead(KernelFault):
    """A thread reads shared or local memory that was never written, or a lane that has exited."""


class Deadlock(KernelFault):
    """Threads wait for others that never arrive."""


class EndlessLoop(Deadlock):
    """A while loop has run for so long that it is taken to have no end."""


class BadLaunch(KernelFault):
    """A GPU would refuse this grid, block, shared memory or argument."""


class KernelCrash(KernelFault):
    """The kernel's source raised an ordinary Python exception, which is the `__cause__`."""
