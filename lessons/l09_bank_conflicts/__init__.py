"""Lesson 9: bank conflicts."""
