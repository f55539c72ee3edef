"""A stopwatch that tells the truth about a GPU, and a model that says what it will read."""

from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple


def time_ms(launch: Callable[[], object], new_event: Callable[[], Any], repeats: int) -> float:
    """The typical GPU time of `launch()`. On a real GPU, `new_event` is `cuda.event`."""
    # exercise: Warm up, time each of `repeats` launches between two events, and take the median.
    launch()
    times = []
    for _ in range(repeats):
        start, stop = new_event(), new_event()
        start.record()
        launch()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
    return float(median(times))
    # end exercise


class Work(NamedTuple):
    """What a stage asks of five parts of the GPU; or how much of each a GPU does in a second."""

    flops: float  # a multiply-add counts as two
    memory_bytes: float  # to and from global memory, if the caches catch every repeated read
    cache_lines: float  # the 128-byte lines that each load of each warp touches, added up
    atomics: float
    queue: float  # the atomics on the busiest address


def scatter_work(n_points: int, n_features: int, largest_cluster: int) -> Work:
    """Lesson 3's stage, where D is a multiple of 32 and the sums stay in the cache."""
    n_warps = n_points * n_features / 32
    return Work(
        flops=n_points * n_features,
        memory_bytes=4 * n_points * (n_features + 1),
        cache_lines=2 * n_warps,  # one line holds the label, and one the 32 features
        atomics=n_points * (n_features + 1),
        queue=largest_cluster,
    )


def matrix_work(n_points: int, n_features: int, n_clusters: int) -> Work:
    """Lesson 2's two kernels, where D and K are multiples of 32."""
    # exercise: Count as `scatter_work` does. A warp of `fill_distances` has one point and 32
    # exercise: centers, and the matrix is far too large for any cache.
    n_pairs = n_points * n_clusters
    inputs_and_labels = (n_points + n_clusters) * n_features + n_points
    return Work(
        flops=2 * n_pairs * n_features,
        memory_bytes=4 * (inputs_and_labels + 2 * n_pairs),
        cache_lines=n_pairs / 32 * n_features * (1 + 32) + n_pairs,
        atomics=0,
        queue=0,
    )
    # end exercise


def predict(work: Work, per_second: Work) -> tuple[float, str]:
    """The time in milliseconds, and the name of the field of `Work` that decides it."""
    # exercise: The five parts work at the same time. `Work._fields` has their names.
    times = [1e3 * amount / rate for amount, rate in zip(work, per_second, strict=True)]
    return max(zip(times, Work._fields, strict=True))
    # end exercise
