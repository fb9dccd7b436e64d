"""Measures what would limit a large job: many workers, a slow link, growth, and a long run.

`latency` needs root, `workers` about 20 GB of memory, `giant` 16 GB, and `long` half an hour.
"""

import json
import os
import random
import statistics
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

from harness.nodes import (
    Cluster,
    Event,
    Node,
    free_hosts,
    logged_at,
    running,
    set_flags,
)
from harness.programs import ROOT, Failure, memory, wait_until

from bench import flags, slow_link
from bench.figures import verdict
from bench.runs import LEAN_MEMORY, PLAIN_TCP, Shape, Workload, run_gradwell

CENSUS = ["--config", str(ROOT / "configs/census.json")]
ENDLESS = "train.epochs=1000000"
STEP_MS, SHARDS, TARGET_WORKERS = 200, 8, 128
WINDOW_SECONDS = 15


def everywhere(command: list[str]) -> Callable[[str], list[str]]:
    return lambda _: command


def cpu_seconds(node: Node) -> float:
    fields = Path(f"/proc/{node.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def require_alive(cluster: Cluster) -> None:
    for node in cluster.nodes.values():
        if not node.is_alive():
            raise node.failure("exited")


def window(cluster: Cluster, workers: int, seconds: float) -> tuple[float, dict[str, float]]:
    """Steps a second once all workers train, and the share of a core that each process takes."""

    def progress() -> Event:
        since = time.time()
        require_alive(cluster)
        return wait_until("progress", lambda: cluster.progress(since))

    wait_until("all workers", lambda: progress()["workers"] == workers)
    time.sleep(3)
    first = progress()
    before = {name: cpu_seconds(node) for name, node in cluster.nodes.items()}
    time.sleep(seconds)
    last = progress()
    spent = {name: cpu_seconds(node) - before[name] for name, node in cluster.nodes.items()}
    took = logged_at(last) - logged_at(first)
    return (last["step"] - first["step"]) / took, {name: spent[name] / took for name in spent}


def workers(binary: str, folder: Path) -> bool:
    print("\n| mode | workers | of ideal | a ps, µs a push | leader, µs a push | leader's core |")
    print("|---|--:|--:|--:|--:|--:|")
    met = True
    for mode, count in ((mode, count) for count in (8, 32, 128, 512) for mode in ("async", "sync")):
        hosts = free_hosts(ps=SHARDS, worker=count, coordinator=1)
        # More workers get longer steps and rarer heartbeats, so that the machine has no more to serve.
        slower = max(1, count // TARGET_WORKERS)
        step_ms = STEP_MS * slower
        sets = f"{ENDLESS} train.mode={mode} train.step_delay_ms={step_ms} train.batch_size=8"
        sets += f" timeouts.silence_secs={5 * slower**2} timeouts.read_secs={8 * slower**2}"
        command = everywhere([*(LEAN_MEMORY if slower > 1 else []), binary, *PLAIN_TCP, *CENSUS, *set_flags(sets)])
        with running(folder / f"{mode}-{count}", hosts, command) as cluster:
            steps, cores = window(cluster, count, WINDOW_SECONDS)
        pushes = steps * (count if mode == "sync" else 1)
        ideal, leader = pushes / (count * 1000 / step_ms), cores["coordinator 0"]
        ps = statistics.mean(cores[f"ps {index}"] for index in range(SHARDS))
        costs = f"{ps / pushes * 1e6:.0f} | {leader / pushes * 1e6:.0f} | {leader:.1%}"
        print(f"| {mode} | {count} | {ideal:.1%} | {costs} |", flush=True)
        if count == TARGET_WORKERS:
            met &= ideal >= 0.75 if mode == "sync" else ideal >= 0.95 and leader <= 0.02 and ps / pushes <= 40e-6
    targets = "async at 95% of ideal, with 2% of a core for the leader and 40 µs a push; sync at 75%"
    print(f"\n{TARGET_WORKERS} workers{verdict(targets, met)}")
    return met


def delayed(binary: str, folder: Path, milliseconds: int, sets: str) -> float:
    with slow_link.two_machines(milliseconds / 1000) as machines:
        hosts = {role: [f"{ip}:2222"] for role, ip in zip(("ps", "worker"), machines, strict=True)}
        job = [binary, *CENSUS, *set_flags(f"{ENDLESS} train.step_delay_ms=30 {sets}")]
        with running(folder, hosts, lambda at: machines[at.partition(":")[0]] + job) as cluster:
            return window(cluster, 1, 5)[0]


def latency(binary: str, folder: Path) -> bool:
    kinds = {"async": "train.mode=async", "sync": "train.mode=sync"}
    kinds["async without overlap"] = "train.mode=async train.overlap=false"
    print("\n| steps/s, with steps of 30 ms | no delay | 1 ms each way | 10 ms each way |")
    print("|---|--:|--:|--:|")
    met = True
    for number, (name, sets) in enumerate(kinds.items()):
        rates = [delayed(binary, folder / f"{number}-{ms}", ms, sets) for ms in (0, 1, 10)]
        print(f"| {name} | {' | '.join(f'{rate:.1f}' for rate in rates)} |", flush=True)
        met &= name != "async" or min(rates) >= 0.97 * rates[0]
    print(f"\nAsync{verdict('within 3% of no delay', met)}")
    return met


def train(binary: str, folder: Path, job: dict[str, object]) -> tuple[float, dict[str, float]]:
    """The seconds from start to exit on 1 ps + 1 worker, and each process's peak MiB."""
    (folder / "job.json").write_text(json.dumps(job))
    start, workload = time.monotonic(), Workload(folder / "job.json")
    done = run_gradwell(binary, workload, Shape(1, 1), {})
    if not done.summary["weights_sha256"]:
        raise Failure("no checkpoint was saved")
    return time.monotonic() - start, done.peak_mb


def grown(binary: str, folder: Path, rows: int, files: int, ids: int, width: int) -> list[float]:
    (folder / "rows").mkdir(parents=True)
    for file in range(files):
        numbers = range(file, rows, files)
        lines = (f"{row % 2},{random.random():.4f},{row % ids}\n" for row in numbers)
        (folder / "rows" / f"{file}.csv").write_text("label,x,id\n" + "".join(lines))
    job: dict[str, object] = {
        "data": {"train": "rows", "label": {"type": "class"}},
        "features": [{"name": "x", "type": "numeric"}, {"name": "id", "type": "identity"}],
        "model": {"hidden": [64, width]},
        "train": {"batch_size": 512},
    }
    seconds, peaks = train(binary, folder, job)
    return [seconds, sum(peaks.values())]


def growth(binary: str, folder: Path) -> bool:
    base = {"rows": 1_000_000, "files": 100, "ids": 100_000, "width": 256}
    first = grown(binary, folder / "base", **base)
    print(f"\n{base} takes {first[0]:.1f} s and {first[1]:.0f} MiB.\n")
    print("| ten times the | time | memory |\n|---|--:|--:|")
    met = True
    for key, size in base.items():
        costs = grown(binary, folder / key, **base | {key: 10 * size})
        ratios = [cost / before for cost, before in zip(costs, first, strict=True)]
        print(f"| {key} | {ratios[0]:.2f} | {ratios[1]:.2f} |", flush=True)
        met &= max(ratios) <= 11
    print(f"\nGrowth{verdict('no faster than the work, within 10%', met)}")
    return met


def giant(binary: str, folder: Path) -> bool:
    side = 27_392
    layers: list[object] = [{"name": "x", "type": "variable", "shape": [side], "init": {"uniform": 0.01}}]
    layers += [{"name": "y", "type": "dense", "units": side}]
    job: dict[str, object] = {"model": {"layers": layers, "heads": [{"target": 1}]}}
    job |= {"optimizer": {"type": "sgd"}, "train": {"max_steps": 3}}
    seconds, peaks = train(binary, folder, job)
    sizes = ", ".join(f"{name} {peak:,.0f} MiB" for name, peak in peaks.items())
    print(
        f"\nA variable of {4 * side**2 / 1e9:.2f} GB: 3 steps and a checkpoint in {seconds:.0f} s; {sizes}."
    )
    return True


def long(binary: str, folder: Path) -> bool:
    sets = f"{ENDLESS} train.mode=async train.step_delay_ms=5 checkpoint.every_secs=20"
    command = [binary, *CENSUS, *set_flags(f"{sets} evaluate.every_steps=20000")]
    with running(folder, free_hosts(ps=1, worker=2), everywhere(command)) as cluster:
        samples = []
        for _ in range(180):
            time.sleep(10)
            require_alive(cluster)
            samples.append(sum(memory(n.process, "VmRSS") for n in cluster.nodes.values()) / 2**20)
        steps = wait_until("progress", lambda: cluster.progress(time.time() - 10))["step"]
    sizes = [statistics.median(samples[first : first + 30]) for first in range(0, 180, 30)]
    met = sizes[-1] <= 1.05 * sizes[1]
    print(
        f"\nMiB of all processes in each 5 minutes of {steps} steps:",
        *(f"{size:.1f}" for size in sizes),
    )
    print(f"Memory{verdict('within 5% after the first 5 minutes', met)}")
    return met


PARTS: dict[str, Callable[[str, Path], bool]] = {
    part.__name__: part for part in (workers, latency, growth, giant, long)
}


def main(parser: ArgumentParser) -> bool:
    flags.add_parts(parser, PARTS)
    args, met = flags.parse_with_binary(parser), True
    for name in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            met &= PARTS[name](args.binary, Path(folder))
    return met
