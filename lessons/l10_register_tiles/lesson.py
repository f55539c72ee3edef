"""What lesson 10 grades."""

from functools import lru_cache
from types import ModuleType

from lessons.lab import sources
from lessons.lab.device import RealGpu
from lessons.lab.runs import Run, measure, run
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import ASSIGN, Case

CASES = (Case(1, 1, 1), Case(70, 2, 70, "ties"), Case(61, 11, 67), Case(9, 19, 5, "far"))
ONE_SLAB = Case(64, 8, 64)

_FETCHES = (
    "            fetch(points, own_slabs + (slab + 1 if slab + 1 < n_slabs else 0), next_points)\n"
    "            fetch(centers, min(tile * n_slabs + slab + 1, n_tiles * n_slabs - 1), "
    "next_centers)\n"
)
_ACCUMULATE = "            accumulate(point_slab, center_slab, down, across, sums)\n"
_PLACE = "4 * CREW * (i // 4) + 4 * owner + i % 4"
_BARRIER = "            cuda.syncthreads()\n"

ADJACENT_ROWS = Mistake(
    "eight adjacent rows for each owner",
    {_PLACE: "SIDE * owner + i"},
    symptom="load of center_slab takes",
    hint="Eight owners read four words each. Let those be 32 adjacent words.",
)
# The solution with one of its ideas taken back.
VARIANTS = {
    "as it is": {},
    "4 x 4 a thread": {"SIDE = 8": "SIDE = 4"},
    "no prefetch": {_FETCHES + _ACCUMULATE + _BARRIER: _ACCUMULATE + _BARRIER + _FETCHES},
    "with bank conflicts": ADJACENT_ROWS.edits,
}


@lru_cache(maxsize=1)
def _one_slab(work: ModuleType) -> Run:
    return measure(work.assign, ASSIGN, ONE_SLAB)


@claim(
    "shared loads an FMA fall from 2 to 1/16",
    hint="Read each strip once for each feature, outside the loops over i and j, with `load4`.",
)
def loads_fall(work: ModuleType) -> str:
    report = _one_slab(work).report
    loads = (report.of("point_slab") + report.of("center_slab")).shared_loads
    fmas = ONE_SLAB.n_points * ONE_SLAB.n_features * ONE_SLAB.n_clusters // 32
    require(
        16 * loads <= fmas,
        f"Warps make {loads:,} loads from the slabs for {fmas:,} FMAs; {fmas // 16} would do.",
        report.worst_line("shared_loads"),
    )
    return f"{ONE_SLAB}: warps make {loads} loads from the slabs for {fmas:,} FMAs"


@claim(
    "the wide loads have no bank conflicts",
    hint="Write down the words that owners 0 to 7 read for i = 0 to 3, and their banks.",
)
def no_conflicts(work: ModuleType) -> str:
    report = _one_slab(work).report
    for slab in "center_slab", "point_slab":
        worst = report.worst_request("shared", "load", slab)
        require(
            report.of(slab).bank_conflicts == 0,
            f"One load of {slab} takes {worst.wavefronts} passes; {len(worst.phases)} would do.",
            worst.line,
        )
    return "Every load takes the fewest passes that its width allows."


@claim(
    "the local arrays are in registers",
    hint="Index a local array only with counters of short loops whose bounds are constants.",
)
def in_registers(work: ModuleType) -> str:
    n_accesses = _one_slab(work).ptx()["tiled_argmin"].count("ld.local")
    require(n_accesses == 0, f"The PTX has {n_accesses} loads from local memory (ld.local).")
    return "The PTX has no ld.local."


def take_back(gpu: RealGpu, _: ModuleType) -> dict[str, float]:
    """What each idea is worth: the kernel's time without it."""
    problem, times = ASSIGN.pose(ASSIGN.bench_cases[0]), {}
    for name, edits in VARIANTS.items():
        source = sources.wrong_answer(LESSON, Mistake(name, edits, symptom=""))
        variant = sources.load(source, "variant.py") if edits else LESSON.solution
        launches = run(variant.assign, problem, gpu).launches
        times[f"{name} (ms)"] = gpu.time_launches(launches[-1:])[0]
    return times


LESSON = Lesson(
    __file__,
    title="Register tiles, vector loads and prefetch",
    summary="Each thread takes 8 points against 8 centers, and arithmetic becomes the limit.",
    stages=[Stage("register tiles", ASSIGN, "assign", CASES)],
    claims=[loads_fall, no_conflicts, in_registers],
    builds_on=9,
    experiments={"one idea taken back": take_back},
    hints=[
        "Get the labels right first, with `place` as it is and plain loads: "
        "`strip[i] = slab[feature * TILE + place(owner, i)]`.",
        "In `accumulate`, the loop over features is outermost. Inside it, fill `xs` for owner "
        "`down` and `cs` for owner `across`; only then loop over i and j.",
        "`load4(slab, index)` returns a tuple of four neighbors. Call it for i = 0 and i = 4.",
        "Give owner 0 rows 0-3, owner 1 rows 4-7, and so on up to row 31. Then go round again for "
        "each owner's second four. Keep `place` rising with i, so that ties go to the lower label.",
    ],
    mistakes=[
        ADJACENT_ROWS,
        Mistake(
            "one number to a load",
            {
                "        run = load4(slab, feature * TILE + place(owner, i))\n": "",
                "strip[i + j] = run[j]": (
                    "strip[i + j] = slab[feature * TILE + place(owner, i + j)]"
                ),
            },
            symptom="make 256 loads from the slabs",
            hint="The strips are reused well. Now bring them four numbers at a time, with `load4`.",
        ),
        Mistake(
            "the centers read again for every point",
            {
                "        read_strip(center_slab, feature, across, cs)\n"
                "        for i in range(SIDE):\n": "        for i in range(SIDE):\n"
                "            read_strip(center_slab, feature, across, cs)\n"
            },
            symptom="make 288 loads from the slabs",
        ),
        Mistake(
            "rows dealt out one at a time",
            {_PLACE: "CREW * i + owner"},
            symptom="is not aligned",
            hint="`load4` needs four adjacent rows, and the first must be a multiple of four.",
        ),
        Mistake(
            "the strips' owners swapped",
            {
                "feature, down, xs": "feature, across, xs",
                "feature, across, cs": "feature, down, cs",
            },
            symptom="but center",
        ),
        Mistake(
            "only the last feature counts",
            {"sums[i, j] += difference": "sums[i, j] = difference"},
            symptom="but center",
        ),
        Mistake(
            "no barrier before the next slab",
            {_ACCUMULATE + _BARRIER: _ACCUMULATE},
            symptom=r"Race on \w+_slab",
        ),
    ],
)
