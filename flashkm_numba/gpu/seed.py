"""The launches of greedy k-means++."""

import numpy as np
from numpy.typing import NDArray

from flashkm_numba.gpu import schedule
from flashkm_numba.gpu.kernels.seed import Seeding, draw_candidates, try_kernel
from flashkm_numba.gpu.rows import Rows
from flashkm_numba.gpu.runtime import as_int32, run_all
from flashkm_numba.interface import Indices
from flashkm_numba.rules import SEED_RUN

_STEPS_A_REPLAY = 8
_REPLAYS_A_WAIT = 32  # the host waits now and then, so that Ctrl-C leaves little queued


def _run_starts(sample_starts: Indices) -> NDArray[np.int32]:
    return as_int32(schedule.piece_starts(sample_starts, SEED_RUN))


def plus_plus(
    rows: Rows,
    sample: Indices | None,
    sample_starts: Indices,
    draws: NDArray[np.float64],
    starts: Indices,
) -> Indices:
    """See `interface.Source.plus_plus`."""
    runtime, xp, n_clusters = rows.runtime, rows.runtime.xp, np.diff(starts)
    n_trials = as_int32(2 + np.log(n_clusters))
    n_problems, most_trials = len(n_clusters), int(n_trials.max())
    runs = runtime.table(schedule.pieces, sample_starts, SEED_RUN)
    seeding = Seeding(
        sample=xp.empty(0, np.int32) if sample is None else runtime.upload(sample, np.int32),
        weights=rows.weights,
        runs=runs,
        run_starts=runtime.table(_run_starts, sample_starts),
        center_starts=runtime.table(as_int32, starts),
        n_trials=runtime.upload(n_trials),
        draws=runtime.upload(draws),
        state=xp.zeros((n_problems, 3), np.int32),
        candidates=xp.empty((n_problems, most_trials), np.int32),
        distances=xp.empty((most_trials, int(sample_starts[-1])), np.float64),
        run_sums=xp.empty((most_trials, len(runs)), np.float64),
        chosen=xp.empty(int(starts[-1]), np.int32),
    )
    step = [
        runtime.bind(try_kernel(rows.storage.dtype), len(runs), SEED_RUN, rows.points, seeding),
        runtime.bind(draw_candidates, n_problems, 32 * most_trials, seeding),
    ]
    n_replays, n_more = divmod(int(n_clusters.max()) + 1, _STEPS_A_REPLAY)
    replay = runtime.replayable(lambda: run_all(step * _STEPS_A_REPLAY))
    for i in range(1, n_replays + 1):
        replay()
        if i % _REPLAYS_A_WAIT == 0:
            runtime.download(seeding.state[0])
    run_all(step * n_more)
    return runtime.download(seeding.chosen).astype(np.int64)
