"""Measure how much memory a call takes."""

import tracemalloc


def peak_bytes(call):
    """The least peak of two calls, after one that compiles.

    What the call needs shows every time. The interpreter's own tables now and then grow by
    megabytes too, but not twice in a row.
    """
    call()
    peaks = []
    for _ in range(2):
        tracemalloc.start()
        try:
            call()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)
