"""What lesson 9 grades."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from numba import float32, uint32

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.interface import Array
from lessons.lab.device import RealGpu
from lessons.lab.emulator import Request
from lessons.lab.emulator.faults import Line
from lessons.lab.gpu import EmulatedGpu
from lessons.lab.runs import measure, run
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import ASSIGN, Case

# A block has 1,024 threads however small the problem is, so few blocks keep the check quick.
CASES = (Case(1, 1, 1), Case(35, 3, 11, "ties"), Case(31, 37, 35))
ONE_TILE = Case(32, 32, 32)
STRIDES = (0, 1, 2, 4, 8, 16, 32, 33)
N_WORDS = 2048


@claim(
    "count_passes agrees with the emulator",
    hint="Drop repeated words, find the bank of each word that is left, and take the fullest bank.",
)
def the_model_is_right(work: ModuleType) -> str:
    patterns = {f"{stride} * lane": [stride * i for i in range(32)] for stride in (*STRIDES, 3, 12)}
    patterns["32 * (lane % 3)"] = [32 * (lane % 3) for lane in range(32)]
    patterns["lane * lane"] = [lane * lane for lane in range(32)]
    for name, words in patterns.items():
        addresses = {lane: 4 * word for lane, word in enumerate(words)}
        passes = Request(Line(__file__, 1), "tile", "shared", "load", 4, addresses).wavefronts
        answer = work.count_passes(words)
        require(answer == passes, f"For word = {name} you count {answer} passes, not {passes}.")
    return f"It is right for {len(patterns)} patterns, broadcasts among them."


def _no_conflicts(stage: Callable[..., Any]) -> str:
    report = measure(stage, ASSIGN, ONE_TILE).report
    worst = report.worst_request("shared")
    require(
        report.total.bank_conflicts == 0,
        f"One {worst.kind} of {worst.array} is a {worst.wavefronts}-way bank conflict.",
        report.worst_line("bank_conflicts"),
    )
    load = report.worst_request("global", "load")
    require(
        len(load.sectors) <= 4,
        f"The conflicts are gone, but one load of {load.array} has {len(load.sectors)} sectors.",
        load.line,
    )
    tile = report.of("point_tile")
    require(tile.shared_loads > tile.shared_stores > 0, "The points must go through point_tile.")
    requests = tile.shared_loads + tile.shared_stores
    return f"{ONE_TILE}: {requests:,} requests to point_tile, in {tile.shared_wavefronts:,} passes"


@claim(
    "with padding, 32-way conflicts fall to none",
    hint="Lane x stores word `x * PADDED_WIDTH + y`. Which widths put those in 32 banks?",
)
def padding_works(work: ModuleType) -> str:
    evidence = _no_conflicts(work.assign)
    require(work.PADDED_WIDTH <= 33, f"{work.PADDED_WIDTH} works, but a narrower row does too.")
    return evidence


@claim(
    "with a swizzle they do too, and the tile is no larger",
    hint="For one point, the 32 features need 32 different columns. For one feature, so do the 32 "
    "points.",
)
def swizzling_works(work: ModuleType) -> str:
    run(work.assign_swizzled, ASSIGN.pose(CASES[-1]), EmulatedGpu())
    return _no_conflicts(work.assign_swizzled)


@cuda.jit
def read_strided(stride: int, n_reads: int, out: Array) -> None:
    """Do little but read shared memory, each lane `stride` words on from its neighbor."""
    words = cuda.shared.array(N_WORDS, float32)
    for word in range(cuda.threadIdx.x, N_WORDS, cuda.blockDim.x):
        words[word] = word
    cuda.syncthreads()
    total, at, end = (
        float32(0),
        uint32(stride * cuda.laneid),
        uint32(stride * cuda.laneid + n_reads),
    )
    while at < end:
        total += words[uint32(at & (N_WORDS - 1))]
        at = uint32(at + 1)
    out[cuda.grid(1)] = total


def shared_strides(gpu: RealGpu, _: ModuleType) -> dict[str, float]:
    """The same number of shared loads, at each stride."""
    blocks, times = 8 * gpu.n_multiprocessors, {}
    out = gpu.empty(256 * blocks, "float32")
    for stride in STRIDES:
        step = partial(gpu.launch, read_strided, blocks, 256, stride, 4096, out)
        step()
        times[f"stride {stride} (ms)"] = gpu.time(step)[0]
    return times


def two_layouts(gpu: RealGpu, work: ModuleType) -> dict[str, float]:
    """Padding against swizzling, on the bench's problem."""
    problem = ASSIGN.pose(ASSIGN.bench_cases[0])
    stages = {"padded (ms)": work.assign, "swizzled (ms)": work.assign_swizzled}
    return {name: gpu.time_launches(run(f, problem, gpu).launches)[0] for name, f in stages.items()}


LESSON = Lesson(
    __file__,
    title="Bank conflicts: padding and swizzling",
    summary="Shared memory has 32 doors, and a column of a tile queues at one of them.",
    stages=[Stage("padded tile", ASSIGN, "assign", CASES)],
    claims=[the_model_is_right, padding_works, swizzling_works],
    builds_on=8,
    experiments={"shared strides": shared_strides, "two layouts": two_layouts},
    hints=[
        "The tile is [feature, point]. In the store, x is the feature and y the point; in the "
        "load, x is the point. Both must ask `column(feature, point)` where the number lies.",
        "In `count_passes`, `set(words)` merges the lanes that share a word, and `word % N_BANKS` "
        "is a word's bank.",
        "A column's cells lie `PADDED_WIDTH` words apart. Try `count_passes` on "
        "`[width * lane for lane in range(32)]` for a few widths.",
        "A swizzle is a Latin square: no column number twice in a row, or for a point. Rotating "
        "each row by its number gives one, and so does the exclusive or, `^`.",
    ],
    mistakes=[
        Mistake(
            "lanes that share a word counted as a conflict",
            {"in set(words)]": "in words]"},
            symptom=r"word = 0 \* lane you count 32",
            hint="Lanes that want the same word get it in one pass: a broadcast.",
        ),
        Mistake("no padding", {"= TILE + 1": "= TILE"}, symptom="store of point_tile is a 32-way"),
        Mistake(
            "an even width",
            {"= TILE + 1": "= TILE + 2"},
            symptom="is a 2-way",
            hint="With an even step, the lanes reach only every other bank.",
        ),
        Mistake(
            "the row is shuffled, not the column",
            {"point_tile[x, column(x, y)]": "point_tile[column(x, y), y]"},
            symptom=r"Race on point_tile.*writes it at \S+ point_tile\[column",
            hint="The row is still the feature. `column` gives the second index: "
            "`point_tile[feature, column(feature, point)]`.",
        ),
        Mistake(
            "both kernels swizzled",
            {
                "point_tile[x, column(x, y)]": "point_tile[x, swizzle(x, y)]",
                "column(feature, x)]": "swizzle(feature, x)]",
            },
            symptom=r"bank conflict.*point_tile\[\w+, *swizzle\(",
            hint="Call `column`, not `swizzle`. The padded kernel gets `in_order` for it, and a "
            "swizzle on top of padding undoes the padding.",
        ),
        Mistake("no swizzle", {"return point ^ feature": "return point"}, symptom="is a 32-way"),
        Mistake(
            "a rotation that does not wrap around",
            {"return point ^ feature": "return point + feature"},
            symptom=r"point_tile\[\d+, \d+\] is out of bounds",
            hint="A swizzled row has no spare cells. Keep the column below TILE.",
        ),
        Mistake(
            "the store is swizzled and the load is not",
            {"point_tile[feature, column(feature, x)]": "point_tile[feature, x]"},
            symptom="but center",
        ),
        Mistake(
            "the conflict traded for scattered loads",
            {
                "first_point + y, first_feature + x": "first_point + x, first_feature + y",
                "point_tile[x, column(x, y)]": "point_tile[y, column(y, x)]",
            },
            symptom="has 32 sectors",
            hint="Leave the global load as it is, and change only where its number is kept.",
        ),
    ],
)
