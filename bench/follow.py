"""A job with data.follow: what each file costs it, and how soon a new id is served.

files: the counting job takes small files of the same ids, in rounds. Those that `status` calls
deletable are deleted after each round, so that listing stays the same. It compares the CPU time of
the first rounds and the last, and fits a line to the memory and to the checkpoint after each.

freshness: on one ps and two workers, with the default settling time and a checkpoint every 2 s, each
file brings a new id. It times how long after the file's arrival `serve` answers with that id's weight.
"""

import json
import os
import random
import secrets
import subprocess
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import linear_regression

from harness.nodes import Cluster, free_addresses, free_hosts, running, set_flags
from harness.programs import ROOT, memory, run, wait_until

from bench import flags
from bench.calls import call
from bench.figures import spread, verdict
from bench.runs import LEAN_MEMORY

ROUNDS = 20
COMPARED_ROUNDS = 4
FILE_BYTES = 1024
# Two cores' timing varies by about this much.
MOST_GROWTH = 1.2
FRESH_SECONDS = 5.0


def deliver(folder: Path, name: str, ids: range) -> None:
    hidden = folder / ".writing"
    hidden.write_text("id,target\n" + "".join(f"{each},1000000\n" for each in ids))
    hidden.rename(folder / name)


@contextmanager
def following(program: list[str], sets: str, **shape: int) -> Iterator[tuple[Cluster, Path]]:
    with tempfile.TemporaryDirectory() as name:
        files = Path(name) / "files"
        files.mkdir()
        deliver(files, "first.csv", range(4))
        sets = f"data.follow=true data.train={files} train.epochs=1 {sets}"
        command = [*program, f"--config={ROOT / 'configs/count_rows.json'}", *set_flags(sets)]
        with running(Path(name), free_hosts(**shape), lambda _: command) as cluster:
            wait_for_checkpoint(cluster, 4)
            yield cluster, files


def wait_for_checkpoint(cluster: Cluster, step: int) -> None:
    def is_saved() -> bool:
        recent = (event["message"] for event in cluster.nodes["worker 0"].events()[-50:])
        return any(text.startswith("saved") and text.endswith(f" {step}") for text in recent)

    cluster.wait(300, is_saved)


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def checkpoint_bytes(cluster: Cluster) -> int:
    latest = max((cluster.model_dir / "checkpoints").iterdir())
    return sum(file.stat().st_size for file in latest.iterdir())


def many_files(args: Namespace) -> bool:
    each = args.files // ROUNDS
    sets = "data.settle_secs=0.2 checkpoint.every_secs=0.5 checkpoint.keep=1"
    with following([*LEAN_MEMORY, args.binary], sets, worker=1) as (cluster, files):
        process = cluster.nodes["worker 0"].process
        costs, sizes = [], []
        # The first round only fills the buffers.
        for number in range(1 + ROUNDS):
            before = cpu_seconds(process.pid)
            for file in range(each):
                deliver(files, f"clicks-2031-01-25-{number:04}-{file:06}.csv", range(4))
            wait_for_checkpoint(cluster, 4 + 4 * each * (number + 1))
            costs.append((cpu_seconds(process.pid) - before) / each)
            status = json.loads(run(args.binary, "status", "--model_dir", cluster.model_dir, "--json").stdout)
            for path in status["follow"]["deletable"]:
                Path(path).unlink()
            sizes.append((memory(process, "VmRSS"), checkpoint_bytes(cluster), status["files"]["segments/"]["bytes"]))
    # Lists grow by doubling, so two samples would not do.
    counts = [each * number for number in range(len(sizes))]
    held, saved, stored = (linear_regression(counts, values).slope for values in zip(*sizes, strict=True))
    first, last = (sum(some) / COMPARED_ROUNDS for some in (costs[1 : 1 + COMPARED_ROUNDS], costs[-COMPARED_ROUNDS:]))
    is_small, is_steady = max(held, saved) < FILE_BYTES, last <= MOST_GROWTH * first
    left = f"{held:.0f} bytes in memory, {saved:.0f} in a checkpoint and {stored:.0f} in segments/"
    print(f"each of {each * ROUNDS:,} files left {left}{verdict('under 1 KB', is_small)}")
    print(f"CPU time for a file: {first * 1e3:.2f} ms at first, {last * 1e3:.2f} ms at last{verdict('the same', is_steady)}")
    return is_small and is_steady


def prediction(address: str, token: str, identity: int) -> float | None:
    answer = call(f"http://{address}/v1/models/model:predict", token, {"instances": [{"id": identity}]})
    return float(json.loads(answer)["predictions"][0]["prediction"]) if answer else None


def freshness(args: Namespace) -> bool:
    (address,), token, delays = free_addresses(1), secrets.token_hex(32), []
    with following([args.binary], "checkpoint.every_secs=2", ps=1, worker=2) as (cluster, files):
        command = [args.binary, "serve", f"--model_dir={cluster.model_dir}", f"--http={address}"]
        with subprocess.Popen(command, env={"GRADWELL_TOKEN": token}, stderr=subprocess.DEVNULL) as server:
            try:
                wait_until("the server", lambda: prediction(address, token, 0))
                # A file every 0.3 s or so, so that arrivals meet every moment between two checkpoints.
                arrivals: dict[int, float] = {}
                rng, waiting, next_at = random.Random(1), list(range(100, 200)), 0.0
                deadline = time.monotonic() + 120
                while (waiting or arrivals) and time.monotonic() < deadline:
                    if waiting and time.monotonic() >= next_at:
                        new = waiting.pop()
                        deliver(files, f"{new}.csv", range(new, new + 1))
                        arrivals[new], next_at = time.monotonic(), time.monotonic() + rng.uniform(0, 0.6)
                    for served in [each for each in arrivals if prediction(address, token, each) == 1]:
                        delays.append(time.monotonic() - arrivals.pop(served))
                    time.sleep(0.02)
            finally:
                server.terminate()
    is_fresh = len(delays) == 100 and max(delays) <= FRESH_SECONDS
    print(f"{len(delays)} of 100 new ids were served after {spread(delays, 1)} s{verdict('5 s', is_fresh)}")
    return is_fresh


PARTS = {"files": many_files, "freshness": freshness}


def main(parser: ArgumentParser) -> bool:
    flags.add_parts(parser, PARTS)
    parser.add_argument("--files", type=flags.count, default=10_000, help="default 10,000")
    args = flags.parse_with_binary(parser)
    met = [PARTS[part](args) for part in args.parts]
    return all(met)
