"""Trains configs/ctr.json from Parquet on S3, and reports the time to the first step and the bytes
fetched. Needs numpy, pyarrow, curl and SeaweedFS; runs in a network namespace of its own.

cache: two workers on one machine read a few large files, with and without the disk cache.

shares: eight workers, each with an empty cache of its own, resume a job of many small files after its
first step, and train one epoch.
"""

import json
import socket
import socketserver
import tempfile
import threading
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import pyarrow as pa
import pyarrow.parquet as pq
from harness import seaweed
from harness.namespaces import enter_own_network
from harness.nodes import free_hosts, logged_at, running, set_flags
from harness.programs import ROOT, run

from bench import ctr_data, flags
from bench.figures import verdict

ALLOWED_RATIO = 1.5
DATA = f"{seaweed.BUCKET}/ctr"


class Relay(socketserver.BaseRequestHandler):
    """Counts every byte that the server sends, headers included."""

    sent: ClassVar[list[int]] = []

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", seaweed.PORT)) as server:
            threading.Thread(target=self.copy, args=(server, self.request, self.sent)).start()
            self.copy(self.request, server, [])

    @staticmethod
    def copy(source: socket.socket, sink: socket.socket, sizes: list[int]) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while piece := source.recv(1 << 20):
                sizes.append(len(piece))
                sink.sendall(piece)
            sink.shutdown(socket.SHUT_RDWR)


def write_part(file: Path, rows: int, seed: int, group_rows: int) -> int:
    """Writes the workload's columns and one that the job does not use. Returns the used bytes."""
    labels, floats, ids = ctr_data.generate(rows, seed)
    columns = {"label": labels.astype("int32")}
    columns |= {f"f{index}": column for index, column in enumerate(floats.T)}
    columns |= {f"c{index}": column for index, column in enumerate(ids.T)}
    unused = [row.tobytes().hex() for row in floats]
    pq.write_table(pa.table(columns | {"unused": unused}), file, row_group_size=group_rows)
    footer = pq.read_metadata(file)
    groups = (footer.row_group(index) for index in range(footer.num_row_groups))
    return sum(
        g.column(index).total_compressed_size for g in groups for index in range(len(columns))
    )


def train(args: Namespace, environment: dict[str, str], folder: Path) -> tuple[float, int]:
    """Seconds to the first step, and bytes fetched, from an empty cache."""
    folder.mkdir()
    sets = (
        f"data.train={DATA}/*.parquet data.eval=[] train.epochs={args.epochs} log.every_secs=0.05"
    )
    command = [args.binary, "launch", "--ps", "1", "--workers", "2", "--log_format", "json"]
    command += ["--config", ROOT / "configs/ctr.json", "--model_dir", folder / "model"]
    Relay.sent.clear()
    began = time.time()
    done = run(*command, *set_flags(sets), env=environment | {"TMPDIR": str(folder)})
    events = map(json.loads, done.stderr.splitlines())
    first = next(event for event in events if "steps" in event and event["step"] > 0)
    return logged_at(first) - began, sum(Relay.sent)


def upload(server: seaweed.Server, scratch: Path, url: str, rows: int, files: int, group_rows: int) -> int:
    """Returns the bytes of the used columns."""
    used = stored = 0
    for part in range(files):
        file = scratch / f"part-{part:04}.parquet"
        used += write_part(file, rows // files, part, group_rows)
        stored += file.stat().st_size
        server.upload(file, f"{url}/{file.name}")
    print(f"\n{rows} rows in {files} files: {stored / 1e6:.1f} MB, of which the job uses {used / 1e6:.1f} MB")
    return used


def cache(args: Namespace, server: seaweed.Server, environment: dict[str, str], scratch: Path) -> bool:
    used = upload(server, scratch, DATA, args.rows, args.files, args.group_rows)
    print("| disk cache | first step | fetched in all | for each epoch | times the used columns |")
    print("|---|---|---|---|---|")
    ratios = {}
    for kind, variables in ("on", {}), ("off", {"GRADWELL_S3_CACHE_MB": "0"}):
        seconds, fetched = train(args, environment | variables, scratch / kind)
        each = fetched / args.epochs
        ratios[kind] = fetched / used
        sizes = f"{fetched / 1e6:.1f} MB | {each / 1e6:.1f} MB"
        print(f"| {kind} | {seconds:.1f} s | {sizes} | {each / used:.2f} |")
    # The whole run is held to one epoch's allowance, so that more epochs cannot hide anything.
    met = ratios["on"] <= ALLOWED_RATIO
    print(f"\nWith the cache{verdict(f'at most {ALLOWED_RATIO} times the used columns in all', met)}")
    return met


def shares(args: Namespace, server: seaweed.Server, environment: dict[str, str], scratch: Path) -> bool:
    url = f"{DATA}-small"
    used = upload(server, scratch, url, args.rows, args.small_files, args.group_rows)
    settings = [f"{name}={value}" for name, value in environment.items() if name.startswith("AWS_")]

    def fetched(mode: str, run_name: str, sets: str) -> int:
        sets = f"data.train={url}/*.parquet train.mode={mode} {sets}"
        job = [args.binary, f"--config={ROOT / 'configs/ctr.json'}", *set_flags(sets)]

        def command(_: str) -> list[str]:
            return ["env", *settings, f"GRADWELL_S3_CACHE_DIR={tempfile.mkdtemp(dir=scratch)}", *job]

        Relay.sent.clear()
        with running(scratch / mode / run_name, free_hosts(ps=1, worker=8), command, scratch / mode / "model") as cluster:
            cluster.wait(600)
            if not cluster.has_finished():
                raise cluster.nodes["worker 0"].failure("did not finish")
        return sum(Relay.sent)

    met = True
    for mode in "async", "sync":
        fetched(mode, "survey", "train.max_steps=1")
        ratio = fetched(mode, "epoch", "") / used
        met &= ratio <= ALLOWED_RATIO
        print(f"8 {mode} workers fetched {ratio:.2f} times that{verdict(str(ALLOWED_RATIO), ratio <= ALLOWED_RATIO)}")
    return met


PARTS = {"cache": cache, "shares": shares}


def main(parser: ArgumentParser) -> bool:
    flags.add_parts(parser, PARTS)
    parser.add_argument("--rows", type=flags.count, default=1_000_000)
    parser.add_argument("--files", type=flags.count, default=4)
    parser.add_argument("--small-files", type=flags.count, default=200)
    parser.add_argument("--group-rows", type=flags.count, default=50_000)
    parser.add_argument("--epochs", type=flags.count, default=2)
    args = flags.parse_with_binary(parser)
    enter_own_network()
    socketserver.ThreadingTCPServer.daemon_threads = True
    relay = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay)
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    with (
        tempfile.TemporaryDirectory() as scratch,
        seaweed.serving(Path(scratch, "server")) as server,
    ):
        environment = server.environment | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.server_address[1]}"}
        met = [PARTS[part](args, server, environment, Path(scratch)) for part in args.parts]
    return all(met)
