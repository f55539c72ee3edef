"""Lesson 4: measuring and predicting time."""
