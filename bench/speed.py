"""Measures gradwell beside TensorFlow and PyTorch, in alternating runs on the same cores.

Each peer first tries its settings, and races with the fastest. A cluster's targets are for plain TCP,
which is how the peers talk. The cases in bf16 run only on a processor that has it.

A run that needs the peers installs them first (about 4 GB): see bench/peers/setup.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.nodes import Cluster, logged_at
from harness.programs import ROOT, Failure, run

from bench import flags, wire, workloads
from bench.figures import CORES, alternate, heading, processor, spread
from bench.peers import spec
from bench.runs import LIMIT_SECONDS, PLAIN_TCP, Shape, run_gradwell, steps_for, timed
from bench.workloads import CASES

RUN = ROOT / "bench/run"
PARAMETER_SERVERS, ALL_REDUCE = ("tf1_ps", "tf2_ps"), ("torch_ddp", "tf2_multi_worker")
ALONE = ("torch_single",)
# For each case its peers, and the ratio to reach over the fastest of them.
RACES = {
    "toy": (PARAMETER_SERVERS, 25.0),
    "mlp": (PARAMETER_SERVERS, 2.5),
    "ctr": (PARAMETER_SERVERS, 3.0),
    "cnn": (PARAMETER_SERVERS, 1.8),
    "mlp-sync": (ALL_REDUCE, 2.0),
    "mlp-alone": (ALONE, 1.7),
    "ctr-alone": (ALONE, 2.2),
    "cnn-alone": (ALONE, 2.0),
    "mobilenet-alone": (ALONE, 1.7),
}
BF16_TARGET = 1.5
TRANSPORTS = {
    "gradwell": PLAIN_TCP,
    "gradwell, encrypted": ("--tcp_only",),
    "gradwell, shared memory": (),
}
TORCH_SETTINGS: list[list[str]] = [[], ["--compiled"]]
TENSORFLOW_SETTINGS = [*TORCH_SETTINGS, ["--no-onednn"]]
TRIAL_SECONDS = 3
OTHERS = ("accuracy", "wire")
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


def last_result(*command: object) -> dict[str, float]:
    """The line of JSON that a program prints last."""
    return dict(json.loads(run(*command, timeout=LIMIT_SECONDS).stdout.splitlines()[-1]))


def fastest_setting(title: str, peer: str, command: Sequence[object]) -> list[str]:
    def rate(setting: list[str]) -> float:
        return last_result(*command, *setting, f"--seconds={TRIAL_SECONDS}")["examples_per_second"]

    settings = TENSORFLOW_SETTINGS if peer.startswith("tf") else TORCH_SETTINGS
    trials = [(rate(setting), setting) for setting in settings]
    tried = "; ".join(f"{' '.join(setting) or 'plain'} {found:,.0f}" for found, setting in trials)
    print(f"\n{title}, trials of {peer}: {tried}", flush=True)
    return max(trials)[1]


def fma_peak(folder: Path) -> float:
    """FLOP/s of all the cores."""
    options = ["-O", "-Ctarget-cpu=native", "--edition=2024", "-o", folder / "peak"]
    run("rustc", *options, ROOT / "bench/fma_peak.rs")
    return last_result(folder / "peak")["gflops"] * 1e9 * CORES


class Bench:
    def __init__(self, args: Namespace, folder: Path) -> None:
        self.binary, self.rounds, self.seconds = args.binary, args.rounds, args.seconds
        self.parts, self.folder = args.parts, folder
        self.accuracies = list(REFERENCE_ACCURACY) if "accuracy" in self.parts else []
        self.races = [title for title in RACES if title in self.parts + self.accuracies]
        self.workloads = workloads.prepare(self.races, folder)
        if self.races:
            subprocess.run([ROOT / "bench/peers/setup"], stdout=sys.stderr, check=True)
        self.peak = fma_peak(folder)
        self.ratios: dict[str, float] = {}
        self.verdicts: list[tuple[str, float, float]] = []

    def race(self, case: str, bf16: bool = False) -> None:
        (name, cluster), (peers, target) = CASES[case], RACES[case]
        title, workload = case, self.workloads[name]
        if bf16:
            title, target, workload = f"{case} in bf16", BF16_TARGET, workload.in_precision("bf16")
        entrants = {}
        for entrant, options in ({"gradwell": ()} if peers == ALONE else TRANSPORTS).items():
            job = self.binary, workload, replace(cluster, flags=options)
            entrants[entrant] = timed(*job, steps_for(self.seconds, *job))
        for peer in peers:
            command = [RUN, "peer", peer, name, f"--workers={cluster.workers}", *["--bf16"] * bf16]
            command += fastest_setting(title, peer, command)
            entrants[peer] = partial(last_result, *command, f"--seconds={self.seconds}")
        results = alternate(title, entrants, self.rounds)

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
            shape = Shape(1, 1, ("--log_level=debug",))
            job = run_gradwell(self.binary, workloads.TOY, shape, {"train.max_steps": 1})
            first = min(logged_at(e) for e in job.events if e["message"] == "applying step 0")
            return first - job.started_at

        return [once() for _ in range(3 * self.rounds)]

    def examples_needed(self, name: str, seed: int) -> float:
        (accuracy, every), workload = REFERENCE_ACCURACY[name], self.workloads[name]
        reached: list[int] = []

        def is_enough(cluster: Cluster) -> bool:
            scores = [e for e in cluster.nodes["worker 0"].events() if "evaluated_step" in e]
            reached.extend(e["evaluated_step"] for e in scores if e["accuracy"] >= accuracy)
            return bool(reached)

        settings: dict[str, object] = {"seed": seed, "train.epochs": 20}
        settings["evaluate.every_steps"] = every
        run_gradwell(self.binary, workload, CASES[name][1], settings, is_enough)
        if not reached:
            raise Failure(f"{name} did not reach {accuracy} in 20 epochs")
        return reached[0] * spec.BATCH[name]

    def accuracy(self, name: str) -> None:
        """The peer is credited with the few examples that training without staleness needs."""
        ours = [self.examples_needed(name, seed) for seed in range(self.rounds)]
        command = [*spec.command("torch_accuracy"), name, *REFERENCE_ACCURACY[name]]
        theirs = [last_result(*command, seed)["examples"] for seed in range(self.rounds)]
        print(f"\n{name} reaches {REFERENCE_ACCURACY[name][0]} after {spread(ours)} examples,")
        print(f"and PyTorch in one process after {spread(theirs)}.", flush=True)
        ratio = self.ratios[name] * statistics.median(theirs) / statistics.median(ours)
        self.verdicts.append((f"{name}: time to accuracy", ratio, ACCURACY_SHARE * RACES[name][1]))

    def wire(self) -> None:
        ours = partial(wire.gradwell, self.binary, self.folder, self.seconds)
        entrants: dict[str, Callable[[], float]] = {
            "gradwell": partial(ours, ()),
            "gradwell --tcp_only": partial(ours, PLAIN_TCP),
            "raw TCP": partial(wire.raw_tcp, min(2.0, self.seconds)),
        }
        results = alternate("wire", entrants, self.rounds)
        print("\n| 16 MiB each way | GB/s |\n|---|--:|")
        for name, rates in results.items():
            print(f"| {name} | {spread(rates, 2)} |")
        _, over_tcp, raw = map(statistics.median, results.values())
        self.verdicts.append(("large pushes and pulls over TCP", over_tcp / raw, 0.6))

    def measure(self) -> bool:
        print(heading(self.rounds, f"{self.seconds:g} s"))
        print(f"The FMA peak is {self.peak / 1e9:.0f} GFLOP/s.")
        for title in self.races:
            self.race(title)
            if RACES[title][0] == ALONE and "avx512_bf16" in processor().get("flags", ""):
                self.race(title, bf16=True)
            if title in self.accuracies:
                self.accuracy(title)
        if "wire" in self.parts:
            self.wire()
        print("\n| measure | result | target | |\n|---|--:|--:|---|")
        for name, result, target in self.verdicts:
            met = "met" if result >= target else "MISSED"
            print(f"| {name} | {result:.2f} | {target:.3g} | {met} |")
        return all(result >= target for _, result, target in self.verdicts)


def main(parser: ArgumentParser) -> bool:
    flags.add_parts(parser, [*RACES, *OTHERS])
    flags.add_rounds(parser)
    flags.add_seconds(parser)
    args = flags.parse_with_binary(parser)
    with tempfile.TemporaryDirectory() as folder:
        return Bench(args, Path(folder)).measure()
