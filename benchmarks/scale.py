"""Fits beyond memory and beyond one process: python -m benchmarks.scale COMMAND --help."""

import argparse
import inspect
import json
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from flashkm_numba import KMeans, devices, lloyd, rules, sources, validate
from flashkm_numba.grid import choose_grid
from flashkm_numba.interface import Array, Backend
from flashkm_numba.sources.budget import plan_chunks
from reference import contract, datasets

_GENERATED_VALUES = 2**27  # at a time


def _timed_fit(
    points: Array, init: Array, backend: Backend, limit: int | None, n_iter: int
) -> tuple[float, lloyd.Fit]:
    """The median seconds of an iteration after the first, and the fit."""
    rows, starts, clock = validate.one_problem(points), np.array([0, len(init)]), []
    with sources.open_source(rows, backend, starts, limit) as source:
        source.bursts = lambda model: (1, 1)  # type: ignore[method-assign]
        grid, centers = choose_grid(source, rules.EUCLIDEAN), backend.upload(init, np.float32)
        model = lloyd.new_model(backend, centers, starts, rules.EUCLIDEAN, grid, n_iter)
        fit = lloyd.run(source, model, lambda *_: clock.append(perf_counter()))
    return float(np.median(np.diff(clock))), fit


def _seconds(call: Callable[[], Any]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def _generate(backend: Any, points: Array) -> Array:
    """Fill a host array with Gaussian values. The GPU draws them many times faster than NumPy."""
    import cupy

    from flashkm_numba.gpu.runtime import Copy

    rng, lane = cupy.random.default_rng(0), backend.runtime.lane()
    step = _GENERATED_VALUES // points.shape[1]
    for first in range(0, len(points), step):
        part = points[first : first + step]
        drawn = rng.standard_normal(part.shape, dtype=np.float32).astype(part.dtype)
        lane.start([Copy(drawn, part, upward=False)])
        lane.wait()
    return points


def _upload_seconds(backend: Backend, points: Array) -> float:
    return min(_seconds(partial(backend.upload, points)) for _ in range(3))


def upload(n_points: int = 2**22, n_features: int = 128) -> None:
    """The rate from pageable memory, by the number of staging threads and the size of a piece."""
    from flashkm_numba.gpu import staging

    with devices.open_gpu(None) as backend:
        points = _generate(backend, np.empty((n_points, n_features), np.float16))
        for staging.MOST_THREADS in (4, 8, 12, 16):
            for staging.PIECE_BYTES in (2**20, 2**21, 2**22, 2**23):
                rate = points.nbytes / _upload_seconds(backend, points) / 1e9
                print(f"{staging.MOST_THREADS} threads, {staging.PIECE_BYTES:,} B: {rate:.1f} GB/s")


def gpu(n_points: int = 2**24, n_features: int = 128, limit: int = 900 * 10**6) -> None:
    """A streamed iteration beside its copy time, its compute time, and `kmeans_largeN`."""
    import cupyx

    shape, ours = (n_points, n_features), {}
    with devices.open_gpu(None) as backend:
        pinned = _generate(backend, cupyx.empty_pinned(shape, np.float16))
        arrays = {"pageable": _generate(backend, np.empty(shape, np.float16)), "pinned": pinned}
        copying = {name: _upload_seconds(backend, array) for name, array in arrays.items()}
        print({name: f"{pinned.nbytes / s / 1e9:.1f} GB/s" for name, s in copying.items()})
        for n_clusters in (1024, 32768):
            init = pinned[:n_clusters]
            compute, whole = _timed_fit(pinned, init, backend, None, 4)
            room = limit + 6000 * n_clusters  # so that the chunks are the same for every K
            plan = plan_chunks(validate.one_problem(pinned), backend, n_clusters, room)
            assert plan, "The limit must be too small for the points."
            share = 1 - plan.n_resident * plan.chunk_rows / n_points
            print(f"K={n_clusters}: compute {1e3 * compute:.1f} ms, {plan}")
            for name, points in arrays.items():
                seconds, fit = _timed_fit(points, init, backend, room, 4)
                ours[name, n_clusters], copy = seconds, share * copying[name]
                print(
                    f"  {name}: {1e3 * seconds:.1f} ms an iteration, copy {1e3 * copy:.1f} ms, "
                    f"{seconds / max(copy, compute):.2f} x the floor, "
                    f"same centers: {bool((fit.model.centers == whole.model.centers).all())}"
                )
    import torch
    from flash_kmeans import kmeans_largeN

    for name, points in arrays.items():
        tensor = torch.from_numpy(points)

        def peer(n_iter: int, tensor: Any = tensor) -> None:
            kmeans_largeN(tensor, 1024, max_iters=n_iter, init_centroids=tensor[:1024].clone())
            torch.cuda.synchronize()

        _, short, long = (_seconds(partial(peer, n_iter)) for n_iter in (1, 1, 4))
        seconds = (long - short) / 3
        ratio = seconds / ours[name, 1024]
        print(f"kmeans_largeN, K=1024, {name}: {1e3 * seconds:.1f} ms, {ratio:.2f} x ours")


def billion(
    n_points: int = 10**9, n_features: int = 8, n_clusters: int = 256, limit: int = 4 * 10**9
) -> None:
    """A billion float16 rows through a capped GPU, with labels checked against the oracle."""
    import resource

    import cupy

    pool = cupy.get_default_memory_pool()
    with devices.open_gpu(None) as backend:
        start = perf_counter()
        points = _generate(backend, np.empty((n_points, n_features), np.float16))
        print(f"Generated {points.nbytes / 1e9:.0f} GB in {perf_counter() - start:.1f} s")
        print(plan_chunks(validate.one_problem(points), backend, n_clusters, limit))
        pool.free_all_blocks()
        start = perf_counter()
        seconds, fit = _timed_fit(points, points[:n_clusters], backend, limit, 4)
        print(f"{seconds:.3f} s an iteration; {perf_counter() - start:.1f} s for a fit of 4")
        rows = np.linspace(0, n_points - 1, 50_000).astype(np.int64)
        labels, centers = backend.download(fit.labels[rows]), backend.download(fit.model.centers)
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"Peak: {pool.total_bytes() / 1e9:.2f} GB on the GPU, {on_host / 1e9:.1f} GB on the host")
    n_wrong = len(contract.wrong_labels(points[rows], centers, labels))
    print(f"{n_wrong} of {len(rows):,} checked labels differ from the oracle's")


def file(
    n_points: int = 2 * 10**6, n_features: int = 128, n_clusters: int = 256, max_iter: int = 10
) -> None:
    """On the CPU, a file in the page cache that is ten times `memory_limit`."""
    for name, make in (
        ("Gaussian", datasets.gaussian),
        ("Separated blobs", partial(datasets.blobs, n_clusters=n_clusters)),
    ):
        print(name)
        _file_against_memory(make(n_points, n_features), n_clusters, max_iter)


def _file_against_memory(points: Array, n_clusters: int, max_iter: int) -> None:
    limit, init = points.nbytes // 10, points[:n_clusters]
    kmeans = partial(KMeans, n_clusters, init=init, max_iter=max_iter, tol=0, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "points.npy"), points)
        mapped = np.load(Path(folder, "points.npy"), mmap_mode="r")
        fits = partial(kmeans().fit, points), partial(kmeans(memory_limit=limit).fit, mapped)
        contract.check_same_bits(*(fit() for fit in fits))
        turns = [[_seconds(fit) for fit in fits] for _ in range(3)]
        whole, streamed = (median(column) for column in zip(*turns, strict=True))
        tracemalloc.start()
        outputs = fits[1]().labels_.nbytes
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    print(f"  In memory {whole:.2f} s, streamed {streamed:.2f} s: {streamed / whole:.2f} x")
    print(f"  Peak {peak / 1e6:.1f} MB; limit {limit / 1e6:.1f} + labels {outputs / 1e6:.1f} MB")


def dask(
    peer_python: str = sys.executable,
    n_points: int = 2 * 10**6,
    n_features: int = 64,
    n_clusters: int = 256,
) -> None:
    """Two worker processes, beside dask-ml, which `peer_python` must be able to import."""
    shape, seconds = [str(n_points), str(n_features), str(n_clusters)], {}
    for library, python in (("flashkm_numba", sys.executable), ("dask_ml.cluster", peer_python)):
        command = [python, "-m", "benchmarks.scale_cluster", library, *shape]
        seconds[library] = json.loads(subprocess.check_output(command))
        print(f"{library}: {seconds[library]:.3f} s an iteration")
    print(f"{seconds['dask_ml.cluster'] / seconds['flashkm_numba']:.1f} x faster")


def main() -> None:
    """Each function above is a command, and its parameters are the options."""
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for function in (upload, gpu, billion, file, dask):
        command = commands.add_parser(function.__name__, help=function.__doc__)
        command.set_defaults(function=function)
        for name, parameter in inspect.signature(function).parameters.items():
            option, default = "--" + name.replace("_", "-"), parameter.default
            command.add_argument(option, type=type(default), default=default, help=str(default))
    options = vars(parser.parse_args())
    options.pop("function")(**options)


if __name__ == "__main__":
    main()
