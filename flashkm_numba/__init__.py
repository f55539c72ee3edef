"""Exact, fast k-means for GPUs and CPUs, in Numba."""

from flashkm_numba.batched import BatchResult, batched_kmeans
from flashkm_numba.estimator import KMeans
from flashkm_numba.labeling import assign

__version__ = "0.1.0"
__all__ = ["BatchResult", "KMeans", "assign", "batched_kmeans"]
