"""The kernels that `plan` chooses among, by the constants that shape them."""

from typing import NamedTuple

DIRECT_PANEL = 16  # centers that the direct kernel compares at a time
MOST_SKIPPABLE_PANELS = 1024


class Few(NamedTuple):
    """How lanes share a row in the kernels that take one center after another."""

    team: int  # lanes
    n_quads: int  # fours of features that each has in registers at a time

    @property
    def width(self) -> int:
        return 4 * self.team * self.n_quads


class Mapped(NamedTuple):
    """The kernel that looks a row up in a map of cells."""

    n_features: int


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


Kernel = Few | Mapped | Direct | Screen


class Update(NamedTuple):
    """What a block does with its changed rows; see `kernels.update`."""

    most_scattered: int  # of those it lists, go straight to the sums; more go to a private table
    most_unsorted: int  # of a strip, are listed; more are sorted
