"""The GPU cases, beside flashlib and flash-kmeans. Everyone gets the same torch tensors."""

import functools
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.race import OURS, Case, Contender, Outcome, best_seconds
from benchmarks.workloads import Shape
from flashkm_numba import KMeans, assign, batched_kmeans
from reference import datasets

Tensor = Any

SHAPES = workloads.GPU
DTYPES = ["float16", "float32"]
SECONDS = 0.15
_MODULES = {"flashlib": "flashlib.primitives.kmeans", "flash-kmeans": "flash_kmeans"}
PEERS = list(_MODULES)
_DEVICE = "cuda"
_ORACLE_WORK = 2**33  # n_points * n_clusters * n_features of the sample that is checked


def wait() -> None:
    """Return once the GPU is idle."""
    torch.cuda.synchronize()


@functools.cache
def ceilings() -> tuple[float, float]:
    """FLOP/s of a float16 matrix product, and bytes a second of a copy."""
    square = torch.ones((8192, 8192), dtype=torch.float16, device=_DEVICE)
    long = torch.ones(2**28, device=_DEVICE)
    return (
        2 * len(square) ** 3 / best_seconds(lambda: square @ square, wait),
        2 * long.nbytes / best_seconds(long.clone, wait),
    )


def describe() -> str:
    """The hardware."""
    flops, bandwidth = ceilings()
    return (
        f"{torch.cuda.get_device_name()}: {flops / 1e12:.0f} TFLOP/s in float16, "
        f"{bandwidth / 1e12:.2f} TB/s"
    )


def _problems(shape: Shape, dtype: str) -> tuple[Tensor, Tensor]:
    """[n_problems, n_points, n_features] points, and some of them as initial centers."""
    torch.cuda.empty_cache()  # the last case's memory, which CuPy could not use otherwise
    torch.manual_seed(0)
    if shape.data in ("pixels", "patches"):
        points = torch.from_numpy(workloads.host_points(shape))[None].to(_DEVICE)
    else:
        points = torch.randn(shape[:3], device=_DEVICE)
    if shape.data == "offset":
        points += 100
    if shape.data == "blobs":
        middles = 20 * torch.rand((shape.n_clusters, shape.n_features), device=_DEVICE) - 10
        points += middles[torch.randint(shape.n_clusters, shape[:2], device=_DEVICE)]
    if shape.data == "tight":  # four groups, whose spread is too small for float16
        middles = 20 * torch.rand((4, shape.n_features), device=_DEVICE) - 10
        points = points / 1000 + middles[torch.randint(4, shape[:2], device=_DEVICE)]
    points = points.to(getattr(torch, dtype))
    init = points[:, torch.randperm(shape.n_points, device=_DEVICE)[: shape.n_clusters]]
    if shape.data == "sentinel":
        points[:, shape.n_points // 2] = max(datasets.MISSING, torch.finfo(points.dtype).min)
    return points, init.contiguous()


def _wrong(points: Tensor, centers: Tensor, labels: Tensor) -> float:
    """`reference.oracle.nearest` on a sample. In torch, as NumPy would take minutes."""
    step = max(1, len(points) * centers.numel() // _ORACLE_WORK, len(points) * len(centers) >> 26)
    sample = points[::step].double()
    total = sample.new_zeros((len(sample), len(centers)))
    for x, c in zip(sample.T, centers.double().T, strict=True):
        total += (x[:, None] - c).square_()
    return float((total.argmin(dim=1) != labels[::step]).double().mean())


def _peer_fit(name: str, points: Tensor, init: Tensor, max_iter: int) -> Any:
    """Labels, centers and iterations. flashlib overwrites the initial centers, hence the clone."""
    return import_module(_MODULES[name]).batch_kmeans_Euclid(
        points, init.shape[1], max_iters=max_iter, tol=0.0, init_centroids=init.clone()
    )


def _peer_wrong(name: str, points: Tensor, centers: Tensor) -> float:
    """Judge one assign step, since a peer's labels belong to its centers before the last update."""
    centers = centers.to(points.dtype)
    return _wrong(points[-1], centers[-1], _peer_fit(name, points, centers, 1)[0][-1])


def _peer(name: str, points: Tensor, init: Tensor, max_iter: int) -> Outcome:
    _, centers, n_iter = _peer_fit(name, points, init, max_iter)
    return Outcome(n_iter, partial(_peer_wrong, name, points, centers))


def _single(points: Tensor, max_iter: int, **parameters: Any) -> Outcome:
    model = KMeans(max_iter=max_iter, **parameters).fit(points)
    return Outcome(model.n_iter_, partial(_wrong, points, model.cluster_centers_, model.labels_))


def _batch(points: Any, init: Tensor, max_iter: int) -> Outcome:
    fit = batched_kmeans(points, init.shape[1], init=init, max_iter=max_iter, tol=0)
    return Outcome(fit.n_iter, lambda: _wrong(points[-1], fit.centers[-1], fit.labels[-1]))


def _as_one_call(contender: Contender, max_iter: int) -> Contender:
    return lambda _: contender(max_iter)._replace(n_iter=1)


def fit_case(shape: Shape, dtype: str) -> Case:
    """Whole fits from the same initial centers."""
    points, init = _problems(shape, dtype)
    ours: Contender = partial(_batch, points, init)
    if shape.n_problems == 1:
        ours = partial(_single, points[0], n_clusters=shape.n_clusters, init=init[0], tol=0)
    peers: dict[str, Contender] = {name: partial(_peer, name, points, init) for name in PEERS}
    flops, bandwidth = ceilings()
    floor = max(shape.flops / flops, points.nbytes / bandwidth)
    return Case(str(shape), {OURS: ours, **peers}, floor)


def _predict(shape: Shape) -> Case:
    points, init = _problems(shape._replace(n_points=workloads.M), "float32")
    rows, model = points[:, : shape.n_points], KMeans.from_centers(init[0])

    def ours(_: int) -> Outcome:
        return Outcome(1, partial(_wrong, rows[0], init[0], model.predict(rows[0])))

    def flashlib(_: int) -> Outcome:
        labels = import_module(_MODULES["flashlib"]).euclid_assign_triton(rows, init)
        return Outcome(1, partial(_wrong, rows[0], init[0], labels[0]))

    return Case(str(shape), {OURS: ours, "flashlib": flashlib}, unit="call")


def _default_call() -> Case:
    """The peers have no k-means++, so the yardstick is our own random start."""
    shape = SHAPES["mid"]
    fit = partial(_single, _problems(shape, "float32")[0][0], n_clusters=shape.n_clusters)
    ours = _as_one_call(partial(fit, random_state=0), 300)
    random = _as_one_call(partial(fit, random_state=0, init="random", n_init=1), 300)
    return Case(str(shape), {OURS: ours}, yardsticks={"init=random": random}, unit="call")


def _ragged() -> Case:
    """Ten sizes, twenty problems of each, since the peer compiles its kernels for every size."""
    sizes = np.random.default_rng(0).permutation(np.geomspace(100, 200_000, 10).repeat(20))
    sizes = sizes.astype(int)
    shape = Shape(len(sizes), int(sizes.mean()) + 1, 64, 64)
    even, even_init = _problems(shape, "float16")
    problems = list(even.flatten(0, 1)[: sizes.sum()].split(sizes.tolist()))
    init = torch.stack([problem[: shape.n_clusters] for problem in problems])

    def loop(name: str, max_iter: int) -> Outcome:
        for problem, centers in zip(problems, init, strict=True):
            _peer_fit(name, problem[None], centers[None], max_iter)
        return Outcome()

    contenders: dict[str, Contender] = {
        OURS: lambda max_iter: _batch(problems, init, max_iter)._replace(n_iter=1),
        "flashlib": partial(loop, "flashlib"),
    }
    yardsticks: dict[str, Contender] = {
        "even batch": lambda max_iter: _batch(even, even_init, max_iter)._replace(n_iter=1)
    }
    return Case("200 x (100..200000) x 64, K=64", contenders, None, yardsticks, "call")


def _small_batch() -> Case:
    shape = Shape(32, 4096, 64, 64)
    points, init = _problems(shape, "float16")

    def ours(_: int) -> Outcome:
        fit = batched_kmeans(points, shape.n_clusters, init=init, max_iter=5, tol=0)
        return Outcome(1, lambda: _wrong(points[-1], fit.centers[-1], fit.labels[-1]))

    peers = {name: _as_one_call(partial(_peer, name, points, init), 5) for name in PEERS}
    return Case(f"{shape}, 5 iter.", {OURS: ours, **peers}, unit="call")


def _label_errors(data: str, dtype: str) -> Case:
    """One assign step. The peers have no such call in common, so theirs includes an update."""
    shape = Shape(1, 262_144, 128, 1024, data)
    points, init = _problems(shape, dtype)

    def ours(_: int) -> Outcome:
        return Outcome(1, partial(_wrong, points[0], init[0], assign(points[0], init[0])[0]))

    def peer(name: str, _: int) -> Outcome:
        labels = _peer_fit(name, points, init, 1)[0]
        return Outcome(1, partial(_wrong, points[0], init[0], labels[0]))

    peers: dict[str, Contender] = {name: partial(peer, name) for name in PEERS}
    return Case(str(shape), {OURS: ours, **peers}, unit="call")


EXTRAS: dict[str, tuple[str, Callable[[], Case]]] = {
    "predict-1": ("float32", partial(_predict, Shape(1, 1, 128, 1024))),
    "predict-1M": ("float32", partial(_predict, SHAPES["mid"])),
    "predict-tight": ("float32", partial(_predict, SHAPES["mid"]._replace(data="tight"))),
    "default": ("float32", _default_call),
    "ragged": ("float16", _ragged),
    "small-batch": ("float16", _small_batch),
    "errors-gaussian": ("float32", partial(_label_errors, "gaussian", "float32")),
    "errors-offset": ("float32", partial(_label_errors, "offset", "float32")),
    "errors-patches": ("float32", partial(_label_errors, "patches", "float32")),
    "errors-patches-16": ("float16", partial(_label_errors, "patches", "float16")),
    "tight-4": ("float32", partial(fit_case, Shape(1, 2**20, 4, 4096, "tight"), "float32")),
    "tight-128": ("float32", partial(fit_case, Shape(1, 2**19, 128, 1024, "tight"), "float32")),
    "mid-64": ("float64", partial(fit_case, SHAPES["mid"], "float64")),
}
