"""Real gradwell processes: start, signal and read them."""

import json
import os
import random
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from harness.programs import LOG_TAIL, Failure, wait_until

PORTS = range(10_000, 32_000)

Event = dict[str, Any]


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


def free_hosts(**sizes: int) -> dict[str, list[str]]:
    """Addresses for so many processes of each role."""
    free = free_addresses(sum(sizes.values()))
    return {role: [free.pop() for _ in range(size)] for role, size in sizes.items() if size}


def set_flags(pairs: str) -> list[str]:
    return [word for pair in pairs.split() for word in ("--set", pair)]


def logged_at(event: Event) -> float:
    return datetime.fromisoformat(event["timestamp"]).timestamp()


class Node:
    """One place in a cluster. Its log is kept across restarts."""

    def __init__(self, role: str, index: int, command: list[str], folder: Path, **options: Any) -> None:
        self.name = f"{role} {index}"
        self.role = role
        self.command = command
        self.options = options
        self.log = folder / f"{role}-{index}.log"
        self._events: list[Event] = []
        self._bytes_read = 0
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdout=subprocess.DEVNULL, stderr=log, **self.options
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

    def failure(self, what: str) -> Failure:
        return Failure(f"{self.name} {what}:\n{self.log.read_text(errors='replace')[-LOG_TAIL:]}")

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
        self.started_at = time.time()

    def events(self) -> list[Event]:
        return [event for node in self.nodes.values() for event in node.events()]

    def wait(
        self, patience: float, is_enough: Callable[[], bool] = lambda: False, poll: float = 0.05
    ) -> None:
        """Until every process has exited with 0, or it is enough."""
        deadline = time.monotonic() + patience
        while not is_enough():
            codes = {node: node.process.poll() for node in self.nodes.values()}
            for node, code in codes.items():
                if code:
                    raise node.failure(f"exited with {code}")
                if code is None and time.monotonic() > deadline:
                    raise node.failure(f"was still running after {patience:.0f} s")
            if None not in codes.values():
                return
            time.sleep(poll)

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
    threads: int = 1,
    as_user: bool = False,
) -> Iterator[Cluster]:
    """Starts a process for each address, with `command(address)`, and leaves none behind.

    They get a secret and no other variables. With `as_user` each starts as from a terminal of its
    own: in a new session, with the caller's variables and the user's own secret.
    """
    environment = {"PATH": os.environ["PATH"], "GRADWELL_TOKEN": secrets.token_hex(32)}
    if as_user:
        environment = {key: value for key, value in os.environ.items() if key != "TF_CONFIG"}
    folder.mkdir(parents=True, exist_ok=True)
    cluster = Cluster(model_dir or folder / "model")
    shared = [f"--model_dir={cluster.model_dir}", "--log_format=json", f"--threads={threads}"]
    for role, addresses in hosts.items():
        shared.append(f"--{role}_hosts={','.join(addresses)}")
    try:
        for role, addresses in hosts.items():
            for index, address in enumerate(addresses):
                words = [*command(address), *shared, f"--job_name={role}", f"--task_index={index}"]
                node = Node(role, index, words, folder, env=environment, start_new_session=as_user)
                cluster.nodes[node.name] = node
        yield cluster
    finally:
        for node in cluster.nodes.values():
            node.kill()
