"""Lesson 6: fusing the argmin into the distances."""
