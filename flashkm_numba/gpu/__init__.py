"""The GPU back end: Numba kernels, and the host code that plans and launches them."""
