"""What the Lloyd loop asks of a back end and of a source of rows.

Everything works on a *batch* of problems that share the number of features; a single fit is a
batch of one. Rows and centers of all problems lie end to end, and `starts[p]:starts[p + 1]` are
those of problem `p`. `Array` is the back end's own kind (NumPy or CuPy); `NDArray` is on the host.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Array = Any
Indices = NDArray[np.int64]

USUAL_LIMBS = 4  # what memory is set aside for, until a survey has shown how many the sums need
STREAMING_BUFFERS = 3  # chunks that are on their way to a GPU, or in use there
EMPTY_SURVEY = np.inf, 0.0, np.inf, 0.0  # what `Source.survey` gives for no rows


class Scattered(NamedTuple):
    """The rows of several problems on a GPU, each where the caller keeps it, in place of a matrix.

    They are a list, or a 3-D array whose strides allow no flat view.
    """

    places: Indices  # [n_problems, 3]: the first element's address, and the two strides in bytes
    shape: tuple[int, int]  # of all rows together
    dtype: np.dtype[Any]
    owner: Any  # whatever keeps them alive

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize


class Grid(NamedTuple):
    """The fixed-point grid of the cluster sums; see `exact`."""

    lows: Indices  # [n_problems, 2]: the exponent of the lowest limb, for features and for weights
    n_limbs: int


@dataclass(eq=False)
class Model:
    """The centers of a batch and what moves them. A back end's `move` updates it in place."""

    centers: Array  # [all centers, n_features], C order, float32 or float64
    starts: Indices
    grid: Grid
    max_iter: int
    metric: int
    sums: Array  # int64 [all centers, n_limbs, n_features + 1]; the last column is the weight
    progress: Array  # int64, with a row for each problem; see `rules.STATE` for its columns
    workspace: Any = None  # whatever the back end derives from the centers

    def part(self, problems: slice) -> "Model":
        """The model of just these problems, for a sweep. It shares its arrays with the whole."""
        starts = self.starts[problems.start : problems.stop + 1]
        centers = slice(int(starts[0]), int(starts[-1]))
        return replace(
            self,
            centers=self.centers[centers],
            starts=starts - centers.start,
            grid=Grid(self.grid.lows[problems], self.grid.n_limbs),
            sums=self.sums[centers],
            progress=self.progress[problems],
        )


class Strays(NamedTuple):
    """Rows of positive weight, by descending distance from their centers, then by index."""

    distances: NDArray[np.float64]
    indices: Indices  # within the problem
    labels: Indices
    weights: NDArray[np.float64]


class Loan(NamedTuple):
    """Rows that count for another cluster than their own, in the order of their problems."""

    problems: Indices
    rows: Indices  # within the batch
    donors: Indices  # labels
    takers: Indices
    weights: NDArray[np.float64]  # for a source that has to copy the rows to lend them


class Source(Protocol):
    """The rows of a batch, wherever they are, and their current labels.

    Labels are int32, count from 0 within each problem, and are -1 before the first sweep. An
    `Array` that a method returns may be on the host or still queued; `Backend.download` takes both.
    """

    backend: "Backend"  # where the model lives
    starts: Indices
    n_features: int
    dtype: np.dtype[Any]  # of the rows as stored
    weighted: bool
    labels: Array

    def survey(self) -> NDArray[np.float64]:
        """[n_problems, 4]: the least nonzero |x| and the largest; then the same of the weights.

        The least is inf if all are zero. The largest is NaN if there is a NaN.
        """

    def forget(self) -> None:
        """Start a new `labels` array of -1."""

    def sweep(self, model: Model) -> None:
        """Label the rows of running problems, and move each changed row between `model.sums`.

        A row adds `factor * x`, rounded once to float64, and a weight; see `rules.pull`. The number
        of changed labels is added to the N_CHANGED column of `model.progress`.
        """

    def label(self, model: Model) -> None:
        """Label the rows of every problem, whatever its state, and leave the model alone."""

    def measure(self, model: Model, distances: Array | None = None) -> Any:
        """Total weight * distance to the labeled centers, on the host.

        That is int64 [n_problems, exact.TOTAL_LIMBS]. Given `distances`, it writes each row's own
        float64 distance there instead, and what it returns means nothing.
        """

    def sizes(self, model: Model) -> Array:
        """How many rows carry each center's label, as int64."""

    def strays(self, model: Model, counts: dict[int, int]) -> dict[int, Strays]:
        """For each problem named, up to that many of its farthest rows."""

    def lend(self, model: Model, loan: Loan) -> None:
        """Move these rows from their donors' sums to their takers'. No label changes."""

    def relocate(self, model: Model) -> None:
        """Finish the iteration of each starved problem.

        Its empty clusters, in ascending order, take its `strays`, unless all of those lie on their
        centers. The rows are only lent: their labels stay, so the sums are put back afterwards.
        """

    def take(self, indices: Indices) -> Array:
        """These rows, as stored, in the back end's kind of array."""

    def plus_plus(
        self,
        sample: Indices | None,
        sample_starts: Indices,
        draws: NDArray[np.float64],
        starts: Indices,
    ) -> Indices:
        """Greedy k-means++ on the rows `sample` (None: all): the row chosen for each center.

        Row `c` of `draws` holds the uniform numbers for center `c`: one for a problem's first
        center, and `rules.n_trials` for each later one. A row's *term* is its weight times its
        distance to the nearest center so far (its weight alone for the first center). Terms are
        summed in lane order (see `Backend.move`) over runs of `rules.SEED_RUN` rows, and those sums
        in lane order to the potential. A draw times the potential is a target. Adding up whole
        runs in order finds the first positive run that reaches the target, and adding up its terms
        from there the first row of positive weight that does; failing either, the last run or the
        last row stands in. The candidate with the least new potential wins, the first on a tie.
        """

    def bursts(self, model: Model) -> tuple[int, int]:
        """The iterations to queue before the first look at the progress, and the most at a time."""

    def stepper(self, model: Model) -> Callable[[], None]:
        """A function that does as `iterate`. Its work may wait for the next `Backend.download`."""


def iterate(source: Source, model: Model) -> None:
    """One iteration of each running problem."""
    source.sweep(model)
    source.backend.move(model)


class Backend(Protocol):
    """A device that can hold rows and models."""

    name: str  # "cpu" or "cuda"
    most_rows: int  # in one block

    def free_bytes(self) -> int:
        """How much more of the device's memory a job may take."""

    def block_bytes(
        self, n_points: int, n_centers: int, n_features: int, n_problems: int = 1, n_limbs: int = 0
    ) -> int:
        """The most working memory of a dense block, besides its rows and the model."""

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """A new array on the device."""

    def upload(self, array: Array, dtype: Any = None) -> Array:
        """A C-ordered copy on the device."""

    def download(self, array: Array) -> NDArray[Any]:
        """The array on the host, once the work queued on it is done. It may be no copy."""

    def block(self, points: Array, weights: Array | None, starts: Indices) -> Source:
        """A source for 2-D or `Scattered` rows, of any real dtype and strides, on the device.

        Weights are float64, with the largest in [1, 2). A block's `labels` may be replaced by
        the labels of an earlier sweep over the same rows, which is how chunks are streamed.
        """

    def adopt(self, centers: Array, dtype: Any, will_move: bool) -> tuple[Array, float]:
        """As `upload`, with the largest |value| or a NaN. Centers that stay need not be copied."""

    def move(self, model: Model, starved: bool = False) -> None:
        """Finish the iteration of each running problem, or else of each starved one.

        A running problem with a cluster of zero weight only becomes STARVED. Otherwise each center
        becomes `exact.quotient` of its sums, scaled to unit length for the angular metrics, and
        `rules.close_iteration` gets the total squared shift. A center with no weight, or no
        direction, stays. Lengths and shifts are summed in *lane order*, over the features and then
        over the centers: term `i` joins partial sum `i % 32`, and then partial sum `j` takes in
        `j + 16`, `j + 8`, `j + 4`, `j + 2` and `j + 1`.
        """

    def transform(self, points: Array, centers: Array, metric: int) -> Array:
        """[n_points, n_clusters]: Euclidean distances, not squared, or the angular ones."""
