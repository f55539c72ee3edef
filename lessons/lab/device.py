"""A real GPU behind the `gpu` object, and how its kernels are timed."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np
from numba import float32
from numpy.typing import NDArray

from flashkm_numba.gpu.compat import HAS_COMPILER, cuda
from lessons.lab.gpu import DeviceArray, EmulatedGpu, Gpu, Launch, blocks_for

TIME_BUDGET_MS = 300
MAX_REPEATS = 15
# A dependent FMA takes about 2 ns, so this covers the host's 50 us a launch three times over.
STALL_STEPS = 80_000

# Dense float16 tensor-core operations a clock on one multiprocessor, where it is not 1024.
_TENSOR_FLOPS = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192}


def has_gpu() -> bool:
    """Is a GPU usable? Set LESSONS_NO_GPU=1 to work as if there were none."""
    return HAS_COMPILER and not os.environ.get("LESSONS_NO_GPU") and bool(cuda.is_available())


def best_gpu() -> Gpu:
    """The real GPU if there is one, else the emulator."""
    return RealGpu() if has_gpu() else EmulatedGpu()


@dataclass(frozen=True)
class Card:
    """A GPU's name and nominal ceilings, from its clocks and widths."""

    name: str
    bytes_per_s: float
    float32_flops: float
    tensor_flops: float


@cuda.jit
def clear(flat: Any) -> None:
    for i in range(cuda.grid(1), flat.size, cuda.gridsize(1)):
        flat[i] = 0


@cuda.jit
def stall(cell: Any, n_steps: int) -> None:
    value = cell[0]
    for _ in range(n_steps):
        value = cuda.fma(value, value, float32(0.125))
    cell[0] = value


def start(launch: Launch) -> None:
    """Queue a launch, without Numba's warning about small grids."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*Grid size.*")
        launch.kernel[launch.grid, launch.block, 0, launch.shared_bytes](*launch.args)


class RealGpu(Gpu):
    """Runs kernels on the current CUDA device, in the default stream."""

    def __init__(self) -> None:
        super().__init__()
        self.n_multiprocessors = int(cuda.get_current_device().MULTIPROCESSOR_COUNT)

    def card(self) -> Card:
        device = cuda.get_current_device()
        name = device.name.decode() if isinstance(device.name, bytes) else str(device.name)
        major, minor = device.compute_capability
        clocks = self.n_multiprocessors * device.CLOCK_RATE * 1e3
        return Card(
            name,
            2 * device.MEMORY_CLOCK_RATE * 1e3 * device.GLOBAL_MEMORY_BUS_WIDTH / 8,
            2 * (64 if (major, minor) <= (8, 0) else 128) * clocks,
            _TENSOR_FLOPS.get((major, minor), 1024) * clocks,
        )

    def to_host(self, array: DeviceArray) -> NDArray[Any]:
        return np.asarray(array.raw.copy_to_host())

    def time(self, *steps: Callable[[], object], n_launches: int = 0) -> list[float]:
        """Median GPU milliseconds: of all the steps in a row, then of each. Compile them first.

        A kernel stalls the GPU while the host queues the steps, so the events see the kernels back
        to back and not Python's cost of launching them. If a step is several launches, give the
        total as `n_launches`.
        """
        cell = self._upload(np.zeros(1, np.float32))
        hold = Launch(stall, 1, 1, (cell, STALL_STEPS * (max(n_launches, len(steps)) + 1)))
        events = [cuda.event() for _ in range(len(steps) + 1)]
        spans = [(events[0], events[-1]), *pairwise(events)]
        rounds: list[list[float]] = []
        while len(rounds) < MAX_REPEATS and sum(times[0] for times in rounds) < TIME_BUDGET_MS:
            start(hold)
            events[0].record()
            for step, event in zip(steps, events[1:], strict=True):
                step()
                event.record()
            events[-1].synchronize()
            rounds.append([float(cuda.event_elapsed_time(*span)) for span in spans])
        return [median(times) for times in zip(*rounds, strict=True)]

    def time_launches(self, launches: Sequence[Launch]) -> list[float]:
        """`time` for launches made earlier, replayed on the arrays that they ran on."""
        return self.time(*(partial(start, launch) for launch in launches))

    def _empty(self, shape: int | tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return cuda.device_array(shape, dtype)

    def _clear(self, raw: Any) -> None:
        # As a launch like any other, clearing is replayed and timed with the stage.
        flat = DeviceArray(raw.reshape(int(raw.size)))
        self.launch(clear, min(blocks_for(flat.size, 256), 4096), 256, flat)

    def _upload(self, array: NDArray[Any]) -> Any:
        return cuda.to_device(array)

    def _run(self, launch: Launch) -> None:
        start(launch)
