"""What sources made of chunks share. No merge depends on where the rows were cut."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from flashkm_numba.interface import Array, Backend, Indices, Model, Strays
from flashkm_numba.validate import Rows

EMPTY_SURVEY = np.inf, 0.0, np.inf, 0.0


def merge_surveys(one: NDArray[np.float64], other: NDArray[np.float64]) -> NDArray[np.float64]:
    """The survey of both sets of rows. A NaN in either stays."""
    is_least = np.isinf(EMPTY_SURVEY)
    return np.where(is_least, np.minimum(one, other), np.maximum(one, other))


def merge_strays(one: Strays, other: Strays, count: int) -> Strays:
    """The `count` farthest of both. Their indices must count from the same row."""
    both = Strays._make(np.concatenate(columns) for columns in zip(one, other, strict=True))
    order = np.lexsort((both.indices, -both.distances))[:count]
    return Strays._make(column[order] for column in both)


def chunk_sizes(backend: Backend, labels: Array, starts: Indices, model: Model) -> Indices:
    """`Source.sizes` for one chunk. Counting needs no points, so a byte stands in for each."""
    block = backend.block(backend.zeros((len(labels), 1), np.uint8), None, starts)
    block.labels = labels
    return block.sizes(model)


class ChunkedSource(ABC):
    """An `interface.Source` whose every pass takes long enough to be worth watching."""

    burst = 1
    n_chunks: int

    def __init__(self, rows: Rows, backend: Backend) -> None:
        self.backend, self.starts = backend, rows.starts
        self.n_features, self.weighted = rows.points.shape[1], rows.weights is not None
        self.on_chunk: Callable[[], object] = lambda: None  # called as a pass finishes each

    def replayable(self, step: Callable[[], None]) -> Callable[[], None]:
        return step

    @abstractmethod
    def close(self) -> None:
        """Let go of everything. Labels that were handed out stay valid."""

    @abstractmethod
    def distances(self, model: Model) -> Array:
        """Each row's float64 distance to its labeled center."""
