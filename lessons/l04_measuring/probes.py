"""Small kernels that each strain one part of a GPU, and the experiments that time them."""

import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from numba import float32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.interface import Array
from lessons.lab.device import RealGpu

THREADS = 256
ROW = 128
RATES = (
    "memory (GB/s)",
    "cache lines (billion/s)",
    "atomics (billion/s)",
    "one queue (million/s)",
)


@cuda.jit
def copy(source: Array, target: Array) -> None:
    """Four loads in flight for each thread, because one is too few to keep memory busy."""
    i, step = cuda.grid(1), cuda.gridsize(1)
    a, b, c, d = source[i], source[i + step], source[i + 2 * step], source[i + 3 * step]
    target[i], target[i + step], target[i + 2 * step], target[i + 3 * step] = a, b, c, d


@cuda.jit
def read_lines(table: Array, out: Array) -> None:
    """Each load takes 32 lines of a table that stays in the cache."""
    total = float32(0)
    for column in range(table.shape[1]):
        total += table[cuda.threadIdx.x % 32, column]
    out[cuda.grid(1)] = total


@cuda.jit
def add_to_rows(table: Array) -> None:
    """One atomic a thread and no loads. The table has ROW columns and a power of two of rows."""
    index = cuda.grid(1)
    cuda.atomic.add(table, ((index // ROW) & (table.shape[0] - 1), index % ROW), float32(1))


@cuda.jit
def tick(cell: Array) -> None:
    """Next to no work."""
    if cuda.grid(1) == 0:
        cell[0] += 1


def rates(gpu: RealGpu, _: ModuleType) -> dict[str, float]:
    """How much of each kind of work this GPU does in a second."""

    def seconds(kernel: Any, n_threads: int, *args: Any) -> float:
        step = partial(gpu.launch, kernel, n_threads // THREADS, THREADS, *args)
        step()
        return gpu.time(step)[0] / 1e3

    many, few = 1 << 26, 1 << 20
    source, target = gpu.zeros(many, "float32"), gpu.empty(many, "float32")
    cached, spread, crowded = (gpu.zeros((n_rows, ROW), "float32") for n_rows in (32, 1024, 1))
    per_second = (
        8 * many / seconds(copy, many // 4, source, target) / 1e9,
        few * ROW / seconds(read_lines, few, cached, target) / 1e9,
        many / seconds(add_to_rows, many, spread) / 1e9,
        many / ROW / seconds(add_to_rows, many, crowded) / 1e6,
    )
    return dict(zip(RATES, per_second, strict=True))


def _host_ms(*steps: Callable[[], object]) -> float:
    cuda.synchronize()
    began = time.perf_counter()
    for step in steps:
        step()
    return 1e3 * (time.perf_counter() - began)


def stopwatches(gpu: RealGpu, solution: ModuleType) -> dict[str, float]:
    """One kernel, timed in five ways."""
    n_threads, never_compiled = 1 << 22, cuda.jit(read_lines.py_func)
    table, out = gpu.zeros((32, ROW), "float32"), gpu.empty(n_threads, "float32")
    launch = partial(never_compiled[n_threads // THREADS, THREADS], table.raw, out.raw)
    return {
        "host clock, first call (ms)": _host_ms(launch, cuda.synchronize),
        "host clock, no wait (ms)": min(_host_ms(launch) for _ in range(5)),
        "host clock, then wait (ms)": min(_host_ms(launch, cuda.synchronize) for _ in range(5)),
        "events (ms)": solution.time_ms(launch, cuda.event, 9),
        "events, queued ahead (ms)": gpu.time(launch)[0],
    }


def launch_cost(gpu: RealGpu, _: ModuleType) -> dict[str, float]:
    """Microseconds for each of a run of tiny kernels: from Python, and replayed as a graph."""
    n_launches, cell = 200, gpu.zeros(1, "int32")

    def launch_all(stream: Any = 0) -> None:
        for _ in range(n_launches):
            tick[256, 32, stream](cell.raw)

    def microseconds(step: Callable[[], object], wait: Callable[[], object]) -> float:
        return 1e3 * min(_host_ms(step, wait) for _ in range(3)) / n_launches

    costs = {"from Python (us)": microseconds(launch_all, cuda.synchronize)}
    if find_spec("cupy"):
        import cupy

        stream = cupy.cuda.Stream(non_blocking=True)
        numba_stream = cuda.external_stream(stream.ptr)
        stream.begin_capture()
        launch_all(numba_stream)
        graph = stream.end_capture()
        costs["in a graph (us)"] = microseconds(partial(graph.launch, stream), stream.synchronize)
    if gpu.to_host(cell)[0] != 3 * n_launches * len(costs):
        raise RuntimeError("Not every launch ran, so the times mean nothing.")
    return costs
