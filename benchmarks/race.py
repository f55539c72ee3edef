"""Timing contenders against each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from flashkm_numba.arrays import to_host

OURS = "ours"
N_ITERATIONS = 20
_N_TURNS = 4


class Outcome(NamedTuple):
    """What one call did."""

    n_iter: Any = 1  # its time is divided by this, or by the mean of a batch's array
    wrong: Callable[[], float] | None = None  # the share of labels that are not the oracle's


Contender = Callable[[int], Outcome]  # given the most iterations


@dataclass
class Case:
    """One row of a table."""

    shape: str
    contenders: dict[str, Contender]
    floor: float | None = None  # the seconds that the hardware needs if it skips no work
    yardsticks: dict[str, Contender] = field(default_factory=dict)  # timed, but not peers
    unit: str = "iteration"


def race(case: Case, wait: Callable[[], Any], seconds: float, n_iter: int) -> dict[str, Any]:
    """Median times, after a warm-up. Turns are interleaved, since a machine's speed drifts.

    Each contender repeats until it has used `seconds`. A turn holds several short calls, because
    the first is slowed by the last contender's threads, which spin for a while. `wait` returns once
    the device is idle. A contender that raises drops out, and the rest go on.
    """
    running = case.contenders | case.yardsticks
    totals: dict[str, list[float]] = {name: [] for name in running}
    result: dict[str, Any] = {"shape": case.shape, "unit": case.unit}
    result |= {key: {} for key in ("ms", "n_iter", "wrong", "first_call_s", "errors")}

    def time_call(name: str, warming: bool) -> None:
        wait()
        start = perf_counter()
        outcome = running[name](n_iter)
        wait()
        elapsed = perf_counter() - start
        if warming:
            result["first_call_s"][name] = elapsed
            return
        totals[name].append(elapsed)
        result["n_iter"][name] = float(np.mean(to_host(outcome.n_iter)))
        if outcome.wrong and name not in result["wrong"]:
            result["wrong"][name] = outcome.wrong()

    for turn in range(1 + _N_TURNS):
        for name in list(running):
            try:
                if turn == 0:
                    time_call(name, warming=True)
                while sum(totals[name]) < seconds * turn / _N_TURNS:
                    time_call(name, warming=False)
            except Exception as error:
                result["errors"][name] = " ".join(repr(error).split())[:300]
                del running[name]

    for name, n_done in result["n_iter"].items():
        result["ms"][name] = 1e3 * median(totals[name]) / n_done
    ours = result["ms"].get(OURS)
    peers = [ms for name, ms in result["ms"].items() if name in case.contenders and name != OURS]
    result["ratio"] = min(peers) / ours if ours and peers else None
    result["floor_share"] = 1e3 * case.floor / ours if ours and case.floor else None
    return result


def best_seconds(call: Callable[[], Any], wait: Callable[[], Any]) -> float:
    """The least time of a few calls: how a ceiling of the hardware is measured."""
    times = []
    for _ in range(6):
        wait()
        start = perf_counter()
        call()
        wait()
        times.append(perf_counter() - start)
    return min(times)
