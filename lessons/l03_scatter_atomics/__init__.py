"""Lesson 3: races and atomics."""
