"""About how many microseconds one assign takes with each kernel, as fitted on an H200.

Each formula follows what its kernel does, and its numbers are least-squares fits to the times of
2,000 random shapes. Only the differences count, so what all kernels share is left out. Where one of
two things is the bottleneck, `hypot` is a maximum with a soft corner.
"""

from math import cbrt, ceil, hypot, inf, log2
from typing import NamedTuple

_BYTE = 3.15e-5  # for one multiprocessor to read


class Work(NamedTuple):
    """What the planner knows of an assign."""

    n_rows: int  # of all problems
    n_features: int
    n_clusters: int  # the most that a problem has
    n_problems: int = 1
    itemsize: int = 4
    angular: bool = False
    blinding: bool = False  # whether centers lie too close together for a screen
    n_passes: int = 10  # that share the cost of rounding the rows; many fits stop early


class Costs:
    """Of this work, on a card with so many multiprocessors and so large an L2 cache."""

    def __init__(self, work: Work, n_multiprocessors: int, cache_bytes: int) -> None:
        self.work = work
        # One multiprocessor's share of each. Its rows can count on half of the cache.
        self.rows = work.n_rows / n_multiprocessors
        self.problems = work.n_problems / n_multiprocessors
        self.cache_bytes = cache_bytes / 2 / n_multiprocessors

    def _tiles(self, tile_rows: int) -> float:
        """A multiprocessor's share of them."""
        return self.problems * ceil(self.work.n_rows / self.work.n_problems / tile_rows)

    def few(self, team: int, width: int) -> float:
        n_features, n_clusters = self.work.n_features, self.work.n_clusters
        compare = n_clusters * (1.5e-5 * width + 3.3e-5 * team * log2(2 * team))
        unaligned = 5e-5 * width if n_features % 4 else 0
        read = 4e-4 + n_features * self.work.itemsize * _BYTE + unaligned
        chain = n_clusters * (0.03 + 0.0032 * width / team)  # however few the rows
        n_blocks = max(1, min(self.rows * team / 256, 12), self.problems)
        load_centers = 3.6e-4 * n_blocks * n_clusters * width
        return 3 + load_centers + hypot(self.rows * hypot(compare, read), chain)

    def direct(self, thread_rows: int, tile_rows: int) -> float:
        n_terms = 16 * ceil(self.work.n_clusters / 16) * self.work.n_features
        row = 1.4e-3 + 1.25e-5 * n_terms * (1 + 0.4 / thread_rows)
        chain = 0.009 * n_terms  # however few the rows
        return 8 + hypot(row * ceil(self._tiles(tile_rows)) * tile_rows, chain)

    def mapped(self, most_shortlisted: int, side: int) -> float:
        """Infinite if Gaussian centers would overflow lists, or too few mark out where rows lie."""
        n_features, n_clusters = self.work.n_features, self.work.n_clusters
        # Centers in a cell. They fill about a quarter of the box each way.
        crowd = n_clusters / (side / 4) ** n_features
        longest = 1 / (1 / n_clusters + 1 / (1400 * n_features * crowd))  # of the shortlists
        if crowd > 2.6 or longest > most_shortlisted or n_clusters < 16:
            return inf
        bricks = (1 + self.problems * ceil(side**n_features / 256)) * (5.6 + 4.4e-3 * n_clusters)
        fullest_brick = 0.08 * min(n_clusters, 430 * n_features * crowd)
        return 5 + bricks + fullest_brick + 9.3e-4 * self.rows * n_features * crowd ** (1 / 3)

    def screen(self, depth: int, resident: bool, width: int, tile_rows: int) -> float:
        work = self.work
        n_panels, n_padded = ceil(work.n_clusters / width), depth * ceil(work.n_features / depth)
        tiles = self._resident_tiles if resident else self._reloaded_tiles
        read = self.rows * n_padded * 1.7 * _BYTE
        round_rows = self.rows * work.n_features * (work.itemsize + 2) * 1.3 * _BYTE / work.n_passes
        round_centers = n_padded * (0.04 + 1.1e-3 * self.problems * n_panels * width)
        return 17 + round_rows + round_centers + read + tiles(n_padded, n_panels, width, tile_rows)

    def _resident_tiles(self, n_padded: int, n_panels: int, width: int, tile_rows: int) -> float:
        """Fewer warps hide less of each other's waiting, so a small tile is not quite so cheap."""
        panel = (width + 16) * (1.4e-5 + 1e-7 * n_padded)
        tiles = ceil(self._tiles(tile_rows)) * (tile_rows + 87) * (2.8e-3 + n_panels * panel)
        is_cramped = (
            width == 128 and 128 < n_padded <= 192
        )  # for registers, between tiles above all
        return tiles * (1.07 + 0.15 / n_panels if is_cramped else 1)

    def _reloaded_tiles(self, n_padded: int, n_panels: int, width: int, tile_rows: int) -> float:
        """Each panel loads the rows again, from L2 as far as they fit. Times are for a feature.

        The second pass takes a block through a whole panel, however few the doubts.
        """
        n_tiles, cached_rows = self._tiles(tile_rows), self.cache_bytes / (2 * n_padded)
        first_misses = self.rows / (self.rows + 0.49 * cached_rows)
        later_misses = max(0, 1 - 0.68 * cached_rows / min(self.rows, tile_rows))
        misses = (first_misses + later_misses * (n_panels - 1)) / n_panels
        chain = 2.6e-3 + 1.1e-5 * width + 6.4e-3 * misses
        multiply = tile_rows * (1e-5 + 2.6e-7 * width)
        load = tile_rows * min(1, n_tiles) * 7.5e-5 * misses
        panel = cbrt(chain**3 + multiply**3 + load**3)
        n_waves = (2 * ceil(n_tiles) + max(1, n_tiles)) / 3  # a thin last wave is quicker
        return n_padded * (n_waves * n_panels * panel + 6.5e-5 * width + 2.6e-5 * tile_rows)

    def skipping(self, screen: float, skipped: float, n_passes: int) -> float:
        """A screen that skips this share of its panels, and gathers its rows from all over.

        So many passes share the cost of finding the orders, most of which is the host's.
        """
        find_orders = 2500 + 0.2 * self.work.n_clusters
        return screen * (1 - 0.9 * skipped) + 0.015 * self.rows + find_orders / n_passes

    def doubts(self, screen: float, share: float) -> float:
        """The second pass over this share of the rows, and settling them."""
        return share * (1.6 * screen + self.rows * (0.02 + 3e-4 * self.work.n_features))

    def framing(self, n_frames: int, n_passes: int) -> float:
        """What local frames add to a pass, with its share of finding them and rounding the rows."""
        n_features, n_places = self.work.n_features, n_frames * self.work.n_clusters
        round_rows = self.rows * n_features * (self.work.itemsize + 2) * 1.3 * _BYTE
        round_centers = 1.1e-3 * self.problems * n_places * max(n_features, 64) / 2
        return round_centers + 2e-3 * self.rows + (300 + round_rows) / n_passes
