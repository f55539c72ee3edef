"""Lesson 2: a first kernel."""
