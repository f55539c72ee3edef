"""A course on GPU programming with Numba. Start with `python -m lessons list`."""
