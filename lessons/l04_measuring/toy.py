"""A GPU's queue with the GPU left out: two clocks, on which a stopwatch can be tried anywhere."""

COMPILE_MS, LAUNCH_MS, KERNEL_MS, HICCUP_MS = 500.0, 0.05, 2.0, 30.0


class ToyGpu:
    """The first launch compiles, and the fourth is held up by another program.

    The numbers are made up, but each is of the size that it has in life.
    """

    def __init__(self, kernel_ms: float = KERNEL_MS) -> None:
        self.kernel_ms = kernel_ms
        self.host_ms = 0.0  # what the host's clock reads
        self.idle_at_ms = 0.0  # when the GPU will have finished all that is queued
        self.n_launches = 0

    def launch(self) -> None:
        """Queue a kernel, and return without waiting for it."""
        self.n_launches += 1
        self.host_ms += LAUNCH_MS + COMPILE_MS * (self.n_launches == 1)
        duration = self.kernel_ms + HICCUP_MS * (self.n_launches == 4)
        self.idle_at_ms = max(self.idle_at_ms, self.host_ms) + duration

    def synchronize(self) -> None:
        """Wait until the queue is empty."""
        self.host_ms = max(self.host_ms, self.idle_at_ms)

    def event(self) -> "ToyEvent":
        return ToyEvent(self)


class ToyEvent:
    """The three methods of `cuda.event()` that a stopwatch needs."""

    def __init__(self, gpu: ToyGpu) -> None:
        self.gpu = gpu
        self._stamp_ms: float | None = None

    def record(self) -> None:
        self._stamp_ms = max(self.gpu.host_ms, self.gpu.idle_at_ms)

    def synchronize(self) -> None:
        self.gpu.host_ms = max(self.gpu.host_ms, self._stamp_ms or 0.0)

    def elapsed_time(self, stop: "ToyEvent") -> float:
        if self._stamp_ms is None or stop._stamp_ms is None:
            raise RuntimeError("An event was never recorded.")
        if max(self._stamp_ms, stop._stamp_ms) > self.gpu.host_ms:
            raise RuntimeError("CUDA_ERROR_NOT_READY: the GPU has not reached the event yet.")
        return stop._stamp_ms - self._stamp_ms
