"""Trains embedding tables with many distinct ids on 4 ps, and holds the figures against targets.

Eight tables of width 16 with Adagrad share the ids. The first pass over the data stores every id,
and the second meets each again in another order. Needs numpy, Linux, and about 200 bytes of memory
and 500 bytes of disk for each id.

memory: a checkpoint follows the second pass while training goes on. Then every process is killed,
and 3 ps load the checkpoint and save it again.

deltas: a whole checkpoint follows the first pass. The job is resumed from it, and saves after each
hundredth of the second pass, until its chain has been folded. Then it is resumed from its longest chain.
"""

import json
import subprocess
import tempfile
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
from harness.nodes import Cluster, Node, free_hosts, logged_at, running, set_flags
from harness.programs import POLL_SECS, Failure, memory, wait_until

from bench import flags

TABLES = 8
DIM = 16
RAW_BYTES_PER_ID = 2 * DIM * 4
BATCH_ROWS = 1000
PASSES = 2
FEW_IDS = 1_000_000
DIGITS = 10
CHUNK_ROWS = 1 << 18
PREDICTED_ROWS = 20_000
PATIENCE_SECS = 900.0
MB = 1e6
DELTAS = 60


def as_csv(ids: np.ndarray) -> bytes:
    """Rows of ids, padded to one width by a leading 1, and a label."""
    text = np.full((len(ids), TABLES * (DIGITS + 1) + 2), ord(","), np.uint8)
    rest = ids.astype(np.uint32) + np.uint32(10 ** (DIGITS - 1))
    for digit in reversed(range(DIGITS)):
        rest, last = np.divmod(rest, np.uint32(10))
        text[:, digit : -2 : DIGITS + 1] = last + ord("0")
    text[:, -2] = ids[:, 0] % 2 + ord("0")
    text[:, -1] = ord("\n")
    return text.tobytes()


def write_job(folder: Path, rows: int, ids: int) -> None:
    folder.mkdir()
    columns = [f"c{table}" for table in range(TABLES)]
    header = ",".join([*columns, "label\n"]).encode()
    rng, each = np.random.default_rng(1), ids // TABLES
    for number in range(PASSES):
        cells = np.stack([rng.permutation(rows).astype(np.uint32) % each for _ in columns], axis=1)
        with (folder / f"pass-{number}.csv").open("wb") as file:
            file.write(header)
            for start in range(0, rows, CHUNK_ROWS):
                file.write(as_csv(cells[start : start + CHUNK_ROWS]))
    # One id in eleven is unknown.
    new = rng.integers(each * 11 // 10, size=(PREDICTED_ROWS, TABLES))
    (folder / "new.csv").write_bytes(header + as_csv(new))
    job = {
        "data": {"train": "pass-*.csv", "label": {"type": "class"}},
        "features": [{"name": column, "type": "identity"} for column in columns],
        "model": {"preset": "mlp", "hidden": [16], "embedding_dim": DIM},
        "optimizer": {"type": "adagrad"},
        "train": {"mode": "async", "epochs": 1000, "batch_size": BATCH_ROWS, "shuffle": False},
        "checkpoint": {"every_secs": 3600, "every_steps": PASSES * rows // BATCH_ROWS, "keep": 1},
    }
    (folder / "job.json").write_text(json.dumps(job))


def memory_of(cluster: Cluster, role: str, field: str) -> list[int]:
    return [memory(node.process, field) for node in cluster.nodes.values() if node.role == role]


@contextmanager
def training(binary: str, data: Path, place: Path, ps: int, sets: str) -> Iterator[Cluster]:
    hosts = free_hosts(ps=ps, worker=2)
    command = [binary, "--config", str(data / "job.json"), *set_flags(sets)]

    def with_logs(address: str) -> list[str]:
        return command + (["--log_level", "debug"] if address == hosts["ps"][0] else [])

    with running(place, hosts, with_logs, data / "model") as cluster:
        yield cluster


class Log:
    """The times of the lines that a process logs with a certain start."""

    def __init__(self, node: Node, start: str) -> None:
        self.node, self.start, self.read = node, start, 0
        self.times: list[float] = []

    def wait_for(self, count: int) -> list[float]:
        def look() -> bool:
            is_alive, events = self.node.is_alive(), self.node.events()
            fresh, self.read = events[self.read :], len(events)
            self.times += [logged_at(e) for e in fresh if e["message"].startswith(self.start)]
            if len(self.times) < count and not is_alive:
                raise Failure(f"{self.node.name} ended: {events[-1]['message']}")
            return len(self.times) >= count

        wait_until(f"{self.node.name} to log {self.start!r}", look, PATIENCE_SECS)
        return self.times


@dataclass
class Figures:
    rows_per_second: list[float]  # Of each pass.
    overall_speed: float
    ps_bytes: int
    ps_peak_bytes: int
    worker_peak_bytes: int
    pause_secs: float
    save_secs: float


def train_and_kill(binary: str, data: Path, rows: int) -> Figures:
    steps = rows // BATCH_ROWS
    cut = PASSES * steps
    with training(binary, data, data / "four", 4, "") as cluster:
        applied = Log(cluster.nodes["ps 0"], "applying step")
        applied.wait_for(cut - steps // 4)
        ps_bytes = sum(memory_of(cluster, "ps", "VmRSS"))
        saved = Log(cluster.nodes["worker 0"], "saved checkpoint").wait_for(1)[0]
        times = applied.wait_for(cut + 1)
        # The next checkpoint's step must wait for this one, however short its pause.
        during = times[cut - 1 : 2 * cut]
        ends = [times[0], *times[steps - 1 : cut : steps]]
        return Figures(
            rows_per_second=[rows / (end - start) for start, end in pairwise(ends)],
            overall_speed=PASSES * rows / (ends[-1] - ends[0]),
            ps_bytes=ps_bytes,
            ps_peak_bytes=sum(memory_of(cluster, "ps", "VmHWM")),
            worker_peak_bytes=max(memory_of(cluster, "worker", "VmHWM")),
            pause_secs=max(later - earlier for earlier, later in pairwise(during)),
            save_secs=saved - times[cut - 1],
        )


def manifests(data: Path) -> dict[Path, dict[str, Any]]:
    """Oldest first."""
    paths = sorted(data.glob("model/checkpoints/*/manifest.json"))
    return {path: json.loads(path.read_text()) for path in paths}


def shard_sizes(data: Path) -> tuple[list[int], int]:
    """The bytes that the shards of each index wrote of the last checkpoint, and its step."""
    manifest = manifests(data).popitem()[1]
    sizes: Counter[str] = Counter()
    for part in manifest["parts"]:
        sizes[Path(part["file"]).name.split("-part-")[0]] += part["size"]
    return list(sizes.values()), sum(end - start for start, end in manifest["ledger"])


def predict(binary: str, data: Path) -> tuple[bytes, int, float]:
    """The predictions, the peak memory and the seconds."""
    command = [binary, "predict", "--model_dir", str(data / "model"), str(data / "new.csv")]
    output, peak, start = data / "predictions.csv", 0, time.monotonic()
    with output.open("wb") as file:
        process = subprocess.Popen(command, stdout=file, env={"TMPDIR": str(data)})
        while process.poll() is None:
            peak = max(peak, memory(process, "VmHWM"))
            time.sleep(POLL_SECS)
    if process.returncode != 0:
        raise Failure(f"predict exited with {process.returncode}")
    return output.read_bytes(), peak, time.monotonic() - start


def resume_on_three(binary: str, data: Path, step: int) -> float:
    """At rate 0 a step changes no weight, and with another rate the 3 ps save all that they loaded."""
    start, sets = time.time(), f"optimizer.learning_rate=0 train.max_steps={step + 1}"
    with training(binary, data, data / "three", 3, sets) as cluster:
        loaded = Log(cluster.nodes["ps 0"], "applying step").wait_for(1)[0]
        Log(cluster.nodes["worker 0"], "saved checkpoint").wait_for(1)
        return loaded - start


def report(holds: bool, text: str) -> bool:
    print(f"{'holds ' if holds else 'MISSED'}  {text}", flush=True)
    return holds


def measure_memory(binary: str, folder: Path, rows: int) -> bool:
    ids, few, many = rows * TABLES, folder / "few", folder / "many"
    write_job(few, rows, FEW_IDS)
    small = train_and_kill(binary, few, rows)
    for file in few.glob("pass-*.csv"):
        file.unlink()
    write_job(many, rows, ids)
    big = train_and_kill(binary, many, rows)
    sizes, step = shard_sizes(many)
    raw, spread = ids * RAW_BYTES_PER_ID, max(sizes) / min(sizes) - 1
    per_id = (big.ps_bytes - small.ps_bytes) / (ids - FEW_IDS)
    speed, peak = big.overall_speed / small.overall_speed, big.ps_peak_bytes / big.ps_bytes
    for count, figures in [(FEW_IDS, small), (ids, big)]:
        first, second = figures.rows_per_second
        print(f"{count:,} ids: {first:,.0f} rows/s in the first pass, {second:,.0f} in the second")
    results = [
        report(sum(sizes) > raw, f"the checkpoint has {sum(sizes) / MB:,.0f} MB"),
        report(
            big.ps_bytes <= 1.4 * raw,
            f"4 ps hold {big.ps_bytes / MB:,.0f} MB, {big.ps_bytes / raw:.2f} times the raw "
            f"weights and state (at most 1.4); each further id took {per_id:.0f} bytes",
        ),
        report(spread <= 0.05, f"the shards differ by {spread:.2%} (at most 5%)"),
        report(speed >= 0.6, f"the speed is {speed:.0%} of that with few ids (at least 60%)"),
        report(
            big.pause_secs < 1,
            f"a checkpoint of {big.save_secs:.1f} s paused training for {big.pause_secs:.2f} s "
            "at most (under 1)",
        ),
        report(peak < 2, f"it took the ps to {peak:.2f} times their memory (under 2)"),
        report(
            big.worker_peak_bytes < 500 * MB,
            f"the largest worker peaked at {big.worker_peak_bytes / MB:.0f} MB (under 500)",
        ),
    ]
    before, predict_bytes, predict_secs = predict(binary, many)
    load_secs = resume_on_three(binary, many, step)
    is_same = len(shard_sizes(many)[0]) == 3 and predict(binary, many)[0] == before
    results += [
        report(
            predict_bytes < 500 * MB,
            f"predict took {predict_secs:.1f} s, and {predict_bytes / MB:.0f} MB (under 500)",
        ),
        report(
            is_same and len(set(before.splitlines())) > PREDICTED_ROWS // 10,
            f"killed, it resumed on 3 ps in {load_secs:.1f} s; the predictions must be the same",
        ),
    ]
    return all(results)


def save_times(cluster: Cluster, cuts: list[int]) -> list[float]:
    """The seconds of the checkpoints after so many steps of this run, each from when it could begin."""
    saved = Log(cluster.nodes["worker 0"], "saved checkpoint").wait_for(len(cuts))
    applied = Log(cluster.nodes["ps 0"], "applying step").wait_for(cuts[-1])
    return [
        end - max(applied[cut - 1], before)
        for cut, before, end in zip(cuts, [0, *saved], saved, strict=False)
    ]


def restore(cluster: Cluster) -> tuple[float, int]:
    """The seconds that the ps take to load, and the bytes that they have read from files by then."""
    start = Log(cluster.nodes["worker 0"], "resuming from").wait_for(1)[0]
    shards = [node for node in cluster.nodes.values() if node.role == "ps"]
    end = max(Log(node, "hosting shard").wait_for(1)[0] for node in shards)
    counters = [Path(f"/proc/{node.process.pid}/io").read_text().split() for node in shards]
    return end - start, sum(int(words[words.index("rchar:") + 1]) for words in counters)


def needed_bytes(manifest: dict[str, Any]) -> int:
    return sum(part["size"] for part in manifest["parts"])


def measure_deltas(binary: str, folder: Path, rows: int) -> bool:
    data, steps = folder / "deltas", rows // BATCH_ROWS
    every = steps // 100
    first = steps // every * every
    write_job(data, rows, rows * TABLES)
    with training(binary, data, data / "whole", 4, f"train.max_steps={steps}") as cluster:
        [whole_secs] = save_times(cluster, [steps])
    whole = needed_bytes(manifests(data).popitem()[1])
    sets = f"checkpoint.every_steps={every} checkpoint.keep={2 * DELTAS}"
    with training(binary, data, data / "chain", 4, sets) as cluster:
        whole_load_secs, whole_read = restore(cluster)
        secs = save_times(cluster, [first + every * (1 + at) - steps for at in range(DELTAS)])
    saved = dict(list(manifests(data).items())[1 : 1 + DELTAS])
    written = [sum(file.stat().st_size for file in path.parent.iterdir()) for path in saved]
    longest = max(saved, key=lambda path: needed_bytes(saved[path]))
    for path in manifests(data):
        if path > longest:
            path.unlink()
    with training(binary, data, data / "longest", 4, "") as cluster:
        load_secs, read = restore(cluster)

    chain, needed = len(saved[longest]["chain"]), needed_bytes(saved[longest])
    folds = sum(size > whole / 2 for size in written)
    size, took = median(written), median(secs)
    most_read = max(whole_read / whole, read / needed)
    print(
        f"{rows * TABLES:,} ids: a whole checkpoint has {whole / MB:,.0f} MB, is saved in "
        f"{whole_secs:.1f} s and loaded in {whole_load_secs:.1f} s\n"
        f"{DELTAS} checkpoints with {every / steps:.1%} of the ids changed, {folds} of them folds: on "
        f"average {mean(written) / whole:.1%} of its bytes and {mean(secs) / whole_secs:.1%} of its "
        f"time; the slowest took {max(secs):.1f} s"
    )
    results = [
        report(
            size <= 0.03 * whole,
            f"the median writes {size / MB:.1f} MB, {size / whole:.2%} of a whole one (at most 3%)",
        ),
        report(
            took <= 0.1 * whole_secs,
            f"it takes {took:.2f} s, {took / whole_secs:.1%} of the time (at most 10%)",
        ),
        report(
            folds > 0 and load_secs <= 2 * whole_load_secs,
            f"the longest chain, of {chain} deltas and {needed / MB:,.0f} MB, loads in "
            f"{load_secs:.1f} s, {load_secs / whole_load_secs:.2f} times as long (at most 2)",
        ),
        report(most_read <= 1.1, f"4 ps read {most_read:.3f} times a checkpoint (at most 1.1)"),
    ]
    return all(results)


# With the default number of ids.
PARTS = {"memory": (measure_memory, 50_000_000), "deltas": (measure_deltas, 20_000_000)}


def main(parser: ArgumentParser) -> bool:
    flags.add_parts(parser, PARTS)
    parser.add_argument("--ids", type=int, help="default 50 million for memory, 20 for deltas")
    parser.add_argument("--folder", help="where the scratch folder is made")
    args = flags.parse_with_binary(parser)
    if args.ids is not None and args.ids < 2 * FEW_IDS:
        parser.error(f"--ids must be at least {2 * FEW_IDS}")
    results = []
    for measure, ids in (PARTS[part] for part in args.parts):
        rows = (args.ids or ids) // (TABLES * BATCH_ROWS) * BATCH_ROWS
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            results.append(measure(args.binary, Path(folder).resolve(), rows))
    return all(results)
