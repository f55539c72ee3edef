"""Lesson 11: reductions."""
