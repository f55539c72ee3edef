"""Lesson 16: tensor cores."""
