"""Lesson 7: coalescing."""
