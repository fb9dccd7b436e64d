"""Taking figures on a noisy machine, and printing them."""

import os
import statistics
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
CORES = len(os.sched_getaffinity(0))


def alternate(title: str, entrants: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    results: dict[str, list[T]] = {name: [] for name in entrants}
    names = list(entrants)
    for number in range(rounds):
        # Rotating the order spreads any drift of the machine over all of them.
        for name in names[number % len(names) :] + names[: number % len(names)]:
            print(f"{title}, round {number + 1}: {name}", file=sys.stderr)
            results[name].append(entrants[name]())
    return results


def spread(values: list[float], digits: int = 0) -> str:
    low, middle, high = (f"{each(values):,.{digits}f}" for each in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


def mean_percent(values: list[float]) -> str:
    return f"{statistics.mean(values):.2f}% ({min(values):.1f} to {max(values):.1f})"


def verdict(target: str, met: bool) -> str:
    return f" (target: {target}, {'met' if met else 'MISSED'})"


def processor() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def heading(rounds: int, length: str) -> str:
    cpu = processor()
    name = cpu.get("model name", os.uname().machine)
    # A virtual machine's name often leaves the generation out.
    kind = [f"{key} {cpu[key]}" for key in ("cpu family", "model") if key in cpu]
    kind += sorted({"avx2", "avx512f", "avx512_bf16"} & set(cpu.get("flags", "").split()))
    return f"{CORES} cores of {name} ({', '.join(kind)}). Medians (and ranges) of {rounds} runs of {length}."
