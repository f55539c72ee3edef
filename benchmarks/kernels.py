"""Where a GPU fit spends its time: python -m benchmarks.kernels mid patches"""

import argparse
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from benchmarks import workloads
from benchmarks.race import N_ITERATIONS, OURS, best_seconds
from flashkm_numba.gpu import plan

Span = tuple[float, float, str]  # start and end in microseconds, and the profiler's name


def times_by_kernel(spans: Iterable[Span]) -> dict[str, list[float]]:
    """The microseconds of each launch. One that is launched early counts from its turn."""
    times: dict[str, list[float]] = defaultdict(list)
    busy_until = 0.0
    for start, end, name in sorted(spans, key=lambda span: span[1]):
        ours = re.search(r"compiled(?:::|\d+)([a-z_]+)", name)
        times[ours[1] if ours else "copies and fills"].append(end - max(start, busy_until))
        busy_until = end
    return times


def profile(call: Callable[[], object]) -> dict[str, list[float]]:
    """`times_by_kernel` for what this call launches."""
    from torch import profiler
    from torch.autograd import DeviceType

    from benchmarks.gpu import wait

    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as recording:
        call()
        wait()
    return times_by_kernel(
        (event.time_range.start, event.time_range.end, event.name)
        for event in recording.events()
        if event.device_type == DeviceType.CUDA
    )


def print_profile(name: str, dtype: str) -> None:
    """A table of one fit's kernels, the costliest first."""
    from benchmarks.gpu import fit_case, wait

    shape = workloads.GPU[name]
    fit = fit_case(shape, dtype).contenders[OURS]
    seconds = best_seconds(lambda: fit(N_ITERATIONS), wait)
    times = profile(lambda: fit(N_ITERATIONS))
    busy = sum(map(sum, times.values()))
    print(f"\n{name}, {dtype}: {1e3 * seconds:.2f} ms, the GPU busy for {busy / 1e3:.2f} ms\n")
    print("| kernel | launches | µs in all | the longest |\n| --- | ---: | ---: | ---: |")
    for kernel, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print(f"| {kernel} | {len(each)} | {sum(each):.0f} | {max(each):.0f} |")
    longest_assign = max(max(each) for kernel, each in times.items() if "assign" in kernel)
    print(f"\nThe longest assign ran at {shape.flops / longest_assign / 1e6:.0f} TFLOP/s.")


def main() -> None:
    """Run the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("rows", nargs="+", choices=workloads.GPU)
    parser.add_argument("--dtype", default="float16", choices=["float16", "float32"])
    parser.add_argument("--mma", action="store_true", help="on Hopper, the other cards' screen")
    options = parser.parse_args()
    if options.mma:
        plan.hopper_screens = plan.mma_screens
    for name in options.rows:
        print_profile(name, options.dtype)


if __name__ == "__main__":
    main()
