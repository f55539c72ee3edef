"""Print the seconds an iteration of one library's `KMeans` takes on two local workers.

`scale.py` runs this file in each library's own environment, so it imports nothing of ours.
"""

import os
import sys
from importlib import import_module
from time import perf_counter

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait

N_WORKERS, N_BLOCKS = 2, 8


def main(library: str, n_points: int, n_features: int, n_clusters: int) -> None:
    """The difference between a long and a short fit leaves out what is done only once."""
    threads = str(max(1, (os.cpu_count() or 1) // N_WORKERS))
    pools = ("NUMBA", "OMP", "OPENBLAS", "MKL")
    cluster = LocalCluster(
        n_workers=N_WORKERS,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        env={f"{pool}_NUM_THREADS": threads for pool in pools},
    )
    with cluster, Client(cluster):
        shape, chunks = (n_points, n_features), (-(-n_points // N_BLOCKS), n_features)
        points = da.random.default_rng(0).standard_normal(shape, chunks=chunks)
        points = points.astype(np.float32).persist()
        wait(points)
        init = points[:n_clusters].compute()

        def seconds(max_iter: int) -> float:
            model = import_module(library).KMeans(n_clusters, init=init, max_iter=max_iter, tol=0)
            start = perf_counter()
            model.fit(points)
            return perf_counter() - start

        _, short, long = map(seconds, (2, 2, 12))
    print((long - short) / 10)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
