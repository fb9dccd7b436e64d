"""Measures gradwell beside TensorFlow and PyTorch, in alternating runs on the same cores.

Results go to stdout as Markdown, and progress to stderr. The exit code is 1 if a target is missed,
and 2 if a run fails. The first run installs the peers (about 4 GB): see scripts/peers/setup.
"""

import argparse
import os
import random
import signal
import statistics
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

import runs
import wire
from nodes import ROOT
from runs import CORES, PEERS, RunFailed, Shape, Workload, last_result, run_gradwell

T = TypeVar("T")
PEERS_HOME = Path(os.environ.get("GRADWELL_PEERS_HOME", f"{tempfile.gettempdir()}/gradwell-peers"))
PARAMETER_SERVERS, ALL_REDUCE = ("tf1_ps", "tf2_ps"), ("torch_ddp", "tf2_multi_worker")
# Each has a workload, a cluster, its peers, and the ratio to reach over the fastest of them.
RACES = {
    "toy": ("toy", Shape(1, 1), PARAMETER_SERVERS, 25.0),
    "mlp": ("mlp", Shape(1, 2), PARAMETER_SERVERS, 3.0),
    "ctr": ("ctr", Shape(1, 2), PARAMETER_SERVERS, 4.0),
    "cnn": ("cnn", Shape(1, 2), PARAMETER_SERVERS, 2.0),
    "mlp-sync": ("mlp", Shape(0, 2), ALL_REDUCE, 2.0),
} | {
    f"{name}-alone": (name, Shape(0, 1), ("torch_single",), 1.7)
    for name in ("mlp", "ctr", "cnn", "mobilenet")
}
OTHERS = ("accuracy", "wire", "parse")
# The multiply-adds of one example's forward pass, and those of its first layer, whose input needs
# no gradient. Convolutions count in their direct form.
MULTIPLY_ADDS = {
    "toy": (0, 0),
    "mlp": (535_040, 401_408),
    "ctr": (142_720, 0),
    "cnn": (4_241_152, 225_792),
    "mobilenet": (55_000_000, 1_990_656),
}
# The test accuracy to reach, and a quarter of an epoch in steps.
REFERENCE_ACCURACY = {"mlp": (0.87, 117), "cnn": (0.90, 234)}
ACCURACY_SHARE = 0.8


def workloads(folder: Path) -> dict[str, Workload]:
    """Writes the files that gradwell reads where the peers have their data in memory."""
    rows = folder / "ctr.csv"
    python = PEERS_HOME / "torch/bin/python"
    subprocess.run([python, "-B", PEERS / "make_ctr.py", "262144", rows], check=True)
    images, count = folder / "random-images-idx4-ubyte", 1280
    header = struct.pack(">HBB4I", 0, 8, 4, count, 96, 96, 3)
    images.write_bytes(header + random.randbytes(count * 96 * 96 * 3))
    labels = struct.pack(">HBBI", 0, 8, 1, count) + bytes(row % 10 for row in range(count))
    (folder / "random-labels-idx1-ubyte").write_bytes(labels)
    mobilenet = {"data.train": images, "data.eval": "null", "train.batch_size": 32}
    mobilenet |= {"model": '{"preset": "mobilenet_v2", "dropout": 0.2}'}
    cnn, steady = ROOT / "configs/fashion_cnn.json", runs.MLP.settings
    return {
        # The peers do not print the toy's values either.
        "toy": Workload(ROOT / "configs/toy.json", 1, 10_000, {"log.watch_every_steps": 10**9}),
        "mlp": runs.MLP,
        "ctr": Workload(ROOT / "configs/ctr.json", 512, 200, {"data.train": rows}),
        "cnn": Workload(cnn, 64, 100, steady),
        "mobilenet": Workload(cnn, 32, 8, steady | mobilenet),
    }


def fma_peak(folder: Path) -> float:
    """FLOP/s of all the cores."""
    flags = ["-O", "-Ctarget-cpu=native", "--edition=2024", "-o", str(folder / "peak")]
    subprocess.run(["rustc", *flags, ROOT / "scripts/fma_peak.rs"], check=True)
    return float(last_result(folder / "peak")["gflops"]) * 1e9 * CORES


def spread(values: list[float], digits: int = 0) -> str:
    low, middle, high = (f"{each(values):,.{digits}f}" for each in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


class Bench:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.binary, self.rounds, self.seconds = args.binary, args.rounds, args.seconds
        self.folder, self.workloads, self.peak = folder, workloads(folder), fma_peak(folder)
        self.ratios: dict[str, float] = {}
        self.verdicts: list[tuple[str, float, float]] = []

    def alternate(self, title: str, entrants: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
        results: dict[str, list[T]] = {name: [] for name in entrants}
        names = list(entrants)
        for number in range(self.rounds):
            # Rotating the order spreads any drift of the machine over all of them.
            for name in names[number % len(names) :] + names[: number % len(names)]:
                print(f"{title}, round {number + 1}: {name}", file=sys.stderr)
                results[name].append(entrants[name]())
        return results

    def gradwell(self, workload: Workload, shape: Shape) -> Callable[[], dict[str, float]]:
        timed = runs.timed(self.binary, workload, shape, self.seconds)

        def run() -> dict[str, float]:
            result = timed()
            rate = result.summary["examples_per_second"]
            return {"examples_per_second": rate, "peak_rss_mb": sum(result.peak_mb.values())}

        return run

    def race(self, title: str) -> None:
        name, shape, peers, target = RACES[title]
        entrants = {"gradwell": self.gradwell(self.workloads[name], shape)}
        if shape.ps + shape.workers > 1:
            over_tcp = Shape(shape.ps, shape.workers, ("--tcp_only",))
            entrants["gradwell --tcp_only"] = self.gradwell(self.workloads[name], over_tcp)
        for peer in peers:
            options = [f"--workers={shape.workers}", f"--seconds={self.seconds}"]
            entrants[peer] = partial(last_result, PEERS / "run", peer, name, *options)
        results = self.alternate(title, entrants)

        def column(entrant: str, key: str = "examples_per_second") -> list[float]:
            return [result[key] for result in results[entrant]]

        def best(pick: Callable[[list[float]], float], key: str = "examples_per_second") -> float:
            return pick([statistics.median(column(peer, key)) for peer in peers])

        forward, first_layer = MULTIPLY_ADDS[name]
        print(f"\n| {title} | examples/s | to the faster peer | of FMA peak | MiB |")
        print("|---|--:|--:|--:|--:|")
        for entrant in results:
            rate = statistics.median(column(entrant))
            share = rate * 2 * (3 * forward - first_layer) / self.peak
            memory = statistics.median(column(entrant, "peak_rss_mb"))
            cells = [spread(column(entrant)), f"{rate / best(max):.2f}", f"{share:.0%}"]
            print(f"| {entrant} | {' | '.join(cells)} | {memory:,.0f} |", flush=True)
        self.ratios[title] = statistics.median(column("gradwell")) / best(max)
        self.verdicts.append((title, self.ratios[title], target))
        if title == "toy":
            ours, theirs = self.first_steps(), best(min, "seconds_to_first_step")
            print(f"\nFirst step after {spread(ours, 3)} s; the better peer's after {theirs} s.")
            self.verdicts.append(("toy: first step", theirs / statistics.median(ours), 50))
            memory = statistics.median(column("gradwell", "peak_rss_mb"))
            self.verdicts.append(("toy: memory", best(min, "peak_rss_mb") / memory, 20))

    def first_steps(self) -> list[float]:
        def once() -> float:
            shape, toy = Shape(1, 1, ("--log_level=debug",)), self.workloads["toy"]
            events = run_gradwell(self.binary, toy, shape, {"train.max_steps": 1}).events
            return min(float(e["after"]) for e in events if e["message"] == "applying step 0")

        return [once() for _ in range(3 * self.rounds)]

    def examples_needed(self, name: str, seed: int) -> float:
        (accuracy, every), workload = REFERENCE_ACCURACY[name], self.workloads[name]
        reached: list[int] = []

        def is_enough(log: Path) -> bool:
            scores = [event for event in runs.json_lines(log) if "evaluated_step" in event]
            reached.extend(e["evaluated_step"] for e in scores if e["accuracy"] >= accuracy)
            return bool(reached)

        settings: dict[str, object] = {"seed": seed, "train.epochs": 20}
        settings["evaluate.every_steps"] = every
        run_gradwell(self.binary, workload, RACES[name][1], settings, is_enough)
        if not reached:
            raise RunFailed(f"{name} did not reach {accuracy} in 20 epochs")
        return reached[0] * workload.batch_size

    def accuracy(self, name: str) -> None:
        """The peer is credited with the few examples that training without staleness needs."""
        ours = [self.examples_needed(name, seed) for seed in range(self.rounds)]
        command = [PEERS / "accuracy", name, *REFERENCE_ACCURACY[name]]
        theirs = [last_result(*command, seed)["examples"] for seed in range(self.rounds)]
        print(f"\n{name} reaches {REFERENCE_ACCURACY[name][0]} after {spread(ours)} examples,")
        print(f"and PyTorch in one process after {spread(theirs)}.", flush=True)
        ratio = self.ratios[name] * statistics.median(theirs) / statistics.median(ours)
        self.verdicts.append((f"{name}: time to accuracy", ratio, ACCURACY_SHARE * RACES[name][3]))

    def wire(self) -> None:
        ours = partial(wire.gradwell, self.binary, self.folder, self.seconds)
        entrants: dict[str, Callable[[], float]] = {
            "gradwell": partial(ours, ()),
            "gradwell --tcp_only": partial(ours, ("--tcp_only",)),
            "raw TCP": partial(wire.raw_tcp, min(2.0, self.seconds)),
        }
        results = self.alternate("wire", entrants)
        print("\n| 16 MiB each way | GB/s |\n|---|--:|")
        for name, rates in results.items():
            print(f"| {name} | {spread(rates, 2)} |")
        _, over_tcp, raw = map(statistics.median, results.values())
        self.verdicts.append(("large pushes and pulls over TCP", over_tcp / raw, 0.6))

    def parse(self) -> None:
        command = [ROOT / "scripts/bench-parse", "--binary", self.binary]
        rates = [last_result(*command)["mb_per_second"] for _ in range(self.rounds)]
        print(f"\nCriteo-shaped text: {spread(rates)} MB/s on one core.")
        self.verdicts.append(("parsing and encoding, MB/s", statistics.median(rates), 200))

    def run(self, parts: list[str]) -> bool:
        print(
            f"{CORES} cores of {runs.cpu_name()}, whose FMA peak is {self.peak / 1e9:.0f} GFLOP/s."
        )
        print(f"Medians (and ranges) of {self.rounds} runs of {self.seconds:g} s.")
        for title in RACES:
            needs_accuracy = "accuracy" in parts and title in REFERENCE_ACCURACY
            if title in parts or needs_accuracy:
                self.race(title)
            if needs_accuracy:
                self.accuracy(title)
        for part, measure in [("wire", self.wire), ("parse", self.parse)]:
            if part in parts:
                measure()
        print("\n| measure | result | target | |\n|---|--:|--:|---|")
        for name, result, target in self.verdicts:
            met = "met" if result >= target else "MISSED"
            print(f"| {name} | {result:.2f} | {target:.3g} | {met} |")
        return all(result >= target for _, result, target in self.verdicts)


def parse_args() -> argparse.Namespace:
    parser, parts = argparse.ArgumentParser("scripts/bench", description=__doc__), [*RACES, *OTHERS]
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default all")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each trainer; default 3")
    parser.add_argument("--seconds", type=float, default=10.0, help="timed window; default 10")
    parser.add_argument("--binary", type=Path, help="default: build the release binary")
    args = parser.parse_args()
    for name in set(args.parts) - set(parts):
        parser.error(f"there is no part {name!r}; use any of {', '.join(parts)}")
    if args.rounds < 1 or not 0 < args.seconds <= 600:
        parser.error("--rounds must be at least 1, and --seconds above 0 and at most 600")
    args.parts = args.parts or parts
    return args


def main() -> int:
    args = parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        args.binary = args.binary.resolve() if args.binary else runs.build()
        subprocess.run([PEERS / "setup"], stdout=sys.stderr, check=True)
        with tempfile.TemporaryDirectory() as folder:
            return 0 if Bench(args, Path(folder)).run(args.parts) else 1
    except (RunFailed, OSError, subprocess.CalledProcessError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
