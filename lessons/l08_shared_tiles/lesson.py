"""What lesson 8 grades."""

from functools import lru_cache
from types import ModuleType

from lessons.lab.emulator import Report
from lessons.lab.runs import measure
from lessons.lab.spec import Lesson, Mistake, Stage, claim, require
from lessons.lab.tasks import ASSIGN, Case

# A block has 1,024 threads however small the problem is, so few blocks keep the check quick.
CASES = (Case(1, 1, 1), Case(19, 2, 35, "ties"), Case(35, 3, 3), Case(3, 37, 5, "far"))
WHOLE_TILES = Case(32, 64, 32)


@lru_cache(maxsize=1)
def _report(work: ModuleType) -> Report:
    return measure(work.assign, ASSIGN, WHOLE_TILES).report


@claim(
    "global loads fall by the tile factor, 32",
    hint="Only the two lines that fill the tiles should touch `points` and `centers`, and each "
    "thread should fill one cell of each.",
)
def loads_fall(work: ModuleType) -> str:
    report = _report(work)
    loads = report.total.global_loads
    untiled = 2 * WHOLE_TILES.n_points * WHOLE_TILES.n_features * WHOLE_TILES.n_clusters // 32
    require(
        loads <= untiled // 32,
        f"At {WHOLE_TILES} warps make {loads:,} global loads, where {untiled // 32:,} would do.",
        report.worst_line("global_loads"),
    )
    return f"{WHOLE_TILES}: {loads:,} global loads by warps; lesson 7 makes {untiled:,}"


@claim(
    "the tiles are filled by coalesced loads",
    hint="The lanes of a warp differ in x, so x must pick the feature, and y the row.",
)
def loads_are_coalesced(work: ModuleType) -> str:
    worst = _report(work).worst_request("global", "load")
    require(
        len(worst.sectors) <= 4,
        f"One load of {worst.array} touches {len(worst.sectors)} sectors, where 4 would do.",
        worst.line,
    )
    return f"No load touches more than {len(worst.sectors)} sectors."


@claim(
    "two barriers a pair of tiles are enough",
    hint="One barrier follows the filling and one the summing. The loop over features needs none.",
)
def few_barriers(work: ModuleType) -> str:
    report, enough = _report(work), 2 * (WHOLE_TILES.n_features // 32) + 1
    barriers = report.total.barriers
    require(
        barriers <= enough,
        f"At {WHOLE_TILES} the block waits at {barriers} barriers, where {enough} would do.",
        report.worst_line("barriers"),
    )
    return f"{barriers} barriers: two for each pair of tiles, and one for the winners"


LESSON = Lesson(
    __file__,
    title="Shared memory: load once, use 32 times",
    summary="A block works as a team on tiles, and barriers keep it in step.",
    stages=[Stage("shared tiles", ASSIGN, "assign", CASES)],
    claims=[loads_fall, loads_are_coalesced, few_barriers],
    builds_on=7,
    hints=[
        "A thread has two jobs, with different indices. It *fetches* feature `first_feature + x` "
        "of row y, for everyone. It *sums* for point x and center y.",
        "The rows to fetch are `first_point + y` of `points` and `first_center + y` of `centers`. "
        "`load_or_zero` deals with the edges.",
        "`point_tile` is indexed [feature, point], so what you fetched goes to `point_tile[x, y]`. "
        "`center_tile` is indexed [center, feature].",
        "There are two hazards: reading a tile before it is full, and refilling it while another "
        "warp still reads it. Each needs a `cuda.syncthreads()` that every thread reaches.",
    ],
    mistakes=[
        Mistake(
            "no barrier after the filling",
            {"            cuda.syncthreads()  # the tiles are full\n": ""},
            symptom="read before any thread has written",
        ),
        Mistake(
            "no barrier before the refilling",
            {"            cuda.syncthreads()  # the tiles may be overwritten\n": ""},
            symptom=r"Race on \w+_tile",
            hint="One warp fills a tile while another reads it. Is there a barrier after the "
            "filling, and another after the summing?",
        ),
        Mistake(
            "spare threads return early",
            {
                "    best, label = float32(inf), 0\n": "    best, label = float32(inf), 0\n"
                "    if first_point + x >= len(points):\n        return\n"
            },
            symptom="read before any thread has written",
            hint="Does every thread fill its two cells, then wait? Spare ones must not return.",
        ),
        Mistake(
            "no test for the edges",
            {
                "load_or_zero(points, first_point + y, first_feature + x)": (
                    "points[first_point + y, first_feature + x]"
                )
            },
            symptom=r"points\[\d+, \d+\] is out of bounds",
            hint="Tiles overhang all three sizes. Fetch with `load_or_zero`.",
        ),
        Mistake(
            "the point tile filled the wrong way round",
            {"point_tile[x, y] =": "point_tile[y, x] ="},
            symptom="but center",
            hint="`point_tile` is [feature, point] and `center_tile` is [center, feature]. Check "
            "each index where you fill them, and where you read them.",
        ),
        Mistake(
            "each thread fetches from its own point",
            {
                "point_tile[x, y] = load_or_zero(points, first_point + y, first_feature + x)": (
                    "point_tile[y, x] = load_or_zero(points, first_point + x, first_feature + y)"
                )
            },
            symptom="touches 32 sectors",
        ),
        Mistake(
            "the centers still come from global memory",
            {
                "- center_tile[y, feature]": (
                    "- load_or_zero(centers, first_center + y, first_feature + feature)"
                )
            },
            symptom="global loads, where",
        ),
        Mistake(
            "a barrier at every feature",
            {
                "            cuda.syncthreads()  # the tiles may": (
                    "                cuda.syncthreads()  # the tiles may"
                )
            },
            symptom="barriers, where",
        ),
    ],
)
