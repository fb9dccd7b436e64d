"""Measures what monitoring costs in CPU time on the mlp workload, with 1 ps and 2 workers.

Runs alternate between --no_monitoring and the default with someone watching: every second, the
page's data and every /metrics are fetched. Two figures come out. The time of the monitoring
threads is exact, but leaves out the bookkeeping in the training loop. The difference between the
runs has the machine's noise in it. Both must meet the target.
"""

import contextlib
import time
from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from statistics import median

from harness.nodes import Cluster, Node

from bench import flags
from bench.calls import call
from bench.figures import alternate, heading, spread, verdict
from bench.runs import Shape, Workload, children_seconds, run_gradwell
from bench.workloads import MLP

TARGET = 0.02
POLL_SECONDS = 0.02


def read_monitor_threads(pid: int, seconds: dict[str, float]) -> None:
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            if (task / "comm").read_text().startswith("monitor-"):
                seconds[task.name] = int((task / "schedstat").read_text().split()[0]) / 1e9


def look(node: Node) -> None:
    for event in node.events():
        for field, path in ("page", "page.json"), ("http", "metrics"):
            if field in event:
                call(f"http://{event[field]}/{path}")


def cpu_seconds(binary: str, steps: int, *options: str) -> tuple[float, float]:
    """Of the whole job, and of its monitoring threads."""
    before, next_look = children_seconds(), time.monotonic()
    threads: dict[str, float] = {}

    def watch(cluster: Cluster) -> bool:
        nonlocal next_look
        is_due = time.monotonic() >= next_look
        next_look += is_due
        for node in filter(Node.is_alive, cluster.nodes.values()):
            read_monitor_threads(node.process.pid, threads)
            if is_due:
                look(node)
        return False

    job, shape = Workload(MLP.config), Shape(1, 2, options)
    run_gradwell(binary, job, shape, {"train.max_steps": steps}, watch, POLL_SECONDS)
    return children_seconds() - before, sum(threads.values())


def main(parser: ArgumentParser) -> bool:
    flags.add_rounds(parser)
    parser.add_argument("--steps", type=flags.count, default=2000, help="of a run; default 2000")
    args = flags.parse_with_binary(parser)
    watched = partial(cpu_seconds, args.binary, args.steps)
    entrants = {"watched": watched, "--no_monitoring": partial(watched, "--no_monitoring")}
    results = alternate("mlp", entrants, args.rounds)
    print(heading(args.rounds, f"{args.steps} steps"))
    totals = {name: [total for total, _ in runs] for name, runs in results.items()}
    for name, own in totals.items():
        print(f"- {name}: {spread(own, 2)} CPU seconds")
    on, off = map(median, totals.values())
    costs = {
        "monitoring threads": median(threads / total for total, threads in results["watched"]),
        "difference between the runs": on / off - 1,
    }
    for name, cost in costs.items():
        print(f"- {name}: {cost:.2%}{verdict(f'under {TARGET:.0%}', cost < TARGET)}")
    return max(costs.values()) < TARGET
