"""Measures `gradwell serve` on census, beside its ONNX export in onnxruntime behind uvicorn.

Each server is held to one core. On another, wrk sends the test rows, one to a request, and each of
its connections sends the next as soon as it has an answer. For the reloads, a slowed job shares
wrk's core and saves twice a second. Before it is timed, each server must agree with `predict`.
"""

import csv
import gzip
import json
import math
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median

from harness.nodes import free_addresses, set_flags
from harness.programs import ROOT, Failure, run, wait_until

from bench import flags
from bench.calls import call
from bench.figures import alternate, heading, spread, verdict

TARGET_RATE, TARGET_P99_MS = 10_000, 5.0
JOB = ROOT / "configs/census.json"
ROUTE = "/v1/models/model:predict"
CHECKED_ROWS = 100
KEEP_SAVING = "train.epochs=1000 train.step_delay_ms=50 checkpoint.every_secs=0.5"
STEADY, RELOADING, PEER = "gradwell serve", "gradwell serve, across reloads", "onnxruntime behind uvicorn"

Figures = dict[str, float]


def test_rows() -> list[dict[str, object]]:
    columns = json.loads(JOB.read_text())["data"]["columns"][:-1]
    with gzip.open(ROOT / "data/adult.test.gz", "rt") as file:
        rows = [row for row in csv.reader(file, skipinitialspace=True) if len(row) > len(columns)]
    return [{name: int(cell) if cell.isdigit() else cell for name, cell in zip(columns, row)} for row in rows]


def on_core(core: int, *command: object) -> list[str]:
    return ["taskset", "-c", str(core), *map(str, command)]


@contextmanager
def started(command: list[str]) -> Iterator[None]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


class Census:
    def __init__(self, folder: Path, args: Namespace) -> None:
        self.folder, self.args, self.rows = folder, args, test_rows()
        self.token = os.environ["GRADWELL_TOKEN"]
        self.model, self.onnx, self.bodies = folder / "model", folder / "model.onnx", folder / "bodies"
        run(args.binary, "--config", JOB, "--model_dir", self.model)
        run(args.binary, "export", "--model_dir", self.model, "--format", "onnx", "--output", self.onnx)
        self.bodies.write_text("".join(json.dumps({"instances": [row]}) + "\n" for row in self.rows))
        lines = run(args.binary, "predict", "--model_dir", self.model, "--format", "jsonl", ROOT / "data/adult.test.gz")
        self.expected = [json.loads(line)["probability"] for line in lines.stdout.splitlines()[:CHECKED_ROWS]]

    def check(self, name: str, url: str) -> None:
        answer = wait_until(name, lambda: call(url + ROUTE, self.token, {"instances": self.rows[:CHECKED_ROWS]}))
        found = [row["probability"] for row in json.loads(answer)["predictions"]]
        if any(abs(a - b) > 1e-5 for a, b in zip(found, self.expected, strict=True)):
            raise Failure(f"{name} disagrees with predict")

    def measure(self, name: str) -> Figures:
        [address], binary = free_addresses(1), self.args.binary
        callers, own = sorted(os.sched_getaffinity(0))[:2]
        url, model = f"http://{address}", self.folder / "served"
        shutil.rmtree(model, ignore_errors=True)
        shutil.copytree(self.model, model)
        server = [binary, "serve", "--model_dir", model, "--http", address]
        if name == PEER:
            server = [sys.executable, "-m", "bench.peers.onnx_server", self.onnx, address.rpartition(":")[2]]

        def loads() -> int:
            return int(call(f"{url}/metrics", self.token).partition(b"\ngradwell_serve_loads_total ")[2].split()[0])

        with ExitStack() as stack:
            stack.enter_context(started(on_core(own, *server)))
            self.check(name, url)
            if name == RELOADING:
                job = on_core(callers, binary, "--config", JOB, "--model_dir", model, *set_flags(KEEP_SAVING))
                stack.enter_context(started(job))
                wait_until("a reload", lambda: loads() > 1, poll=0.1)
            before = loads() if name == RELOADING else 0
            load = ["-t1", f"-c{self.args.connections}", f"-d{math.ceil(self.args.seconds)}"]
            wrk = on_core(callers, "wrk", *load, "-s", ROOT / "bench/serve.lua", url + ROUTE, "--", self.bodies)
            figures = json.loads(run(*wrk).stdout.splitlines()[-1])
            figures["reloads"] = loads() - before if name == RELOADING else 0
        if figures["errors"] or (name == RELOADING and not figures["reloads"]):
            raise Failure(f"{name} had errors, or no reload: {figures}")
        return figures


def main(parser: ArgumentParser) -> bool:
    flags.add_rounds(parser)
    flags.add_seconds(parser)
    parser.add_argument("--connections", type=flags.count, default=16, help="of wrk; default 16")
    args = flags.parse_with_binary(parser)
    for package in "onnxruntime", "uvicorn", "uvloop", "httptools":
        import_module(package)
    if len(os.sched_getaffinity(0)) < 2 or not shutil.which("wrk"):
        raise Failure("it needs two cores, and wrk")
    os.environ["GRADWELL_TOKEN"] = secrets.token_hex(32)
    with tempfile.TemporaryDirectory() as folder:
        census = Census(Path(folder), args)
        entrants = {name: partial(census.measure, name) for name in (STEADY, RELOADING, PEER)}
        results = alternate("census", entrants, args.rounds)

    def each(name: str, figure: str) -> list[float]:
        return [figures[figure] for figures in results[name]]

    print(heading(args.rounds, f"{args.seconds:g} s, on {args.connections} connections"))
    print("\n| one core | requests/s | p50, ms | p99, ms | reloads |\n|---|--:|--:|--:|--:|")
    for name in results:
        times = " | ".join(spread(each(name, figure), 2) for figure in ("p50", "p99"))
        print(f"| {name} | {spread(each(name, 'rate'))} | {times} | {median(each(name, 'reloads')):.0f} |")
    rate = min(median(each(name, "rate")) for name in (STEADY, RELOADING))
    p99 = max(median(each(name, "p99")) for name in (STEADY, RELOADING))
    ratio, is_fast, is_even = rate / median(each(PEER, "rate")), rate >= TARGET_RATE, p99 < TARGET_P99_MS
    print(f"\n- {rate:,.0f} requests/s{verdict(f'{TARGET_RATE:,}', is_fast)}, {ratio:.1f} times the peer's")
    print(f"- a p99 of {p99:.2f} ms{verdict(f'under {TARGET_P99_MS:g}', is_even)}")
    return is_fast and is_even
