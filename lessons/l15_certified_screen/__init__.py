"""Lesson 15: the dot-product trick, and a proof for each label."""
