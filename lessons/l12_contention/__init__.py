"""Lesson 12: contention."""
