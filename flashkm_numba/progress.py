"""Watching a fit: progress bars, and the centers from which a long one can be continued."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import monotonic

from flashkm_numba import rules
from flashkm_numba.interface import Indices, Model, Source
from flashkm_numba.sources.merging import ChunkedSource

Watch = Callable[[Model, Indices], None]

_SECONDS_BETWEEN_COPIES = 1.0  # of the centers, unless a pass is long enough to hide the copy


@contextmanager
def watching(source: Source, title: str | None, max_iter: int) -> Iterator[Watch]:
    """The `watch` for `lloyd.run`. No title means no bars.

    Whatever ends a long fit early gets the centers of a finished iteration as an attribute.
    """
    is_chunked = isinstance(source, ChunkedSource)
    finished, last_copy = None, monotonic()

    def watch(model: Model, n_iter: Indices) -> None:
        nonlocal finished, last_copy
        if is_chunked or (len(n_iter) == 1 and monotonic() - last_copy >= _SECONDS_BETWEEN_COPIES):
            finished = source.backend.download(model.centers).copy(), int(n_iter.max())
            last_copy = monotonic()
        if show:
            show(model, n_iter)

    try:
        with _bars(source, title, max_iter) if title else nullcontext() as show:
            yield watch
    except BaseException as error:
        if finished:
            vars(error).update(centers=finished[0], n_iter=finished[1])
            error.add_note(
                f"This exception's `centers` are those after iteration {finished[1]}. "
                "To continue, pass them as `init`."
            )
        raise


@contextmanager
def _bars(source: Source, title: str, max_iter: int) -> Iterator[Watch]:
    with (
        _iteration_bar(source, title, max_iter) as show,
        _chunk_bar(source) if isinstance(source, ChunkedSource) else nullcontext(),
    ):
        yield show


@contextmanager
def _chunk_bar(source: ChunkedSource) -> Iterator[None]:
    """Count the chunks of the pass that is under way."""
    from tqdm.auto import tqdm

    with tqdm(desc="this pass", total=source.n_chunks, unit="chunk", leave=False) as bar:

        def count() -> None:
            if bar.n == bar.total:
                bar.reset()
            bar.update()

        source.on_chunk = count
        yield
        source.on_chunk = None


@contextmanager
def _iteration_bar(source: Source, title: str, max_iter: int) -> Iterator[Watch]:
    """A `watch` for `lloyd.run` on one problem, drawn as a widget in notebooks."""
    from tqdm.auto import tqdm

    with tqdm(desc=title, total=max_iter) as bar:

        def watch(model: Model, n_iter: Indices) -> None:
            done = int(n_iter[0])
            ring = rules.journals(source.backend.download(model.progress))[0]
            n_changed, shift = ring[(done - 1) % len(ring)]
            bar.set_postfix(changed=int(n_changed), shift=shift, refresh=False)
            bar.update(done - bar.n)

        yield watch
        bar.total = bar.n  # a fit that converged early is finished, not abandoned
