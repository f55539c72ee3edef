"""Lesson 5: floats, and the types that Numba infers."""
