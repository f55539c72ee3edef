"""From a shape and a device's limits to kernels and tile sizes. Nothing here runs or times.

N and K choose among a handful of kernels for each D and dtype, but are compiled into none.
"""

from functools import partial
from math import gcd
from typing import NamedTuple

from flashkm_numba.gpu.costs import Costs, Work
from flashkm_numba.gpu.tiles import (
    MOST_SKIPPABLE_PANELS,
    Direct,
    Few,
    Kernel,
    Mapped,
    Screen,
    Update,
)

MOST_PADDING = 256  # rows in a tile, and centers in a panel

_DIRECT_DEPTH = 4
_MOST_SCREENED_FEATURES = 1 << 16  # the error bounds assume at most this many terms
_MOST_SCANNED_ROWS = 16
_MOST_MAPPED_CLUSTERS = 1 << 16  # a cell lists its labels as uint16
_NARROW_PANEL = 64
_MOST_SKIPPING_BYTES, _MOST_FRAMING_BYTES = 1 << 28, 1 << 27
_FEWEST_FRAMES, _MOST_FRAMES, _ROWS_A_FRAME = 4, 16, 1 << 15
_STAND_IN_MICROSECONDS = 8  # for its launches
_LONG_FIT = 40  # iterations
_SORT_ATOMICS = 1 << 16  # in shared memory on each multiprocessor; a sort costs as much
_GLOBAL_ATOMIC = 4  # costs as much as this many in shared memory
_SHORT_ROW_SUMS = 32  # a row that adds to no more is cheaper to add than to sort


class Device(NamedTuple):
    capability: tuple[int, int]
    n_multiprocessors: int
    shared_bytes: int  # the most that one block can have
    cache_bytes: int = 4 << 20  # L2
    small: bool = False  # the emulator: as few threads as will show the same behavior

    def costs(self, work: Work) -> Costs:
        return Costs(work, self.n_multiprocessors, self.cache_bytes)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def hopper_screens(n_features: int, device: Device) -> list[Screen]:
    """Rows stay in registers up to 256 features; the fewer those, the more consumers fit."""
    depth = 16 * ceil_div(n_features, 16)
    if depth <= 256:
        screens = [
            Screen("wgmma", depth, True, _NARROW_PANEL, 16 if depth <= 128 else 12),
            Screen("wgmma", depth, True, 128, 16 if depth <= 32 else 12 if depth <= 192 else 8),
        ]
    else:
        shapes = (_NARROW_PANEL, 16), (128, 12), (256, 8)
        screens = [Screen("wgmma", 64, False, width, n_warps) for width, n_warps in shapes]
    return [s._replace(n_stages=min(6, device.shared_bytes // s.shared_bytes)) for s in screens]


def mma_screens(n_features: int, device: Device) -> list[Screen]:
    """From sm_80 up a block copies one stage while it multiplies another; a T4's take turns."""
    copies_ahead = device.capability >= (8, 0)
    kind, n_stages = ("mma_k16", 2) if copies_ahead else ("mma_k8", 1)
    depth = 16 * ceil_div(n_features, 16)
    resident = depth <= 128
    screen = Screen(kind, depth if resident else 64, resident, _NARROW_PANEL, 1, n_stages=n_stages)
    if device.small:
        return [screen]
    screen = screen._replace(n_warps=8, blocks_per_multiprocessor=2)
    has_room = 4 * screen.shared_bytes <= device.shared_bytes
    return [screen, screen._replace(width=128)] if has_room else [screen]


def direct_kernels(n_features: int, device: Device) -> list[Direct]:
    threads = 32 if device.small else 128
    if n_features > _DIRECT_DEPTH:
        return [Direct(_DIRECT_DEPTH, False, 2, threads, blocks_per_multiprocessor=4)]
    return [Direct(n_features, True, rows, threads, blocks) for rows, blocks in ((4, 3), (1, 8))]


def few_kernel(n_features: int, itemsize: int = 4) -> Few:
    """Up to 32 features a lane keep the shuffles few. One lane reads a long row slowly, though."""
    team = min(32, power_of_two(ceil_div(n_features, 32)))
    team = max(team, 2) if n_features * itemsize > 96 else team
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


def most_shortlisted(device: Device) -> int:
    """Centers for one brick of cells, at four words each, so that blocks share a multiprocessor."""
    return shared_words(device) // 8


def cell_side(work: Work, device: Device) -> int:
    """Slices each way for one problem's map: a center gets about ten, if the rows repay that."""
    wanted = work.n_clusters * (8, 96, 512)[work.n_features - 1]
    n_cells = (min(wanted, work.n_rows // work.n_problems // rows) for rows in (24, 8))
    sides = (max(1, round(n ** (1 / work.n_features))) for n in n_cells)
    return min(sides, key=partial(device.costs(work).mapped, most_shortlisted(device)))


def tile_rows(screen: Screen, work: Work, device: Device) -> int:
    """A launch on Hopper can leave consumers out, if smaller tiles fill its last wave better."""
    costs = device.costs(work)
    sizes = range(screen.tile_rows, 0, -64) if screen.kind == "wgmma" else [screen.tile_rows]
    return min(sizes, key=partial(costs.screen, screen.depth, screen.resident, screen.width))


def stand_in(work: Work, device: Device) -> Direct | None:
    """Short rows blind a screen so often that the direct kernel stands by, launch after launch."""
    is_short = work.n_features <= _DIRECT_DEPTH and not device.small
    return direct_kernels(work.n_features, device)[0] if is_short else None


def most_hard(work: Work) -> int:
    """With more, a screen is *blinded*: their scan takes longer than a direct pass over all."""
    return work.n_rows * min(work.n_features, 32) // 128


def kernels_for(work: Work, device: Device) -> list[Kernel]:
    """Those that the planner chooses among."""
    n_features, kernels = work.n_features, list[Kernel]()
    if not (work.angular or device.small):
        if few_fit(few := few_kernel(n_features, work.itemsize), work.n_clusters, device):
            kernels.append(few)
        if n_features <= 3 and work.n_clusters <= _MOST_MAPPED_CLUSTERS:
            kernels.append(Mapped(n_features))
    may_screen = n_features > (3 if device.small else 1) and device.capability >= (7, 5)
    may_screen = may_screen and not work.blinding
    if not may_screen or stand_in(work, device):
        kernels += direct_kernels(n_features, device)
    if may_screen:
        screens = hopper_screens if device.capability == (9, 0) else mma_screens
        kernels += screens(n_features, device)
    return kernels


def microseconds(kernel: Kernel, work: Work, device: Device) -> float:
    """An estimate for one assign."""
    costs = device.costs(work)
    if isinstance(kernel, Few):
        return costs.few(kernel.team, kernel.width)
    if isinstance(kernel, Mapped):
        return costs.mapped(most_shortlisted(device), cell_side(work, device))
    if isinstance(kernel, Direct):
        return costs.direct(kernel.thread_rows, kernel.tile_rows)
    screen = _screen_microseconds(kernel, work, device)
    if not stand_in(work, device):
        return screen
    if work.n_passes > 1 and may_skip(work, kernel, device):  # in so few dimensions, any data can
        screen -= max(0, skipping_saves(work, kernel, device, 0.9, work.n_passes))
    return screen + _STAND_IN_MICROSECONDS


def _screen_microseconds(screen: Screen, work: Work, device: Device) -> float:
    rows = tile_rows(screen, work, device)
    return device.costs(work).screen(screen.depth, screen.resident, screen.width, rows)


def choose_assign(work: Work, device: Device) -> Kernel | None:
    """The kernel that labels most rows. None: every row goes straight to the exact scan."""
    best = min(kernels_for(work, device), key=lambda kernel: microseconds(kernel, work, device))
    handful = work.n_rows <= (2 if device.small else _MOST_SCANNED_ROWS)
    if (handful and not isinstance(best, Few)) or work.n_features > _MOST_SCREENED_FEATURES:
        return None
    return best


def worth_a_look(work: Work, device: Device) -> bool:
    """Whether a screen is long enough to repay a look at how many rows it leaves undecided."""
    size = work.n_rows * work.n_clusters * max(work.n_features, 64)
    return device.small or size >= 3 * device.n_multiprocessors << 26


def most_frames(n_rows: int, n_features: int, n_clusters: int) -> tuple[int, int]:
    """How many local frames these rows repay, as each rounds all centers, and their bytes."""
    each = (n_clusters + MOST_PADDING) * (n_features * 17 // 8 + 150) + MOST_PADDING * 160
    wanted = _FEWEST_FRAMES - 1 + n_rows // _ROWS_A_FRAME
    count = min(_MOST_FRAMES, wanted, _MOST_FRAMING_BYTES // each)
    return (count, (count - 1) * each) if count >= _FEWEST_FRAMES else (1, 0)


def count_frames(work: Work, device: Device) -> int:
    """For a fit that gets local frames."""
    if work.n_problems > 1:
        return 1
    return _FEWEST_FRAMES if device.small else most_frames(*work[:3])[0]


def framing_saves(work: Work, screen: Screen, device: Device, share: float, n_passes: int) -> float:
    """Microseconds a pass, if local frames spare this share of the rows the second pass."""
    if device.small:
        return share - 0.1
    plain, costs = _screen_microseconds(screen, work, device), device.costs(work)
    return costs.doubts(plain, share) - costs.framing(count_frames(work, device), n_passes)


def skipping_saves(
    work: Work, screen: Screen, device: Device, share: float, n_passes: int
) -> float:
    """Likewise, if this share of the scores is needless. A tile visits about two panels even so."""
    if device.small:
        return share
    skipped = share * (1 - 2 / ceil_div(work.n_clusters, screen.width))
    plain = _screen_microseconds(screen, work, device)
    return plain - device.costs(work).skipping(plain, skipped, n_passes)


def may_skip(work: Work, screen: Screen, device: Device) -> bool:
    """Whether the best of data would repay skipping, and its tables are small enough."""
    n_panels = ceil_div(work.n_clusters, screen.width)
    table_bytes = n_panels * (4 * work.n_clusters + 2 * work.n_rows // screen.tile_rows)
    return (
        work.n_problems == 1
        and 1 < n_panels <= MOST_SKIPPABLE_PANELS
        and (device.small or work.n_rows >= 8 * work.n_clusters)
        and table_bytes <= _MOST_SKIPPING_BYTES
        and skipping_saves(work, screen, device, 1, _LONG_FIT) > 0
    )


def skipping_bytes(n_rows: int, n_clusters: int) -> int:
    """The most that the tables of gaps and visits take, with any screen that `may_skip`."""
    table_bytes = n_clusters // _NARROW_PANEL * (4 * n_clusters + n_rows // 32)
    return min(table_bytes, _MOST_SKIPPING_BYTES) * (n_rows >= 8 * n_clusters)


def choose_update(
    n_rows: int, n_features: int, most_clusters: int, n_limbs: int, span: int, strip: int,
    device: Device,
) -> Update:  # fmt: skip
    """A table that fits in shared memory means few sums, and so heavy contention for them.

    It costs atomics for each value, though, so long rows in bulk are still cheaper to sort. Sorting
    has its launch to repay, which takes some millions of atomics. A block has up to `span` rows,
    and takes `strip` at a time.
    """
    row_sums = n_limbs * (n_features + 1)
    worth_a_sort = 64 if device.small else device.n_multiprocessors * _SORT_ATOMICS
    sorts = n_rows * row_sums > 2 * worth_a_sort
    share = worth_a_sort / (n_rows * row_sums)  # of the rows, that must change to repay a sort
    if 2 * most_clusters * row_sums > shared_words(device):
        most_scattered, share = span, share / _GLOBAL_ATOMIC
    else:  # long rows and few clusters crowd a table
        most_scattered, sorts = most_clusters // 4, sorts and row_sums > _SHORT_ROW_SUMS
        share = max(share, (_SHORT_ROW_SUMS / row_sums) ** 2 * min(most_clusters, 8) / 16)
    return Update(most_scattered, int(share * min(span, strip)) if sorts else strip)


def bundle(itemsize: int, n_limbs: int) -> int:
    """Rows that a thread of the sort-inverse has in flight: 64 KB a block, if registers allow."""
    return min(32 // itemsize, 16 if n_limbs <= 2 else 8)


def shared_words(device: Device) -> int:
    """The most that a block's table or histogram may take; the rest is for the L1 cache."""
    return (1 << 10) if device.small else min(device.shared_bytes - 2048, 128 << 10) // 4


def candidate_capacity(n_places: int) -> int:
    """Words for the lists of candidates: 4 a row at least, and 32 while that is under 128 MB."""
    return min(max(4 * n_places, min(32 * n_places, 1 << 25)), 2**32 - 1)


def burst(n_rows: int, n_features: int, n_clusters: int, device: Device) -> int:
    """Iterations between two waits: enough to hide the wait, and few enough for Ctrl-C."""
    work = n_rows * n_clusters * max(n_features, 64)
    return 1 if device.small else max(1, min(20, (device.n_multiprocessors << 37) // work))
