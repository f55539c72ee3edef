"""Lesson 13: counting sort and scan."""
