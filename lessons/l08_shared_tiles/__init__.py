"""Lesson 8: shared-memory tiles and barriers."""
