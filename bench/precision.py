"""Compares training in bfloat16 with training in f32, in one process.

accuracy:  jobs of configs/ as they are, as means over seeds. They must be within 0.3 points.
speed:     the workloads of `bench/run speed`, in alternating runs. It has no target.

Needs Debian's dataset-fashion-mnist, and a processor that is faster in bfloat16.
"""

import json
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import mean, median

from harness.nodes import set_flags
from harness.programs import ROOT, Failure, run

from bench import flags, workloads
from bench.figures import alternate, heading, mean_percent, spread, verdict
from bench.runs import LIMIT_SECONDS, rates, steps_for, timed

JOBS = ("census", "fashion_mlp", "fashion_cnn")
PRECISIONS = ("f32", "bf16")
MAX_POINTS_APART = 0.3


def accuracy(binary: str, job: str, precision: str, seed: int) -> float:
    sets = set_flags(f"seed={seed} train.precision={precision}")
    with tempfile.TemporaryDirectory() as folder:
        command = [binary, f"--config={ROOT}/configs/{job}.json", "--model_dir", folder, *sets]
        done = run(*command, timeout=LIMIT_SECONDS)
    if precision == "bf16" and "training in bf16" not in done.stderr:
        raise Failure("this processor does not train in bf16")
    return 100 * float(json.loads(done.stdout)["eval"]["accuracy"])


def compare_accuracy(args: Namespace) -> bool:
    gaps = []
    print("| job | f32 | bf16 |\n|---|--:|--:|")
    for job in JOBS:
        runs = [
            [accuracy(args.binary, job, precision, seed) for seed in range(args.seeds)]
            for precision in PRECISIONS
        ]
        print(f"| {job} | {' | '.join(map(mean_percent, runs))} |", flush=True)
        gaps.append(abs(mean(runs[0]) - mean(runs[1])))
    is_met = max(gaps) <= MAX_POINTS_APART
    print(f"\nAt most {max(gaps):.2f} points apart{verdict(str(MAX_POINTS_APART), is_met)}")
    return is_met


def compare_speed(args: Namespace, folder: Path) -> None:
    cases = [case for case in workloads.CASES if case.endswith("-alone")]
    prepared = workloads.prepare(cases, folder)
    print(f"{heading(args.rounds, f'{args.seconds:g} s')}\n")
    print("| examples/s | f32 | bf16 | ratio |\n|---|--:|--:|--:|")
    for case in cases:
        name, shape = workloads.CASES[case]
        plain = prepared[name]
        steps = steps_for(args.seconds, args.binary, plain, shape)
        entrants = {each: timed(args.binary, plain.in_precision(each), shape, steps) for each in PRECISIONS}
        f32, bf16 = map(rates, alternate(case, entrants, args.rounds).values())
        print(f"| {name} | {spread(f32)} | {spread(bf16)} | {median(bf16) / median(f32):.2f} |", flush=True)


def main(parser: ArgumentParser) -> bool:
    flags.add_parts(parser, ["accuracy", "speed"])
    flags.add_rounds(parser)
    flags.add_seconds(parser)
    parser.add_argument("--seeds", type=int, default=5, help="default 5")
    args = flags.parse_with_binary(parser)
    if "speed" in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            compare_speed(args, Path(folder))
    return "accuracy" not in args.parts or compare_accuracy(args)
