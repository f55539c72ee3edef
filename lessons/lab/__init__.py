"""The tools of the course: emulator, grader, bench and pictures."""
