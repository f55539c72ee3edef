"""Run a stage on a problem, check its answer, and keep what it did."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import typeof

from flashkm_numba.gpu.compat import HAS_COMPILER, compile_ptx
from lessons.lab.device import RealGpu
from lessons.lab.emulator import Report
from lessons.lab.gpu import DeviceArray, EmulatedGpu, Gpu, Launch
from lessons.lab.spec import Skipped
from lessons.lab.tasks import Case, Problem, Task, WrongAnswer


@dataclass
class Run:
    """One call of a stage."""

    outputs: tuple[Any, ...]  # on the host
    launches: list[Launch]
    allocated_bytes: int  # by the stage: its outputs and scratch, not its inputs

    @property
    def report(self) -> Report:
        """The emulator's counts, summed over the launches that every iteration makes."""
        return Report.sum(launch.report for launch in self.launches if not launch.once_per_fit)

    def report_of(self, kernel_name: str) -> Report:
        """The counts of one kernel's launches."""
        return Report.sum(launch.report for launch in self.launches if launch.name == kernel_name)

    def ptx(self, cc: tuple[int, int] = (8, 0)) -> dict[str, str]:
        """The PTX of each kernel of an emulated run, by name, for the arguments that it got."""
        if not HAS_COMPILER:
            raise Skipped("it needs NVIDIA's compiler, numba-cuda, which is not installed")
        versions = dict.fromkeys(
            (launch.name, launch.kernel, tuple(map(typeof, launch.args)))
            for launch in self.launches
        )
        code: dict[str, str] = {}
        for name, kernel, types in versions:
            try:
                code[name] = code.get(name, "") + compile_ptx(kernel, types, cc)
            except Exception as error:
                # By name, because these classes exist only where numba-cuda does.
                if type(error).__name__ in ("NvvmSupportError", "DynamicLibNotFoundError"):
                    raise Skipped(
                        "it needs CUDA's libraries: install the compiler extra"
                    ) from error
                raise
        return code


def run(stage: Callable[..., Any], problem: Problem, gpu: Gpu) -> Run:
    """Upload the inputs, call `stage(gpu, *inputs)`, and verify what comes back."""
    inputs = [gpu.to_device(x) if isinstance(x, np.ndarray) else x for x in problem.inputs]
    n_launches, n_bytes = len(gpu.launches), gpu.allocated_bytes
    result = stage(gpu, *inputs)
    outputs = tuple(
        gpu.to_host(x) if isinstance(x, DeviceArray) else x
        for x in (result if isinstance(result, tuple) else (result,))
    )
    problem.verify(*outputs)
    if isinstance(gpu, EmulatedGpu):
        for before, after in zip(problem.inputs, inputs, strict=True):
            if isinstance(after, DeviceArray) and before.tobytes() != after.raw.tobytes():
                raise WrongAnswer("The stage changed its input, which the next iteration needs.")
    return Run(outputs, gpu.launches[n_launches:], gpu.allocated_bytes - n_bytes)


def measure(stage: Callable[..., Any], task: Task, case: Case, seed: int | None = None) -> Run:
    """Run a stage on the counting emulator. A `seed` shuffles the order of its threads."""
    return run(stage, task.pose(case), EmulatedGpu(count=True, seed=seed))


def gpu_ms(stage: Callable[..., Any], task: Task, case: Case, gpu: RealGpu) -> float:
    """Check a stage's answer on a GPU, then time the launches that every iteration makes."""
    launches = run(stage, task.pose(case), gpu).launches
    return gpu.time_launches([launch for launch in launches if not launch.once_per_fit])[0]
