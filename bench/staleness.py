"""Compares the accuracy of async training with that of sync, on configs/fashion_mlp.json as it is.

Each figure is a mean over seeds, on one ps. A slow link switches overlap on, which makes a gradient
twice as stale. Needs Debian's dataset-fashion-mnist, and root for the slow link.
"""

import tempfile
from argparse import ArgumentParser
from contextlib import ExitStack
from pathlib import Path
from statistics import mean

from harness.nodes import free_hosts, running, set_flags
from harness.programs import ROOT

from bench import flags, slow_link
from bench.figures import mean_percent, verdict
from bench.runs import LIMIT_SECONDS

# The settings, and the delay each way in seconds.
KINDS = {
    "sync": ("train.mode=sync", 0.0),
    "async": ("", 0.0),
    "async with overlap": ("train.overlap=true", 0.0),
    "async, 1 ms each way": ("", 0.001),
}
MAX_POINTS_BELOW_SYNC = 0.5


def accuracy(binary: str, workers: int, sets: str, delay: float) -> float:
    job = [binary, f"--config={ROOT}/configs/fashion_mlp.json", *set_flags(sets)]
    with ExitStack() as held:
        hosts, machines = free_hosts(ps=1, worker=workers), {}
        if delay:
            machines = held.enter_context(slow_link.two_machines(delay))
            here, there = machines
            hosts = {"ps": [f"{here}:2222"], "worker": [f"{there}:{2222 + n}" for n in range(workers)]}

        def command(address: str) -> list[str]:
            return machines.get(address.partition(":")[0], []) + job

        folder = Path(held.enter_context(tempfile.TemporaryDirectory()))
        cluster = held.enter_context(running(folder, hosts, command))
        cluster.wait(LIMIT_SECONDS)
        return 100 * float(cluster.summary()["eval"]["accuracy"])


def main(parser: ArgumentParser) -> bool:
    parser.add_argument("--seeds", type=flags.count, default=5, help="default 5")
    args, met = flags.parse_with_binary(parser), True
    print(f"| workers | {' | '.join(KINDS)} |\n|--:|{'--:|' * len(KINDS)}")
    for workers in (2, 4):
        runs = [
            [accuracy(args.binary, workers, f"seed={seed} {sets}", delay) for seed in range(args.seeds)]
            for sets, delay in KINDS.values()
        ]
        print(f"| {workers} | {' | '.join(map(mean_percent, runs))} |", flush=True)
        met &= min(map(mean, runs)) >= mean(runs[0]) - MAX_POINTS_BELOW_SYNC
    print(f"\nAsync{verdict('within half a point of sync', met)}")
    return met
