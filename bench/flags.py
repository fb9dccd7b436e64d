"""The flags that measurements share."""

import subprocess
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Collection

from harness.programs import RELEASE, ROOT, checked_binary


def count(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) <= 600:
        raise ArgumentTypeError("must be above 0 and at most 600")
    return float(text)


def add_rounds(parser: ArgumentParser, default: int = 3) -> None:
    text = f"runs of each kind; default {default}"
    parser.add_argument("--rounds", "--runs", type=count, default=default, help=text)


def add_seconds(parser: ArgumentParser, default: float = 10) -> None:
    text = f"timed window; default {default}"
    parser.add_argument("--seconds", type=seconds, default=default, help=text)


def add_parts(parser: ArgumentParser, parts: Collection[str]) -> None:
    def part(name: str) -> str:
        if name not in parts:
            raise ArgumentTypeError(f"there is no part {name!r}; use any of {', '.join(parts)}")
        return name

    text = f"any of {', '.join(parts)}; default all"
    parser.add_argument("parts", nargs="*", type=part, default=list(parts), help=text)


def binary(path: str | None) -> str:
    """Builds it if none is named, so that a stale one is never measured."""
    if path is None:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    return checked_binary(path or str(RELEASE))


def parse_with_binary(parser: ArgumentParser, *aliases: str) -> Namespace:
    parser.add_argument("--binary", *aliases, help="default: build the release binary")
    args = parser.parse_args()
    args.binary = binary(args.binary)
    return args
