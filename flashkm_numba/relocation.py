"""Filling empty clusters, with the host in charge. A block on a GPU does the same by itself."""

import numpy as np

from flashkm_numba import rules
from flashkm_numba.interface import Loan, Model, Source, Strays


def relocate(source: Source, model: Model) -> None:
    """See `interface.Source.relocate`."""
    backend, starts = source.backend, model.starts
    starved = np.flatnonzero(backend.download(model.progress)[:, rules.STATE] == rules.STARVED)
    empty = np.flatnonzero(~backend.download(model.sums[:, :, -1]).any(axis=1))
    bounds = np.searchsorted(empty, starts).tolist()
    found = source.strays(model, {p: bounds[p + 1] - bounds[p] for p in starved.tolist()})
    # Where every row lies on its center, there is nothing to gain.
    counts = {p: len(found[p].labels) * bool(found[p].distances.any()) for p in sorted(found)}
    columns = zip(*([column[: counts[p]] for column in found[p]] for p in counts), strict=True)
    strays = Strays._make(map(np.concatenate, columns))
    problems = np.repeat([*counts], [*counts.values()])
    takers = np.concatenate([empty[bounds[p] : bounds[p] + n] for p, n in counts.items()])
    rows, takers = source.starts[problems] + strays.indices, takers - starts[problems]
    loan = Loan(problems, rows, strays.labels, takers, strays.weights)
    source.lend(model, loan)
    backend.move(model, starved=True)
    source.lend(model, loan._replace(donors=loan.takers, takers=loan.donors))
