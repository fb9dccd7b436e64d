"""Real gradwell processes for the scripts: start, signal and read them."""

import json
import os
import random
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parent.parent
BINARY = ROOT / "target/release/gradwell"
PATIENCE_SECS = 120.0
POLL_SECS = 0.01
PORTS = range(10_000, 32_000)

Event = dict[str, Any]
T = TypeVar("T")


class Failure(Exception):
    """gradwell did not do what it promises."""


def wait_until(what: str, look: Callable[[], T | None], patience: float = PATIENCE_SECS) -> T:
    deadline = time.monotonic() + patience
    while not (found := look()):
        if time.monotonic() > deadline:
            raise Failure(f"waited {patience:.0f} s for {what}")
        time.sleep(POLL_SECS)
    return found


def free_addresses(count: int) -> list[str]:
    """Below the ports that the kernel hands out, so that no early caller takes a late process's."""

    def is_free(port: int) -> bool:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            return False
        return True

    ports = filter(is_free, random.SystemRandom().sample(PORTS, len(PORTS)))
    return [f"127.0.0.1:{port}" for port in islice(ports, count)]


def set_flags(pairs: str) -> list[str]:
    return [word for pair in pairs.split() for word in ("--set", pair)]


def logged_at(event: Event) -> float:
    return datetime.fromisoformat(event["timestamp"]).timestamp()


def checked_binary(path: str) -> str:
    if not os.access(path, os.X_OK):
        sys.exit(f"{path} is not an executable; run: cargo build --release")
    return str(Path(path).resolve())


class Node:
    """One place in a cluster. Its log is kept across restarts."""

    def __init__(self, role: str, index: int, command: list[str], folder: Path, token: str) -> None:
        self.name = f"{role} {index}"
        self.role = role
        self.command = command
        self.environment = {"PATH": os.environ["PATH"], "GRADWELL_TOKEN": token}
        self.log = folder / f"{role}-{index}.log"
        self._events: list[Event] = []
        self._bytes_read = 0
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, env=self.environment, stdout=subprocess.DEVNULL, stderr=log
            )

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def kill(self) -> bool:
        """Whether the signal is what ended it."""
        was_alive = self.is_alive()
        self.process.kill()
        return self.process.wait() == -signal.SIGKILL and was_alive

    def freeze(self) -> bool:
        """Whether the kernel shows it stopped."""
        self.process.send_signal(signal.SIGSTOP)
        stat = Path(f"/proc/{self.process.pid}/stat")
        wait_until(
            f"{self.name} to stop", lambda: not self.is_alive() or ") T " in stat.read_text()
        )
        return self.is_alive()

    def wake(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def events(self) -> list[Event]:
        with self.log.open("rb") as log:
            log.seek(self._bytes_read)
            whole_lines, newline, _ = log.read().rpartition(b"\n")
        self._bytes_read += len(whole_lines) + len(newline)
        for line in whole_lines.splitlines():
            try:
                self._events.append(json.loads(line))
            except ValueError:
                raise Failure(f"{self.name} wrote {line!r}") from None
        return self._events


class Cluster:
    def __init__(self, model_dir: Path) -> None:
        self.model_dir = model_dir
        self.nodes: dict[str, Node] = {}

    def progress(self, since: float) -> Event | None:
        """The newest progress line of whoever leads, if it was logged after `since`."""
        lines = []
        for node in self.nodes.values():
            line = next((event for event in reversed(node.events()) if "steps" in event), None)
            if line and logged_at(line) > since:
                lines.append(line)
        return max(lines, key=logged_at, default=None)

    def summary(self) -> Event:
        try:
            return dict(json.loads((self.model_dir / "summary.json").read_text()))
        except FileNotFoundError:
            return {}

    def has_finished(self) -> bool:
        return self.summary().get("status") == "finished"


@contextmanager
def running(
    folder: Path,
    hosts: dict[str, list[str]],
    command: Callable[[str], list[str]],
    model_dir: Path | None = None,
) -> Iterator[Cluster]:
    """Starts a process for each address, with `command(address)`, and leaves none behind."""
    cluster, token = Cluster(model_dir or folder / "model"), secrets.token_hex(32)
    folder.mkdir(parents=True)
    shared = ["--model_dir", str(cluster.model_dir), "--log_format", "json", "--threads", "1"]
    for role, addresses in hosts.items():
        shared += [f"--{role}_hosts", ",".join(addresses)]
    try:
        for role, addresses in hosts.items():
            for index, address in enumerate(addresses):
                own = ["--job_name", role, "--task_index", str(index)]
                node = Node(role, index, command(address) + shared + own, folder, token)
                cluster.nodes[node.name] = node
        yield cluster
    finally:
        for node in cluster.nodes.values():
            node.kill()


def clean_up_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
