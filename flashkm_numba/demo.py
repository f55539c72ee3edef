"""Reduce a photo to a few colors, by clustering its pixels."""

from pathlib import Path
from time import perf_counter

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image

from flashkm_numba import devices
from flashkm_numba.estimator import KMeans


def demo(path: Path | None, n_colors: int, device: str | None, output: Path) -> None:
    """Print the device, time and inertia of the fit, and save the photo before and after."""
    photo = np.asarray(Image.open(path).convert("RGB")) if path else load_sample_image("china.jpg")
    pixels = photo.reshape(-1, 3).astype(np.float32)
    device = device or ("cpu" if devices.gpu_problem() else "cuda")
    model = KMeans(n_colors, random_state=0, device=device)
    print(f"Clustering {len(pixels):,} pixels into {n_colors} colors.", flush=True)
    seconds = []
    for _ in range(2):
        start = perf_counter()
        model.fit(pixels)
        seconds.append(perf_counter() - start)
    palette = model.cluster_centers_.round().astype(np.uint8)
    Image.fromarray(np.hstack([photo, palette[model.labels_].reshape(photo.shape)])).save(output)
    print(f"device   {model.device_}")
    print(f"time     {1e3 * seconds[1]:.1f} ms for seeding and {model.n_iter_} iterations")
    print(f"         ({seconds[0]:.1f} s the first time, which compiles or loads the kernels)")
    print(f"inertia  {model.inertia_:,.1f}")
    print(f"wrote    {output}")
