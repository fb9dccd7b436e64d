"""Compares two gradwell binaries, to show what a change does to the bits and to the speed.

bits:   three sync jobs, alone and on 2 ps + 2 workers, must each end on one weights_sha256.
speed:  the jobs and clusters of `bench/run speed`, for the same steps, in alternating runs.

The exit code is 1 if any bits differ. The speed has no target.
"""

import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import median

from harness.programs import ROOT

from bench import flags, workloads
from bench.figures import alternate, heading, spread
from bench.runs import Shape, Workload, rates, run_gradwell, steps_for, timed

PARTS, USUAL_CASES = ["bits", "speed"], ["toy", "mlp", "ctr"]
STEPS = {"census": 600, "fashion_mlp": 300, "fashion_cnn": 100}
SYNC: dict[str, object] = {"train.mode": "sync", "train.batches_per_step": 2}
# The first release wants a schedule's length.
OWN_SETTINGS: dict[str, dict[str, object]] = {"fashion_mlp": {"optimizer.schedule.decay_steps": 2295}}
SHAPES = {"alone": Shape(0, 1), "2 ps + 2 workers": Shape(2, 2)}


def bits(binaries: dict[str, str]) -> bool:
    print("| weights_sha256 | cluster | old | new | |\n|---|---|---|---|---|")
    differing = []
    for name, steps in STEPS.items():
        settings = SYNC | {"train.max_steps": steps} | OWN_SETTINGS.get(name, {})
        job = Workload(ROOT / f"configs/{name}.json", settings=settings)
        digests = set()
        for place, shape in SHAPES.items():
            runs = (run_gradwell(binary, job, shape, {}) for binary in binaries.values())
            old, new = (run.summary["weights_sha256"] for run in runs)
            outcome = "equal" if old == new else "DIFFERENT"
            print(f"| {name} | {place} | {old[:12]} | {new[:12]} | {outcome} |", flush=True)
            digests |= {old, new}
        if len(digests) > 1:
            differing.append(name)
    print(f"\nJobs whose bits DIFFER: {', '.join(differing)}.\n" if differing else "\nSame bits.\n")
    return not differing


def speed(binaries: dict[str, str], jobs: dict[str, Workload], args: Namespace) -> None:
    print(heading(args.rounds, f"{args.seconds:g} s"))
    print("\n| examples/s | old | new | new / old |\n|---|--:|--:|--:|")
    for case in args.workloads:
        name, cluster = workloads.CASES[case]
        for transport, shape in cluster.transports().items():
            # The same steps for both, since a job's first steps are not as fast as its later ones.
            steps = steps_for(args.seconds, binaries["old"], jobs[name], shape)
            entrants = {age: timed(path, jobs[name], shape, steps) for age, path in binaries.items()}
            old, new = map(rates, alternate(case + transport, entrants, args.rounds).values())
            cells = f"{spread(old)} | {spread(new)} | {median(new) / median(old):.2f}"
            print(f"| {case}{transport} | {cells} |", flush=True)


def main(parser: ArgumentParser) -> bool:
    add = parser.add_argument
    add("old", metavar="OLD_BINARY")
    add("new", metavar="NEW_BINARY", nargs="?", help="default: build the release binary")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default both")
    text = f"for speed, any of {', '.join(workloads.CASES)}; default {' '.join(USUAL_CASES)}"
    add("--workloads", nargs="+", choices=workloads.CASES, default=USUAL_CASES, metavar="W", help=text)
    flags.add_rounds(parser, 4)
    flags.add_seconds(parser, 5)
    args = parser.parse_args()
    binaries = {"old": flags.binary(args.old), "new": flags.binary(args.new)}
    with tempfile.TemporaryDirectory() as folder:
        jobs = workloads.prepare(args.workloads if "speed" in args.parts else [], Path(folder))
        is_same = "bits" not in args.parts or bits(binaries)
        if jobs:
            speed(binaries, jobs, args)
    return is_same
