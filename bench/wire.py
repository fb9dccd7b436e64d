"""How fast large pushes and pulls travel, and how fast the same bytes do over raw TCP."""

import json
import socket
import threading
import time
from pathlib import Path

from harness.nodes import Cluster
from harness.programs import run

from bench.runs import Shape, Workload, run_gradwell

SIDE = 2048
TENSOR_BYTES = 4 * SIDE * SIDE
JOB = {
    "model": {
        "layers": [
            {"name": "x", "type": "variable", "shape": [SIDE]},
            {"name": "y", "type": "dense", "units": SIDE},
        ],
        "heads": [{"target": 1}],
    },
    "optimizer": {"type": "sgd"},
    "train": {"max_steps": 10**9, "overlap": False},
}


def raw_tcp(seconds: float) -> float:
    """GB/s of one tensor each way in turn."""

    def talk(link: socket.socket) -> bool:
        link.sendall(sent)
        return link.recv_into(received, 0, socket.MSG_WAITALL) > 0

    def answer() -> None:
        with server.accept()[0] as link:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            pushed, pulled = bytearray(TENSOR_BYTES), b"2" * TENSOR_BYTES
            while link.recv_into(pushed, 0, socket.MSG_WAITALL):
                link.sendall(pulled)

    sent, received = b"1" * TENSOR_BYTES, bytearray(TENSOR_BYTES)
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        with socket.create_connection(server.getsockname()) as link:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            talk(link)
            start, trips = time.monotonic(), 0
            while time.monotonic() - start < seconds and talk(link):
                trips += 1
            return 2 * TENSOR_BYTES * trips / (time.monotonic() - start) / 1e9


def gradwell(binary: str, folder: Path, seconds: float, flags: tuple[str, ...]) -> float:
    """GB/s in the time that a worker counts as network: its round trips less the ps's own time."""
    rates, deadline = [], time.monotonic() + 1 + seconds

    def is_enough(cluster: Cluster) -> bool:
        if time.monotonic() < deadline:
            return False
        line = next(e for e in cluster.nodes["worker 0"].events() if "listening on" in e["message"])
        status = json.loads(run(binary, "status", "--json", line["message"].split()[-1]).stdout)
        rates.append(2 * TENSOR_BYTES * status["examples_per_second"] / status["time"]["network"])
        return True

    (folder / "wire.json").write_text(json.dumps(JOB))
    run_gradwell(binary, Workload(folder / "wire.json"), Shape(1, 1, flags), {}, is_enough)
    return float(rates[0]) / 1e9
