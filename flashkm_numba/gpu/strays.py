"""The launches that find the rows farthest from their centers."""

import numpy as np

from flashkm_numba.gpu import schedule
from flashkm_numba.gpu.kernels import farthest
from flashkm_numba.gpu.kernels.common import THREADS
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.interface import Array, Strays


def find_strays(
    rows: Rows, labels: Array, distances: Array, counts: dict[int, int]
) -> dict[int, Strays]:
    """See `interface.Source.strays`. This overwrites `distances`."""
    runtime, problems = rows.runtime, np.array([*counts])
    span_starts = schedule.piece_starts(rows.starts, rows.span_rows)
    ends = np.cumsum([*counts.values()])
    firsts = ends - [*counts.values()]
    requests = np.stack([span_starts[problems], span_starts[problems + 1], firsts, ends], axis=1)
    leaders = runtime.xp.empty((len(rows.spans), 2), np.float64)
    result = runtime.xp.zeros((int(ends[-1]), farthest.FEATURES + rows.n_features), np.float64)
    runtime.bind(
        farthest.lead_spans, len(rows.spans), THREADS, rows.spans, distances, rows.weights, leaders
    )()
    runtime.bind(
        farthest.farthest_kernel(rows.storage.dtype), len(requests), THREADS,
        rows.points, rows.weights, labels, rows.spans, runtime.upload(requests), distances, leaders,
        result,
    )()  # fmt: skip
    strays = {}
    for problem, found in zip(counts, np.split(runtime.download(result), ends[:-1]), strict=True):
        found = found[found[:, farthest.WEIGHT] > 0]
        strays[problem] = Strays(
            distances=found[:, farthest.DISTANCE],
            indices=found[:, farthest.INDEX].astype(np.int64) - rows.starts[problem],
            labels=found[:, farthest.LABEL].astype(np.int64),
            points=found[:, farthest.FEATURES :],
            weights=found[:, farthest.WEIGHT],
        )
    return strays
