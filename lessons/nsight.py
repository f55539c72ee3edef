"""Compare the emulator's counts with the hardware's counters: `python -m lessons.nsight`.

It needs a GPU and Nsight Compute (`ncu`), and prints a Markdown table. The stages are those
before and after coalescing (lessons 6 and 7), and before and after padding (8 and 9).
"""

import argparse
import csv
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lessons import course
from lessons.lab.device import RealGpu, has_gpu
from lessons.lab.runs import measure, run
from lessons.lab.tasks import ASSIGN, Case

LESSONS = (6, 7, 8, 9)
KERNEL = "nearest_center"  # each of these stages launches one kernel of this name
CASE = Case(64, 64, 32)  # whole warps and whole tiles
TIMEOUT_SECONDS = 120

# A field of the emulator's `Counts`, and the hardware's counters that add up to it.
METRICS = {
    "global_loads": ["l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum"],
    "global_load_sectors": ["l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum"],
    "shared_loads": ["smsp__inst_executed_op_shared_ld.sum"],
    "shared_stores": ["smsp__inst_executed_op_shared_st.sum"],
    "shared_wavefronts": [
        "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum",
        "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_st.sum",
    ],
    "bank_conflicts": [
        "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum",
        "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_st.sum",
    ],
}


class ProfilerError(Exception):
    """Nsight Compute gave no counts; the message says why."""


def _stage(number: int) -> tuple[str, Callable[..., Any]]:
    lesson = course.lesson(number)
    stage = lesson.stages[0]
    return f"{number} {stage.name}", getattr(lesson.solution, stage.function)


def launch_stages() -> None:
    """What the profiler watches: each stage once, checked against the oracle."""
    gpu = RealGpu()
    for number in LESSONS:
        run(_stage(number)[1], ASSIGN.pose(CASE), gpu)
    print(f"card: {gpu.card().name}", file=sys.stderr)


def parse(output: str) -> list[dict[str, int]]:
    """From `ncu --csv`, each profiled launch's counts under the emulator's names."""
    launches: dict[str, dict[str, str]] = {}
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        launches.setdefault(row["ID"], {})[row["Metric Name"]] = row["Metric Value"]
    return [
        {
            field: sum(round(float(values[name].replace(",", ""))) for name in names)
            for field, names in METRICS.items()
        }
        for values in launches.values()
    ]


def profile(ncu: str) -> tuple[str, list[dict[str, int]]]:
    """The card's name, and the hardware's counts for each of LESSONS."""
    command = [
        ncu,
        *("--clock-control", "none", "--csv", "--print-units", "base"),
        *("--kernel-name-base", "mangled", "--kernel-name", f"regex:{KERNEL}"),
        *("--metrics", ",".join(name for names in METRICS.values() for name in names)),
        *(sys.executable, "-m", "lessons.nsight", "--launch"),
    ]
    try:
        done = subprocess.run(
            command, cwd=course.ROOT.parent, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ProfilerError(f"ncu did not finish in {TIMEOUT_SECONDS} s.") from None
    output = done.stdout + done.stderr
    if "ERR_NVGPUCTRPERM" in output:
        raise ProfilerError("This machine does not let you read the GPU's performance counters.")
    try:
        counts = parse(done.stdout)
    except (KeyError, ValueError):
        counts = []
    if done.returncode or len(counts) != len(LESSONS):
        raise ProfilerError(f"ncu did not count {len(LESSONS)} kernels. It said:\n{output}")
    cards = [line[6:] for line in output.splitlines() if line.startswith("card: ")]
    return next(iter(cards), "this GPU"), counts


def emulate() -> list[dict[str, int]]:
    """The emulator's counts for each of LESSONS."""
    runs = (measure(_stage(number)[1], ASSIGN, CASE) for number in LESSONS)
    return [vars(done.report_of(KERNEL).total) for done in runs]


def table(emulated: Sequence[dict[str, int]], counted: Sequence[dict[str, int]]) -> str:
    """Stages without shared memory get no rows for it."""
    lines = ["| stage | count | emulator | Nsight Compute |", "| --- | --- | ---: | ---: |"]
    for number, ours, theirs in zip(LESSONS, emulated, counted, strict=True):
        for field in METRICS:
            if ours[field] or theirs[field] or ours["shared_loads"]:
                cells = _stage(number)[0], field.replace("_", " "), ours[field], theirs[field]
                lines.append("| {} | {} | {:,} | {:,} |".format(*cells))
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m lessons.nsight", description=__doc__)
    parser.add_argument("--ncu", default="ncu", help="the profiler's path, if it is not on PATH")
    parser.add_argument("--launch", action="store_true", help="only run the stages, unprofiled")
    options = parser.parse_args(arguments)
    try:
        if not has_gpu():
            raise ProfilerError("There is no GPU here, and so there are no counters to read.")
        if options.launch:
            launch_stages()
            return 0
        if (ncu := shutil.which(options.ncu)) is None:
            raise ProfilerError(f"{options.ncu} was not found. It comes with Nsight Compute.")
        with ThreadPoolExecutor(1) as pool:
            profiling = pool.submit(profile, ncu)
            emulated = emulate()
            card, counted = profiling.result()
    except ProfilerError as error:
        print(error, file=sys.stderr)
        return 1
    print(f"{CASE}, on {card}, by `python -m lessons.nsight`\n\n{table(emulated, counted)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
