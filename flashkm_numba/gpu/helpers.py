"""Other processes that compile, since Numba's compiler can use only one core.

Each missing kernel is an *order*, a file in a private folder, and whoever deletes it has claimed
it. Helpers put what they finish in the cache on disk. What they fail to finish is compiled here.
"""

import atexit
import itertools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module, util
from pathlib import Path
from threading import Timer
from typing import TYPE_CHECKING, Any

import numba
import psutil

if TYPE_CHECKING:
    from flashkm_numba.gpu.recipe import Call

_MOST_HELPERS = 7
_FREE_BYTES_EACH = 2**31  # a helper takes a fifth of this
_IDLE_SECONDS = 5.0  # helpers take seconds to start, so they stay this long for another list
_PATIENCE_SECONDS = 5.0  # for the orders that they have claimed
_POLL_SECONDS = 0.02


class Crew:
    """Helpers, which last until they are dismissed."""

    def __init__(self, n_helpers: int) -> None:
        self._employer, self._folder = os.getpid(), Path(tempfile.mkdtemp())
        self._numbers = itertools.count()  # of the orders
        self._helpers: list[subprocess.Popen[bytes]] = []
        with suppress(OSError):
            self._helpers.extend(_start(self._folder) for _ in range(n_helpers))

    def is_whole(self) -> bool:
        """Not if a helper has failed or taken a Ctrl-C, nor in a forked child."""
        is_own = os.getpid() == self._employer
        return is_own and {helper.poll() for helper in self._helpers} == {None}

    def dismiss(self) -> None:
        if os.getpid() == self._employer:
            for helper in self._helpers:
                helper.kill()
                helper.wait()
            shutil.rmtree(self._folder, ignore_errors=True)

    def share(self, calls: list["Call"], cc: tuple[int, int]) -> Iterator["Call"]:
        """Post an order for each call, and give those that no helper has claimed by then."""
        orders = [self._folder / f"{next(self._numbers):06}.order" for _ in calls]
        posted = set()
        for order, call in zip(orders, calls, strict=True):
            draft = order.with_suffix(".draft")
            with suppress(OSError):
                draft.write_bytes(pickle.dumps((call._replace(kernel=_name(call.kernel)), cc)))
                posted.add(draft.replace(order))
        for order, call in zip(orders, calls, strict=True):
            if _claim(order) or order not in posted:
                yield call

    def wait_for(self, paths: list[Path]) -> None:
        """Until these files are there, or a helper has failed, or it takes too long."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (
            self.is_whole() and time.monotonic() < deadline and not all(map(os.path.exists, paths))
        ):
            time.sleep(_POLL_SECONDS)


_idle: list[tuple[Crew, object]] = []  # each with a token for this spell of idleness


@contextmanager
def hired(worth_starting: bool) -> Iterator[Crew | None]:
    """An idle crew, or else a new one if there are cores and memory to spare."""
    crew = _idle_crew() or (_new_crew() if worth_starting else None)
    try:
        yield crew
    finally:
        if crew:
            _idle.append(spell := (crew, object()))
            timer = Timer(_IDLE_SECONDS, _end, [spell])
            timer.daemon = True
            timer.start()


def _idle_crew() -> Crew | None:
    with suppress(IndexError):
        while not (crew := _idle.pop()[0]).is_whole():
            crew.dismiss()
        return crew
    return None


def _new_crew() -> Crew | None:
    n_helpers = min(
        _MOST_HELPERS,
        numba.config.NUMBA_NUM_THREADS // 2 - 1,
        psutil.virtual_memory().available // _FREE_BYTES_EACH,
    )
    has_python = sys.executable and not hasattr(sys, "frozen")  # which would start the program
    with suppress(OSError):
        return Crew(n_helpers) if has_python and n_helpers > 0 else None
    return None


def _end(spell: tuple[Crew, object]) -> None:
    with suppress(ValueError):  # it is at work again
        _idle.remove(spell)
        spell[0].dismiss()


@atexit.register
def dismiss_idle() -> None:
    for spell in [*_idle]:
        _end(spell)


def _claim(order: Path) -> bool:
    try:
        order.unlink()
    except OSError:
        return False
    return True


def _start(folder: Path) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", __file__, folder, str(os.getpid())],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )


def _name(kernel: Any) -> tuple[str, str, tuple[Any, ...] | None]:
    """A kernel's module, its name there or that of its factory, and the factory's arguments."""
    function = kernel.py_func
    return function.__module__, function.__qualname__.split(".")[0], vars(kernel).get("constants")


def _named(module: str, name: str, constants: tuple[Any, ...] | None) -> Any:
    found = getattr(import_module(module), name)
    return found if constants is None else found(*constants)


def _serve(folder: Path, employer: psutil.Process) -> None:
    """A helper's life. It returns only if its employer has ended without dismissing it."""
    from flashkm_numba.gpu.compiled import cubins_of, warm_up

    warm_up()
    while employer.is_running() and employer.status() != psutil.STATUS_ZOMBIE:
        for order in sorted(folder.glob("*.order")):
            with suppress(FileNotFoundError):
                call, cc = pickle.loads(order.read_bytes())
                if _claim(order):
                    cubins_of([call._replace(kernel=_named(*call.kernel))], cc)
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    # The package's own code would only import scikit-learn, which takes as long as a kernel.
    sys.modules["flashkm_numba"] = util.module_from_spec(util.find_spec("flashkm_numba"))  # type: ignore[arg-type]
    with suppress(psutil.NoSuchProcess):
        _serve(Path(sys.argv[1]), psutil.Process(int(sys.argv[2])))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
