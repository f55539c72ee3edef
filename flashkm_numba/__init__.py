"""Exact k-means on the GPU and the CPU."""
