"""Assign for points that do not fit on the GPU: stream them through it, a chunk at a time."""

from typing import Any

from numpy.typing import NDArray

from lessons.l06_flash_assign.solution import THREADS, nearest_center
from lessons.l18_streams.machine import Machine
from lessons.lab.gpu import blocks_for


def queue_assign(stream: Any, chunk: Any, centers: Any, labels: Any) -> None:
    """Queue lesson 6's kernel on one chunk."""
    stream.launch(nearest_center, blocks_for(len(chunk), THREADS), THREADS, chunk, centers, labels)


def assign_in_turns(
    machine: Machine, points: NDArray[Any], centers: NDArray[Any], chunk_rows: int
) -> NDArray[Any]:
    """Fill, upload, compute, wait. Of the three engines, two are always idle."""
    n_points, n_features = points.shape
    staging = machine.pinned((chunk_rows, n_features), "float32")
    chunk = machine.empty((chunk_rows, n_features), "float32")
    gpu_centers, labels = machine.to_device(centers), machine.empty(n_points, "int32")
    stream = machine.stream()
    for first in range(0, n_points, chunk_rows):
        rows = points[first : first + chunk_rows]
        n = len(rows)
        machine.fill(staging[:n], rows)
        stream.upload(chunk[:n], staging[:n])
        queue_assign(stream, chunk[:n], gpu_centers, labels[first : first + n])
        stream.synchronize()
    return machine.to_host(labels)


def assign_overlapped(
    machine: Machine, points: NDArray[Any], centers: NDArray[Any], chunk_rows: int
) -> NDArray[Any]:
    """The same steps with two of each buffer, so that all three engines can work at once."""
    n_points, n_features = points.shape
    stagings = [machine.pinned((chunk_rows, n_features), "float32") for _ in range(2)]
    chunks = [machine.empty((chunk_rows, n_features), "float32") for _ in range(2)]
    gpu_centers, labels = machine.to_device(centers), machine.empty(n_points, "int32")
    copying, computing = machine.stream(), machine.stream()
    # The last upload and the last kernel of each slot. An empty stream's event happens at once.
    uploaded = [copying.record() for _ in range(2)]
    computed = [computing.record() for _ in range(2)]
    for turn, first in enumerate(range(0, n_points, chunk_rows)):
        rows, slot = points[first : first + chunk_rows], turn % 2
        n = len(rows)
        staging, chunk = stagings[slot][:n], chunks[slot][:n]
        # exercise: Fill staging, upload it on one stream and assign on the other. Before each of
        # exercise: the three, wait for the one event that makes it safe, and for nothing more.
        uploaded[slot].synchronize()
        machine.fill(staging, rows)

        copying.wait(computed[slot])
        copying.upload(chunk, staging)
        uploaded[slot] = copying.record()

        computing.wait(uploaded[slot])
        queue_assign(computing, chunk, gpu_centers, labels[first : first + n])
        computed[slot] = computing.record()
        # end exercise
    return machine.to_host(labels)
