"""Lesson 17: many problems at once."""
