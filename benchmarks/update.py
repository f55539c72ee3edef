"""The GPU's update against one read of the rows and their labels: python -m benchmarks.update"""

import warnings
from functools import partial
from statistics import median

import torch

from benchmarks.gpu import Tensor, ceilings
from benchmarks.kernels import profile
from benchmarks.race import N_ITERATIONS
from benchmarks.workloads import M
from flashkm_numba import KMeans

_ROWS = [  # dtype, features and clusters
    ("float16", 128, 1024),
    ("float32", 64, 1024),
    ("float32", 128, 1024),
    ("float32", 256, 1024),
    ("float16", 768, 1024),
    ("float32", 768, 1024),
    ("float16", 128, 8),
    ("float16", 128, 8192),
    ("float16", 131, 1024),
]


def update_microseconds(points: Tensor, init: Tensor, n_iter: int) -> tuple[float, float]:
    """Of a fit's last update: finding the moves, and sorting and adding them up."""
    fit = partial(KMeans(len(init), init=init, max_iter=n_iter, tol=0).fit, points)
    with warnings.catch_warnings(action="ignore"):  # skewed centers leave clusters empty
        fit()
        profiles = [profile(fit) for _ in range(5)]
    finding, adding = ([times[k][-1] for times in profiles] for k in ("update", "sum_segments"))
    return median(finding), median(adding)


def main() -> None:
    """Times are in units of one read. In a skewed update, one cluster takes every row."""
    print(f"| row | K | one read, µs | every row moves | finding | skewed | {N_ITERATIONS}th |")
    print("| --- |" + " ---: |" * 6)
    torch.manual_seed(0)
    for dtype, n_features, n_clusters in _ROWS:
        points = torch.randn((M, n_features), device="cuda").to(getattr(torch, dtype))
        init = points[:n_clusters]
        skewed = torch.cat([init[:1], init[1:] + 10])
        read = 1e6 * (points.nbytes + 4 * M) / ceilings()[1]
        finding, adding = update_microseconds(points, init, 1)
        others = (
            update_microseconds(points, skewed, 1),
            update_microseconds(points, init, N_ITERATIONS),
        )
        shares = [time / read for time in (finding + adding, finding, *map(sum, others))]
        cells = " | ".join(f"{share:.2f}" for share in shares)
        print(f"| {n_features} {dtype} | {n_clusters} | {read:.0f} | {cells} |")


if __name__ == "__main__":
    main()
