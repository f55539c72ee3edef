"""Lesson 1: the algorithm, and what a right answer is."""
