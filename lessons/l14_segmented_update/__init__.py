"""Lesson 14: the segmented update."""
