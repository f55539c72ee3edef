"""`python -m flashkm_numba demo` and `python -m flashkm_numba doctor`."""

import argparse
import sys
from pathlib import Path

from flashkm_numba.demo import demo
from flashkm_numba.doctor import doctor


def main(arguments: list[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    parser = argparse.ArgumentParser(prog="python -m flashkm_numba")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say whether the GPU is usable, and if not, what to install")
    show = commands.add_parser("demo", help="reduce a photo to a few colors")
    show.add_argument("photo", nargs="?", type=Path, help="default: a sample photo")
    show.add_argument("--colors", type=int, default=16)
    show.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU if it is usable")
    show.add_argument("--output", type=Path, default=Path("flashkm_demo.png"))
    options = parser.parse_args(arguments)
    if options.command == "doctor":
        doctor()
        return 0
    try:
        demo(options.photo, options.colors, options.device, options.output)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
