"""How many blocks and threads keep a card busy, for the kernels around the assign."""

from flashkm_numba.gpu.plan import Device, power_of_two


def update_blocks(n_problems: int, device: Device) -> tuple[int, int]:
    """Blocks that fill the card, and their threads. Few tables take few atomics to empty."""
    if device.small:
        return 2, 64
    alone = 1 if device.shared_bytes >= 96 << 10 else 2  # a sort takes 80 bytes a thread
    each = alone if n_problems <= 2 * device.n_multiprocessors else 4
    return each * device.n_multiprocessors, 1024 // each


def span_blocks(device: Device) -> int:
    """For the kernels that just stream over the rows."""
    return (1 if device.small else 12) * device.n_multiprocessors


def scan_threads(most_clusters: int, n_features: int, device: Device) -> int:
    """Threads for one hard row."""
    wanted = most_clusters * (8 if n_features > 8 else 1)
    return max(32, min(64 if device.small else 1024, power_of_two(wanted) // 2))


def filling_blocks(device: Device, each: int = 6) -> int:
    """A grid that keeps the card busy, for kernels that learn their workload on the device."""
    return 1 if device.small else each * device.n_multiprocessors


def move_threads(n_centers: int, n_features: int, device: Device) -> int:
    """Threads for one center: a warp, or more where that would leave the card idle."""
    idle = 640 * device.n_multiprocessors // n_centers  # at most doubled below: still one wave
    return max(32, min(64 if device.small else 256, power_of_two(min(idle, n_features))))


def moves_alone(n_centers: int, most_clusters: int, device: Device) -> bool:
    """Whether each center's block can afford to look at all of its problem's weights."""
    return n_centers * most_clusters <= (64 if device.small else 1 << 18)


def stray_group(n_rows: int, n_centers: int) -> int:
    """Rows under one leader: about as many leaders as there are rows in the winning groups."""
    return max(32, min(2048, power_of_two(int(4 * (n_rows / n_centers) ** 0.5))))
