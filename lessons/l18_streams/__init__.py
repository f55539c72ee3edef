"""Lesson 18: chunks, pinned buffers and streams."""
