"""Measures what encryption costs on the mlp workload, in alternating runs on this machine."""

import tempfile
from argparse import ArgumentParser
from statistics import median

from harness.programs import ROOT, run

from bench import flags
from bench.figures import alternate, heading, spread, verdict
from bench.runs import Shape, rates, steps_for, timed
from bench.workloads import MLP

TARGET_COST = 0.30
PLAIN = "--no_encryption"


def main(parser: ArgumentParser) -> bool:
    flags.add_rounds(parser)
    flags.add_seconds(parser)
    args = flags.parse_with_binary(parser)
    print(heading(args.rounds, f"{args.seconds:g} s"))
    with tempfile.TemporaryDirectory() as certs:
        run(ROOT / "scripts/make-certs", certs, "127.0.0.1")
        files = {"ca": "ca.crt", "cert": "tls.crt", "key": "tls.key"}
        tls = ["--tls_mutual", *(f"--tls_{flag}={certs}/{name}" for flag, name in files.items())]
        entrants = {}
        for name, own in [(PLAIN, [PLAIN]), ("the default", []), ("mutual TLS", tls)]:
            job = args.binary, MLP, Shape(1, 2, ("--tcp_only", *own))
            entrants[name] = timed(*job, steps_for(args.seconds, *job))
        results = alternate("mlp", entrants, args.rounds)
    speeds = {name: rates(runs) for name, runs in results.items()}
    costs = {name: 1 - median(own) / median(speeds[PLAIN]) for name, own in speeds.items()}
    print("\n| mlp, 1 ps + 2, over TCP | examples/s | cost |\n|---|--:|--:|")
    for name, speed in speeds.items():
        print(f"| {name} | {spread(speed)} | {costs[name]:.1%} |")
    worst = max(costs.values())
    met = worst < TARGET_COST
    print(f"\nEncryption costs up to {worst:.1%}{verdict(f'under {TARGET_COST:.0%}', met)}")
    return met
