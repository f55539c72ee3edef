"""Lesson 10: register tiles, vector loads and prefetch."""
