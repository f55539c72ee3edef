"""The progress bar of a verbose fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flashkm_numba.interface import Indices, Model, Source


@contextmanager
def progress_bar(
    source: Source, title: str, max_iter: int
) -> Iterator[Callable[[Model, Indices], None]]:
    """A `watch` for `lloyd.run` on one problem, drawn as a widget in notebooks."""
    from tqdm.auto import tqdm

    with tqdm(desc=title, total=max_iter) as bar:

        def watch(model: Model, n_iter: Indices) -> None:
            done = int(n_iter[0])
            ring = source.backend.download(model.journal)[0]
            n_changed, shift = ring[(done - 1) % len(ring)]
            bar.set_postfix(changed=int(n_changed), shift=shift, refresh=False)
            bar.update(done - bar.n)

        yield watch
        bar.total = bar.n  # a fit that converged early is finished, not abandoned
