"""Trains Fashion-MNIST in every mode on 1 ps and 4 workers, with and without one slow worker.

Prints the table of docs/performance.md and writes its plot. Needs Debian's dataset-fashion-mnist.
"""

import json
import tempfile
from argparse import ArgumentParser
from dataclasses import dataclass
from pathlib import Path

from harness.nodes import free_hosts, running, set_flags
from harness.programs import ROOT, run

from bench import flags
from bench.runs import PLAIN_TCP

MLP = ["--config", str(ROOT / "configs/fashion_mlp.json")]
WORKERS = 4
ROWS = 60_000
SLOWDOWN = 10
TRAFFIC_STEPS = 100
PATIENCE_SECS = 1800
MAX_POINTS_BELOW_SYNC = 1.5
MAX_BF16_POINTS = 0.5
MIN_BACKUP_SPEED = 0.7


Optimizer = dict[str, object]


@dataclass(frozen=True)
class Mode:
    name: str
    sets: str
    optimizer: Optimizer
    rows_per_step: int


def adam(rate: float) -> Optimizer:
    return {"type": "adam", "learning_rate": rate}


def adagrad(rate: float) -> Optimizer:
    return {"type": "adagrad", "learning_rate": rate, "initial_accumulator": 1e-5}


def sgd(rate: float) -> Optimizer:
    return {"type": "sgd", "learning_rate": rate}


def window(combine: str, local: Optimizer) -> str:
    text = json.dumps(local, separators=(",", ":"))
    sets = f"train.window={combine} train.local_optimizer={text}"
    return f"train.batch_size=64 train.local_steps=3 {sets}"


SYNC = "train.batches_per_step=4"
LANE_RATES = "train.batch_size=64 train.lane_rates=[0.4,0.3,0.2,0.1]"
MODES = (
    Mode("sync", SYNC, adam(0.001), 512),
    Mode("sync, bf16", f"{SYNC} train.wire=bf16", adam(0.001), 512),
    Mode("sync, 3 lanes and a backup", "train.batches_per_step=3", adam(0.001), 384),
    Mode("sync, rates per lane", LANE_RATES, sgd(0.5), 256),
    Mode("Hogwild", "", adam(0.001), 128),
    Mode("bounded staleness, 2", "train.max_staleness=2", adam(0.001), 128),
    Mode("DOWNPOUR", window("sum", adagrad(0.001)), adagrad(0.01), 192),
    Mode("DOWNPOUR, local SGD", window("sum", sgd(0.1)), adagrad(0.01), 192),
    Mode("AGN", window("mean", adam(0.0005)), adam(0.001), 192),
    Mode("SAGN", f"{SYNC} {window('mean', adam(0.0003))}", adam(0.003), 768),
)


@dataclass(frozen=True)
class Result:
    accuracy: float
    seconds: float
    staleness: float
    megabytes: float


def loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")


def train(binary: str, mode: Mode, epochs: int, slowdown: int) -> Result:
    steps = epochs * -(-ROWS // mode.rows_per_step)
    warmup = steps // 20
    # Without a decay, the last few batches would decide more than the mode does.
    schedule = {"type": "cosine", "warmup_steps": warmup, "decay_steps": steps - warmup}
    optimizer = {**mode.optimizer, "schedule": schedule}
    job = [*MLP, "--set", f"optimizer={json.dumps(optimizer)}"]
    job += set_flags(f"{mode.sets} train.epochs={epochs}")
    hosts = free_hosts(ps=1, worker=WORKERS)

    def command(address: str) -> list[str]:
        own = slowdown if address == hosts["worker"][1] else 1
        return [binary, *PLAIN_TCP, *job, "--slowdown", str(own)]

    before = loopback_bytes()
    with tempfile.TemporaryDirectory() as folder, running(Path(folder), hosts, command) as cluster:
        cluster.wait(PATIENCE_SECS)
        summary = cluster.summary()
    return Result(
        100 * summary["eval"]["accuracy"],
        summary["rows_trained"] / summary["examples_per_second"],
        summary["mean_staleness"],
        (loopback_bytes() - before) / 1e6,
    )


def print_traffic_without_ps(binary: str) -> None:
    print("\n| workers, no ps | MB that each sends in a step |\n|--:|--:|")
    for workers in (2, 4, 8):
        job = [*MLP, "--set", f"train.max_steps={TRAFFIC_STEPS}", "--ps=0", f"--workers={workers}"]
        before = loopback_bytes()
        with tempfile.TemporaryDirectory() as folder:
            run(binary, "launch", *PLAIN_TCP, *job, "--model_dir", folder, timeout=PATIENCE_SECS)
        sent = (loopback_bytes() - before) / 1e6
        print(f"| {workers} | {sent / workers / TRAFFIC_STEPS:.1f} |")


def plot(results: dict[str, tuple[Result, Result]]) -> str:
    left, width, row = 190, 400, 38
    longest = max(result.seconds for pair in results.values() for result in pair)
    colours = ("#2a6fb0", "#e08a2e")
    parts = [
        f'<text x="{left}" y="20" fill="{colours[0]}">■ 4 equal workers</text>',
        f'<text x="{left + 140}" y="20" fill="{colours[1]}">■ one of them 10 times slower</text>',
    ]
    for number, (name, pair) in enumerate(results.items()):
        top = 36 + number * row
        parts.append(f'<text x="{left - 8}" y="{top + 19}" text-anchor="end">{name}</text>')
        for y, result, colour in zip((top, top + 15), pair, colours, strict=True):
            length = round(width * result.seconds / longest)
            label = f"{result.seconds:.1f} s, {result.accuracy:.1f}%"
            parts.append(f'<rect x="{left}" y="{y}" width="{length}" height="13" fill="{colour}"/>')
            parts.append(f'<text x="{left + length + 6}" y="{y + 11}">{label}</text>')
    size = f'width="{left + width + 110}" height="{44 + len(results) * row}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def misses(results: dict[str, tuple[Result, Result]]) -> list[str]:
    sync = results["sync"][0].accuracy
    found = [
        f"{name} is {sync - result.accuracy:.2f} points below sync"
        for name, pair in results.items()
        for result in pair
        if sync - result.accuracy > MAX_POINTS_BELOW_SYNC
    ]
    if abs(results["sync, bf16"][0].accuracy - sync) > MAX_BF16_POINTS:
        found.append("bf16 moves the accuracy by more than half a point")
    even, uneven = results["sync, 3 lanes and a backup"]
    if even.seconds / uneven.seconds < MIN_BACKUP_SPEED:
        found.append(f"backups keep only {even.seconds / uneven.seconds:.0%} of the speed")
    return found


def main(parser: ArgumentParser) -> bool:
    parser.add_argument("--epochs", type=flags.count, default=5, help="default 5")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/modes.svg", help="where it goes")
    args = flags.parse_with_binary(parser)
    binary = args.binary
    print("| mode | accuracy | s | staleness | GB sent | one slow: accuracy | s | staleness |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    results = {}
    for mode in MODES:
        even, uneven = (train(binary, mode, args.epochs, slowdown) for slowdown in (1, SLOWDOWN))
        results[mode.name] = (even, uneven)
        first, second = (
            f"{r.accuracy:.2f}% | {r.seconds:.1f} | {r.staleness:.1f}" for r in (even, uneven)
        )
        print(f"| {mode.name} | {first} | {even.megabytes / 1e3:.1f} | {second} |", flush=True)
    print_traffic_without_ps(binary)
    args.plot.write_text(plot(results))
    for miss in misses(results):
        print(f"missed: {miss}")
    return not misses(results)
