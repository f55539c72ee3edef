"""The course's command line: `python -m lessons`."""

import argparse
import difflib
import sys
from collections.abc import Sequence
from pathlib import Path

from lessons import course
from lessons.course import CourseError
from lessons.lab import bench, grader, results, sources
from lessons.lab.device import has_gpu


def _list(_: argparse.Namespace) -> bool:
    for lesson in course.lessons():
        started = "  [started]" if sources.work_file(lesson).exists() else ""
        print(f"{lesson.number:>2}  {lesson.title}{started}\n    {lesson.summary}")
    return True


def _start(options: argparse.Namespace) -> bool:
    lesson = course.lesson(options.number)
    print(f"Wrote {sources.start(lesson)}")
    print(f"Read notebooks/{lesson.folder.name[1:]}.ipynb, fill in each TODO, then run")
    print(f"  python -m lessons check {lesson.number}")
    return True


def _check(options: argparse.Namespace) -> bool:
    lessons = course.lessons() if options.number is None else [course.lesson(options.number)]
    passed = []
    for lesson in lessons:
        if options.solutions:
            verdict = grader.grade(lesson, lesson.source, "solution.py")
        elif (source := sources.work(lesson)) is not None:
            verdict = grader.grade(lesson, source, sources.work_file(lesson).name)
        else:
            continue
        print(verdict, end="\n\n", flush=True)
        passed.append(verdict.passed)
    if not passed:
        raise CourseError(
            f"Nothing to check yet. Run `python -m lessons start {lessons[0].number}`."
        )
    if len(passed) > 1:
        print(f"{sum(passed)} of {len(passed)} lessons passed.")
    return all(passed)


def _diff(options: argparse.Namespace) -> bool:
    lesson = course.lesson(options.number)
    if lesson.builds_on is None:
        print(f"Lesson {lesson.number} starts afresh: there is no stage before it.")
        return True
    pair = course.lesson(lesson.builds_on), lesson
    old, new = (sources.answer(each).splitlines(keepends=True) for each in pair)
    old_name, new_name = (f"{each.folder.name}/solution.py" for each in pair)
    sys.stdout.writelines(difflib.unified_diff(old, new, old_name, new_name))
    return True


def _bench(options: argparse.Namespace) -> bool:
    from lessons.lab import pictures  # Matplotlib is slow to import, and few commands draw

    jobs = bench.plan(
        options.number, options.shape, (lambda _: None) if options.record else sources.work
    )
    if not jobs:
        print(f"Lesson {options.number} has nothing to time.")
        return True
    folder = options.output or sources.workspace()
    shown: results.Results | None
    if has_gpu():
        shown = _bench_on_gpu(jobs, options)
    elif options.record or options.shape:
        raise CourseError("--record and --shape need a GPU, and none is usable here.")
    else:
        text, shown = bench.without_gpu(jobs)
        print(text)
    if shown and any(timing.ms for timing in shown.timings):
        sources.make_folder(folder)
        pictures.ladder(shown).savefig(folder / "ladder.png", dpi=130)
        print(f"\nPlot: {folder / 'ladder.png'}")
    return not shown or shown.recorded or not any(timing.error for timing in shown.timings)


def _bench_command(options: argparse.Namespace) -> str:
    """The command that repeats this run anywhere. `--output` would name one machine's folder."""
    words = ["python -m lessons bench"]
    if options.number is not None:
        words.append(str(options.number))
    if options.shape:
        words.append("--shape {},{},{}".format(*options.shape))
    return " ".join(words + ["--record"] * options.record)


def _bench_on_gpu(jobs: Sequence[bench.Job], options: argparse.Namespace) -> results.Results:
    folder = options.output or results.RECORD.parent
    # A run of the whole course starts a new record, which drops stages that no longer exist.
    earlier = results.recorded() if options.record and options.number is not None else None

    def merged(so_far: results.Results) -> results.Results:
        return earlier.updated(so_far) if earlier else so_far

    def on_progress(so_far: results.Results) -> None:
        last = so_far.timings[-1]
        outcome = last.error or (f"{last.ms:.3f} ms" if last.ms else "done")
        print(f"[{len(so_far.timings)}/{len(jobs)}] {last.label}: {outcome}", file=sys.stderr)
        if options.record:  # after every job, so that an interrupted run keeps what it has
            merged(so_far).save(folder / results.RECORD.name)

    timed = bench.time_jobs(jobs, _bench_command(options), on_progress)
    print(timed)
    return merged(timed)


def _ladder(_: argparse.Namespace) -> bool:
    from lessons.lab import pictures

    record = results.recorded()
    if record is None or not all(key in record.ladders() for key in pictures.HEADLINES):
        raise CourseError("The record lacks a ladder. On a GPU: python -m lessons bench --record")
    path = results.RECORD.with_name("ladder.png")
    pictures.headline(record).savefig(path, dpi=130)
    print(f"Wrote {path}")
    return True


def _notebooks(options: argparse.Namespace) -> bool:
    from lessons.lab import notebooks  # needs jupytext, which the other commands do not

    for path, text in notebooks.generate(options.number).items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
        print(f"Wrote {path}")
    return True


def _shape(text: str) -> bench.Shape:
    sizes = [int(size) if size.strip().isdecimal() else 0 for size in text.split(",")]
    if len(sizes) != 3 or min(sizes) < 1:
        raise argparse.ArgumentTypeError(f"expected three positive integers, N,D,K, not {text!r}")
    return sizes[0], sizes[1], sizes[2]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m lessons", description="GPU programming with Numba.")
    commands = parser.add_subparsers(required=True, metavar="command")
    made = {}
    for name, action, nargs, purpose in [
        ("list", _list, "", "list the lessons"),
        ("start", _start, None, "write lesson N's starter, never over your work"),
        ("check", _check, "?", "grade lesson N, or all that you have started"),
        ("diff", _diff, None, "show how solution N differs from the stage before"),
        ("bench", _bench, "?", "time lesson N, or all; without a GPU, count instead"),
        ("ladder", _ladder, "", "draw the recorded assign and update ladders as one picture"),
        ("notebooks", _notebooks, "?", "regenerate the notebooks, over any edits in them"),
    ]:
        made[name] = commands.add_parser(name, help=purpose, description=purpose)
        made[name].set_defaults(action=action)
        if nargs != "":
            made[name].add_argument("number", metavar="N", type=int, nargs=nargs)
    made["check"].add_argument("--solutions", action="store_true", help="grade the solutions")
    made["bench"].add_argument("--shape", type=_shape, metavar="N,D,K", help="the size to time")
    made["bench"].add_argument("--record", action="store_true", help="save the solutions' times")
    made["bench"].add_argument("--output", type=Path, metavar="DIR", help="for plot and record")
    return parser


def main(arguments: Sequence[str]) -> int:
    """Run a command. The exit status is 1 if something graded failed, and 2 for a bad request."""
    options = _parser().parse_args(arguments)
    try:
        return 0 if options.action(options) else 1
    except CourseError as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
