"""What sources made of chunks share. No merge depends on where the rows were cut."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Self

import numpy as np
from numpy.typing import NDArray

from flashkm_numba import relocation
from flashkm_numba.interface import (
    EMPTY_SURVEY,
    Array,
    Backend,
    Indices,
    Loan,
    Model,
    Strays,
    iterate,
)
from flashkm_numba.validate import Rows


def merge_surveys(one: NDArray[np.float64], other: NDArray[np.float64]) -> NDArray[np.float64]:
    """The survey of both sets of rows. A NaN in either stays."""
    is_least = np.isinf(EMPTY_SURVEY)
    return np.where(is_least, np.minimum(one, other), np.maximum(one, other))


def shifted(strays: Strays, n_before: int) -> Strays:
    """A chunk's strays, numbered within their problem, of which this many rows come before it."""
    return strays._replace(indices=strays.indices + n_before)


def merge_strays(one: Strays, other: Strays, count: int) -> Strays:
    """The `count` farthest of both. Their indices must count from the same row."""
    both = Strays._make(np.concatenate(columns) for columns in zip(one, other, strict=True))
    order = np.lexsort((both.indices, -both.distances))[:count]
    return Strays._make(column[order] for column in both)


class ChunkedSource(ABC):
    """An `interface.Source` whose every pass takes long enough to be worth watching."""

    def __init__(self, rows: Rows, backend: Backend, n_chunks: int) -> None:
        self.n_chunks = n_chunks
        self.on_chunk: Callable[[], object] | None = None  # called as a pass finishes each
        self.backend, self.starts = backend, rows.starts
        self.n_features, self.weighted = rows.points.shape[1], rows.weights is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, frames: TracebackType | None) -> None:
        self.close()
        # A notebook keeps the last traceback, whose frames would keep buffers and workers' results.
        traceback.clear_frames(frames)

    def bursts(self, model: Model) -> tuple[int, int]:
        return 1, 1

    def stepper(self, model: Model) -> Callable[[], None]:
        return partial(iterate, self, model)  # type: ignore[arg-type]

    def relocate(self, model: Model) -> None:
        relocation.relocate(self, model)  # type: ignore[arg-type]

    def _lend_copies(self, model: Model, loan: Loan, points: Array) -> None:
        """`Source.lend`, given the loan's rows where the back end can read them."""
        first, end = int(loan.problems[0]), int(loan.problems[-1]) + 1
        starts = np.searchsorted(loan.problems, np.arange(first, end + 1))
        weights = self.backend.upload(loan.weights) if self.weighted else None
        own = loan._replace(problems=loan.problems - first, rows=np.arange(len(points)))
        self.backend.block(points, weights, starts).lend(model.part(slice(first, end)), own)

    @abstractmethod
    def plus_plus(
        self,
        sample: Indices | None,
        sample_starts: Indices,
        draws: NDArray[np.float64],
        starts: Indices,
        angular: bool = False,
    ) -> Indices:
        """`Source.plus_plus`; if `angular`, on the sampled rows at unit length."""

    @abstractmethod
    def close(self) -> None:
        """Let go of everything. Labels that were handed out stay valid."""

    @abstractmethod
    def distances(self, model: Model) -> Array:
        """Each row's float64 distance to its labeled center."""
