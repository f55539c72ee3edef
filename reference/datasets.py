"""Seeded data sets, [n_points, n_features], each hard on k-means in its own way."""

import functools
from typing import Any

import numpy as np

from reference.oracle import Array

PATCH_SHAPE = (8, 16)
MISSING = -9.999e9  # how data files often mark a missing value


def gaussian(n_points: int, n_features: int, dtype: Any = np.float32, seed: int = 0) -> Array:
    """No clusters at all, so no center is ever out of a point's reach."""
    return np.random.default_rng(seed).standard_normal((n_points, n_features)).astype(dtype)


def far_from_origin(
    n_points: int, n_features: int, dtype: Any = np.float32, seed: int = 0, offset: float = 100.0
) -> Array:
    """Gaussian data plus an offset, on which |x|^2 - 2 x.c + |c|^2 cancels."""
    return (gaussian(n_points, n_features, np.float64, seed) + offset).astype(dtype)


def with_sentinel(n_points: int, n_features: int, dtype: Any = np.float32, seed: int = 0) -> Array:
    """Gaussian data with one row of `MISSING`, which ruins any scale taken from the maximum."""
    points = gaussian(n_points, n_features, dtype, seed)
    points[n_points // 2] = MISSING
    return points


def blobs(
    n_points: int,
    n_features: int,
    n_clusters: int = 8,
    dtype: Any = np.float32,
    seed: int = 0,
    skew: float = 0.0,
) -> Array:
    """Well separated clusters. The i-th is in proportion to `i ** -skew`."""
    rng = np.random.default_rng(seed)
    middles = rng.uniform(-10, 10, (n_clusters, n_features))
    shares = np.arange(1.0, n_clusters + 1) ** -skew
    labels = rng.choice(n_clusters, n_points, p=shares / shares.sum())
    return np.asarray(middles[labels] + rng.standard_normal((n_points, n_features)), dtype)


def skewed(
    n_points: int, n_features: int, n_clusters: int = 8, dtype: Any = np.float32, seed: int = 0
) -> Array:
    """Blobs of which the first holds most points, so that updates contend for it."""
    return blobs(n_points, n_features, n_clusters, dtype, seed, skew=2.0)


@functools.cache
def photo(name: str = "china.jpg") -> Array:
    """One of scikit-learn's photos, "china.jpg" or "flower.jpg": uint8 [427, 640, 3], read-only."""
    from sklearn.datasets import load_sample_image

    image = np.array(load_sample_image(name))
    image.flags.writeable = False
    return image


def photo_pixels(
    n_points: int | None = None, dtype: Any = np.float32, seed: int = 0, name: str = "china.jpg"
) -> Array:
    """RGB values from 0 to 255, full of duplicates and ties: all 273,280, or a sample."""
    pixels = photo(name).reshape(-1, 3)
    if n_points is not None:
        pixels = pixels[np.random.default_rng(seed).integers(len(pixels), size=n_points)]
    return pixels.astype(dtype)


def photo_patches(
    n_points: int, dtype: Any = np.float32, seed: int = 0, name: str = "china.jpg"
) -> Array:
    """8 x 16 gray patches from 0 to 255. Those of the sky are bright and nearly alike."""
    gray = photo(name).mean(axis=2).astype(dtype)
    windows = np.lib.stride_tricks.sliding_window_view(gray, PATCH_SHAPE)
    rng = np.random.default_rng(seed)
    rows, columns = (rng.integers(size, size=n_points) for size in windows.shape[:2])
    return np.asarray(windows[rows, columns].reshape(n_points, -1))


def initial_centers(points: Array, n_clusters: int, seed: int = 0) -> Array:
    """Some of the points, drawn without replacement."""
    return points[np.random.default_rng(seed).choice(len(points), n_clusters, replace=False)]
