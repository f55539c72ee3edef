"""From a shape and a device's limits to kernels and tile sizes. Nothing here runs or times.

N and K choose among a handful of kernels for each D and dtype, but are compiled into none.
"""

from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

DIRECT_PANEL = 16  # centers that the direct kernel compares at a time
MOST_SKIPPABLE_PANELS = 1024
MOST_PADDING = 256  # rows in a tile, and centers in a panel

_DIRECT_DEPTH = 4
_FEWEST_SCREENED_FEATURES = 4  # with fewer, centers lie too close together for float16
_MOST_SCREENED_FEATURES = 1 << 16  # the error bounds assume at most this many terms
_MOST_SCANNED_ROWS = 16
_ROWS_A_PROBLEM = 1024  # packing its panel and padding its tile cost a screen as much as these
_NARROW_PANEL = 64  # for so few centers, a wider one would be mostly padding
_MOST_SKIPPING_BYTES = 1 << 28
_GLOBAL_ATOMIC = 4  # costs as much as this many in shared memory
_SHORT_ROW_SUMS = 32  # a row that adds to no more is cheaper to add than to sort


class Device(NamedTuple):
    capability: tuple[int, int]
    n_multiprocessors: int
    shared_bytes: int  # the most that one block can have
    small: bool = False  # the emulator: as few threads as will show the same behavior


class Few(NamedTuple):
    """How lanes share a row in the kernels that take one center after another."""

    team: int  # lanes
    n_quads: int  # fours of features that each has in registers at a time
    n_axes: int = 0  # the features, if a map of cells narrows the centers down

    @property
    def width(self) -> int:
        return 4 * self.team * self.n_quads


class Direct(NamedTuple):
    """The constants of the direct-difference kernel."""

    depth: int  # features in registers at a time
    resident: bool  # whether those are all of them
    thread_rows: int
    threads: int
    blocks_per_multiprocessor: int

    @property
    def tile_rows(self) -> int:
        return self.thread_rows * self.threads


class Screen(NamedTuple):
    """The constants of a tensor-core kernel."""

    kind: str  # "wgmma", "mma_k16" or "mma_k8"
    depth: int  # features in registers at a time, a multiple of 16
    resident: bool  # whether those are all of them
    width: int  # centers a panel
    n_warps: int  # that multiply, at most
    thread_rows: int = 2
    n_stages: int = 1
    blocks_per_multiprocessor: int = 1

    @property
    def tile_rows(self) -> int:
        return 8 * self.thread_rows * self.n_warps

    @property
    def threads(self) -> int:
        return self.threads_for(self.tile_rows)

    def threads_for(self, tile_rows: int) -> int:
        return 4 * tile_rows // self.thread_rows + 128 * (self.kind == "wgmma")

    @property
    def n_scores(self) -> int:
        """Of one row, in one thread."""
        return self.width // 4

    @property
    def n_words(self) -> int:
        """Pairs of features of one row, in one thread."""
        return self.depth // 8

    @property
    def vector(self) -> int:
        """Words a load."""
        return 2 if self.depth % 32 else 4

    @property
    def stage_words(self) -> int:
        return self.width * (self.depth // 2 + 1)

    @property
    def shared_bytes(self) -> int:
        return self.n_stages * (4 * self.stage_words + 16)

    def drift(self, n_features: int) -> float:
        """The tensor cores' worst error as a share of the largest partial sum.

        Hopper aligns 16 products at a time with two spare bits. For other cards each addend is
        allowed to lose a whole unit in the last place.
        """
        return ((6 if self.kind == "wgmma" else 24) * -(-n_features // 16) + 8) * 2.0**-23


class Update(NamedTuple):
    """What a block does with its changed rows; see `kernels.update`."""

    most_scattered: int  # up to this many go straight to the sums
    most_unsorted: int  # up to this many go to a private table, and more are sorted


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def hopper_screen(n_features: int, n_clusters: int, device: Device) -> Screen:
    """Rows stay in registers up to 256 features; the fewer those, the more consumers fit."""
    depth = 16 * ceil_div(n_features, 16)
    if n_clusters <= _NARROW_PANEL:
        resident = depth <= 128
        screen = Screen("wgmma", depth if resident else 64, resident, _NARROW_PANEL, n_warps=16)
    elif depth <= 256:
        n_warps = 16 if depth <= 32 else 12 if depth <= 160 else 8
        screen = Screen("wgmma", depth, True, width=128, n_warps=n_warps)
    else:
        screen = Screen("wgmma", 64, False, width=256, n_warps=8)
    return screen._replace(n_stages=min(6, device.shared_bytes // screen.shared_bytes))


def mma_screen(n_features: int, n_clusters: int, device: Device) -> Screen:
    """From sm_80 up a block copies one stage while it multiplies another; a T4's take turns."""
    copies_ahead = device.capability >= (8, 0)
    kind, n_stages = ("mma_k16", 2) if copies_ahead else ("mma_k8", 1)
    depth = 16 * ceil_div(n_features, 16)
    resident = depth <= 128
    screen = Screen(kind, depth if resident else 64, resident, _NARROW_PANEL, 1, n_stages=n_stages)
    if device.small:
        return screen
    screen = screen._replace(n_warps=8, blocks_per_multiprocessor=2)
    wide = n_clusters > _NARROW_PANEL and 4 * screen.shared_bytes <= device.shared_bytes
    return screen._replace(width=128) if wide else screen


def tile_rows(screen: Screen, counts: NDArray[np.int64], device: Device) -> int:
    """For problems with so many rows. Smaller tiles can fill more of the card's last wave."""
    if screen.kind != "wgmma":
        return screen.tile_rows

    def cost(rows: int) -> int:
        n_tiles = int((-(-counts // rows)).sum())
        return ceil_div(n_tiles, device.n_multiprocessors) * (rows + 64)

    return min(range(screen.tile_rows, 0, -64), key=cost)


def direct_kernel(n_features: int, device: Device) -> Direct:
    threads = 32 if device.small else 128
    if n_features <= _DIRECT_DEPTH:
        return Direct(n_features, True, 4, threads, blocks_per_multiprocessor=3)
    return Direct(_DIRECT_DEPTH, False, 2, threads, blocks_per_multiprocessor=4)


def few_kernel(n_features: int) -> Few:
    """Sixteen features a lane keep the shuffles few and the registers ample."""
    team = min(32, power_of_two(ceil_div(n_features, 16)))
    return Few(team, ceil_div(n_features, 4 * team))


def settling(n_features: int) -> Few:
    """Doubts are few and each waits for memory, so a row is spread over up to 16 lanes."""
    team = max(2, min(16 if n_features > 64 else 8, power_of_two(ceil_div(n_features, 4))))
    return Few(team, min(4, ceil_div(n_features, 4 * team)))


def packing_team(n_words: int) -> int:
    """Lanes for a row of so many words. Memory is quicker when they read long runs."""
    widest = 32 if n_words >= 128 else 16
    return min(widest, max(gcd(n_words, 64) // 2, 8 if n_words > 8 else 4))


def few_fit(few: Few, n_clusters: int, device: Device) -> bool:
    """Whether the rows fit in registers, and the centers, even as float64, in shared memory."""
    return few.n_quads <= 8 and 8 * n_clusters * few.width <= min(device.shared_bytes, 128 << 10)


def few_is_quicker(
    n_rows: int, n_features: int, n_clusters: int, n_problems: int, device: Device
) -> bool:
    """Its rivals have launches, padding and a cost for each row, which little work cannot repay.

    Costs are in units of a subtraction and a multiplication, as fitted on an H200.
    """
    few = few_kernel(n_features)
    own = n_clusters * (few.width + 2 * few.team + 1) * (1.5 if few.team > 2 else 1)
    if n_features < _FEWEST_SCREENED_FEATURES:
        rival, launches = 120 + 2.5 * n_clusters, 1 << 26
    else:
        rival, launches = max(440, 7 * (n_features - 32)), 1 << 27
    n_rows = max(n_rows, 256 * device.n_multiprocessors // few.team)  # fewer take just as long
    excess = n_rows * own - (n_rows + _ROWS_A_PROBLEM * n_problems) * rival
    return not device.small and excess <= launches * device.n_multiprocessors / 132


def cell_side(n_rows: int, n_features: int, n_clusters: int) -> int:
    """Slices each way for one problem's map: a center gets about ten, if the rows repay that."""
    n_cells = min(n_clusters * (8, 96, 512)[n_features - 1], n_rows // 24)
    return max(1, min(4096, round(n_cells ** (1 / n_features))))


def cells_pay(n_rows: int, n_features: int, n_clusters: int, n_problems: int) -> bool:
    """Whether the map is fine enough to spare most distances, and those are worth a launch."""
    side = cell_side(n_rows // n_problems, n_features, n_clusters)
    fine = (side / 4) ** n_features >= n_clusters
    n_spared = n_clusters - 3 * (n_features + 1)  # a row's own cell costs as much as the rest
    return fine and n_rows * n_spared >= 1 << 23


def choose_assign(
    n_rows: int, n_features: int, n_clusters: int, device: Device, angular: bool = False,
    n_problems: int = 1,
) -> Screen | Direct | Few | None:  # fmt: skip
    """The kernel that labels most rows. None: every row goes straight to the exact scan."""
    few = few_kernel(n_features)
    if not angular and few_fit(few, n_clusters, device):
        if n_features <= 3 and cells_pay(n_rows, n_features, n_clusters, n_problems):
            return few._replace(n_axes=n_features)
        if few_is_quicker(n_rows, n_features, n_clusters, n_problems, device):
            return few
    if n_rows <= (2 if device.small else _MOST_SCANNED_ROWS):
        return None
    if n_features > _MOST_SCREENED_FEATURES:
        return None
    if n_features < _FEWEST_SCREENED_FEATURES or device.capability < (7, 5):
        return direct_kernel(n_features, device)
    if device.capability == (9, 0):
        return hopper_screen(n_features, n_clusters, device)
    return mma_screen(n_features, n_clusters, device)


def may_skip(n_rows: int, n_features: int, n_clusters: int, screen: Screen, device: Device) -> bool:
    """Whether a pass is long enough to repay sorting for skipping, and its tables small enough."""
    n_panels = ceil_div(n_clusters, screen.width)
    if device.small:
        return n_panels > 1
    table_bytes = n_panels * (4 * n_clusters + 2 * n_rows // screen.tile_rows)
    return (
        4 <= n_panels <= MOST_SKIPPABLE_PANELS
        and n_rows >= 8 * n_clusters
        and n_rows * n_clusters * max(n_features, 64) >= device.n_multiprocessors << 30
        and table_bytes <= _MOST_SKIPPING_BYTES
    )


def skipping_bytes(n_rows: int, n_clusters: int) -> int:
    """The most that the tables of gaps and visits take, with any screen that `may_skip`."""
    table_bytes = n_clusters // _NARROW_PANEL * (4 * n_clusters + n_rows // 32)
    return min(table_bytes, _MOST_SKIPPING_BYTES) * (n_rows >= 8 * n_clusters)


def choose_update(
    n_rows: int, n_features: int, most_clusters: int, n_limbs: int, span: int, device: Device
) -> Update:
    """A table that fits in shared memory means few sums, and so heavy contention for them.

    It costs atomics for each value, though, so long rows in bulk are still cheaper to sort. Sorting
    has its launches to repay, which takes some millions of atomics. A block has up to `span` rows.
    """
    row_sums = n_limbs * (n_features + 1)
    worth_a_sort = 64 if device.small else device.n_multiprocessors << 16  # atomics
    in_bulk = n_rows * row_sums > 2 * worth_a_sort
    repay_a_sort = worth_a_sort * span // (n_rows * row_sums)  # of a block's rows
    if 2 * most_clusters * row_sums > shared_words(device):
        most_scattered = repay_a_sort // _GLOBAL_ATOMIC if in_bulk else span
        return Update(most_scattered, most_unsorted=most_scattered)
    most_unsorted = span
    if in_bulk and row_sums > _SHORT_ROW_SUMS:  # long rows and few clusters crowd a table
        share = (_SHORT_ROW_SUMS / row_sums) ** 2 * min(most_clusters, 8) / 16
        most_unsorted = max(repay_a_sort, int(share * span))
    return Update(min(most_clusters // 4, most_unsorted), most_unsorted)


def shared_words(device: Device) -> int:
    """The most that a block's table or histogram may take; the rest is for the L1 cache."""
    return (1 << 10) if device.small else min(device.shared_bytes - 2048, 128 << 10) // 4


def update_blocks(n_problems: int, device: Device) -> tuple[int, int]:
    """Blocks that fill the card, and their threads. Few tables take few atomics to empty."""
    if device.small:
        return 2, 64
    each = 1 if n_problems <= 2 * device.n_multiprocessors else 4
    return each * device.n_multiprocessors, 1024 // each


def span_blocks(device: Device) -> int:
    """For the kernels that just stream over the rows."""
    return (1 if device.small else 12) * device.n_multiprocessors


def scan_threads(most_clusters: int, n_features: int, device: Device) -> int:
    """Threads for one hard row."""
    wanted = most_clusters * (8 if n_features > 8 else 1)
    return max(32, min(64 if device.small else 1024, power_of_two(wanted) // 2))


def candidate_capacity(n_places: int) -> int:
    """Words for the lists of candidates: 4 a row at least, and 32 while that is under 128 MB."""
    return min(max(4 * n_places, min(32 * n_places, 1 << 25)), 2**32 - 1)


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


def burst(n_rows: int, n_features: int, n_clusters: int, device: Device) -> int:
    """Iterations between two waits: enough to hide the wait, and few enough for Ctrl-C."""
    work = n_rows * n_clusters * max(n_features, 64)
    return 1 if device.small else max(1, min(20, (device.n_multiprocessors << 37) // work))
