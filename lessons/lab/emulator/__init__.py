"""A warp-accurate emulator: runs the Python source of `@cuda.jit` kernels without a GPU.

Every GPU thread is a greenlet that runs until it must wait at a barrier or a shuffle. Races are
found from what *could* overlap, so a missing barrier fails on every run, not by luck.

Integers are Python integers, which wrap only in casts and stores, and a Python literal does not
widen a float32 as it does under Numba. Check types on the PTX, not here.

    launcher.py    the entry point           rebind.py      a kernel's names -> their stand-ins
    threads.py     who runs, who waits       namespace.py   the emulated `cuda`
    arrays.py      indexing and bounds       races.py       which accesses are ordered
    tally.py       accesses -> requests      instrument.py  loops and branches, for the tally
    report.py      what was counted          faults.py      what went wrong
"""

from lessons.lab.emulator.faults import (
    BadLaunch,
    Deadlock,
    EndlessLoop,
    KernelCrash,
    KernelFault,
    Misaligned,
    OutOfBounds,
    Race,
    UninitializedRead,
)
from lessons.lab.emulator.launcher import launch
from lessons.lab.emulator.namespace import exchange, lane
from lessons.lab.emulator.rebind import twin
from lessons.lab.emulator.report import Counts, Report, Request

__all__ = [
    "BadLaunch",
    "Counts",
    "Deadlock",
    "EndlessLoop",
    "KernelCrash",
    "KernelFault",
    "Misaligned",
    "OutOfBounds",
    "Race",
    "Report",
    "Request",
    "UninitializedRead",
    "exchange",
    "lane",
    "launch",
    "twin",
]
