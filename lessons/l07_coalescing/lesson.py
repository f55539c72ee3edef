"""What lesson 7 grades."""

from functools import partial
from types import ModuleType

from flashkm_numba.gpu.compat import cuda
from flashkm_numba.interface import Array
from lessons.l06_flash_assign import solution as fused
from lessons.lab.device import RealGpu
from lessons.lab.runs import measure
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import ASSIGN, Case

CASE = Case(64, 16, 8)
STRIDES = (1, 2, 4, 8, 16, 32)


@claim(
    "sectors a request fall: no load of the iteration touches more than 4",
    hint="Lanes run together, so ask what changes from one lane to the next. It should be the "
    "last index of the array, by one, or nothing at all.",
)
def loads_are_coalesced(work: ModuleType) -> str:
    report = measure(work.assign, ASSIGN, CASE).report
    worst = report.worst_request("global", "load")
    require(
        len(worst.sectors) <= 4,
        f"One load of {worst.array} touches {len(worst.sectors)} sectors, where 4 would do.",
        worst.line,
    )
    before, after = measure(fused.assign, ASSIGN, CASE).report.total, report.total
    used = after.global_load_bytes / (128 * after.global_loads)
    require(used > 0.9, f"Only {used:.0%} of the lanes take part in a load. Keep all 32 busy.")
    return (
        f"{CASE}: {after.sectors_per_load:.1f} sectors a load on average; "
        f"lesson 6 has {before.sectors_per_load:.1f}"
    )


@claim(
    "the transpose writes whole sectors",
    hint="Neighbors in `columns` differ in their point, so `index % n_points` is the point.",
)
def stores_are_coalesced(work: ModuleType) -> str:
    report = measure(work.assign, ASSIGN, CASE).report_of("transpose")
    worst = report.worst_request("global", "store")
    require(
        len(worst.sectors) <= 4,
        f"One store to {worst.array} touches {len(worst.sectors)} sectors, where 4 would do.",
        worst.line,
    )
    total = report.total
    return f"{total.sectors_per_store:.0f} sectors a store, at {total.sectors_per_load:.0f} a load"


@cuda.jit
def gather(source: Array, stride: int, out: Array) -> None:
    """Each thread copies one number, `stride` places on from its neighbor's."""
    index = cuda.grid(1)
    if index < len(out):
        out[index] = source[index * stride]


def strided_reads(gpu: RealGpu, _: ModuleType) -> dict[str, float]:
    """The same count of numbers, read from ever further apart."""
    n_numbers = 1 << 23
    source, out = gpu.zeros(n_numbers * max(STRIDES), "float32"), gpu.empty(n_numbers, "float32")
    times = {}
    for stride in STRIDES:
        step = partial(gpu.launch, gather, n_numbers // 256, 256, source, stride, out)
        step()
        times[f"stride {stride} (ms)"] = gpu.time(step)[0]
    return times


LESSON = Lesson(
    __file__,
    title="Coalescing: neighbors read neighbors",
    summary="Warps, sectors and layouts: the same loads, for an eighth of the sectors.",
    stages=[Stage("coalesced", ASSIGN, "assign")],
    claims=[loads_are_coalesced, stores_are_coalesced],
    builds_on=6,
    experiments={"strided reads": strided_reads},
    hints=[
        "`columns` is D x N: its shape is `(n_features, n_points)`, and its indices come in that "
        "order too.",
        "In `transpose`, count the cells of `columns` row by row, as lesson 2 counted pairs: "
        "`index = feature * n_points + point`.",
        "In `nearest_center` two lines differ from lesson 6: the one that reads the shape, and the "
        "one that reads the point. The centers stay as they are.",
    ],
    mistakes=[
        Mistake(
            "the shape read in the old order",
            {"n_features, n_points = columns.shape": "n_points, n_features = columns.shape"},
            symptom=r"(columns|centers)\[\d+, \d+\] is out of bounds",
            hint="`columns` has a row for each feature. Check its shape, and its indices' order.",
        ),
        Mistake(
            "the indices in the old order",
            {"= columns[feature, point] -": "= columns[point, feature] -"},
            symptom=r"columns\[\d+, \d+\] is out of bounds",
        ),
        Mistake(
            "the transpose reads neighbors and scatters them",
            {"index // n_points, index % n_points": "index % n_features, index // n_features"},
            symptom="One store to columns touches",
        ),
        Mistake(
            "neighboring threads take distant points",
            {
                "    point = cuda.grid(1)\n": (
                    "    point = cuda.threadIdx.x % 32 * 4 + cuda.threadIdx.x // 32\n"
                    "    point += cuda.blockIdx.x * THREADS\n"
                )
            },
            symptom="One load of columns touches",
        ),
        Mistake(
            "the old layout, behind a transposed view",
            {
                'gpu.empty((n_features, n_points), "float32")': (
                    'DeviceArray(gpu.empty(points.shape, "float32").raw.T)'
                )
            },
            symptom="One load of columns touches 32",
        ),
    ],
)
