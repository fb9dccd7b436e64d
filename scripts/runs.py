"""Timed runs of gradwell and of its peers, for the benchmarks."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nodes import ROOT, Event, free_addresses, logged_at

CORES = len(os.sched_getaffinity(0))
PEERS = ROOT / "scripts" / "peers"
# The longest that any run may take: imports, reading data, training, shutting down.
LIMIT_SECONDS = 900.0
POLL_SECONDS = 0.05
LOG_TAIL = 3000


@dataclass(frozen=True)
class Workload:
    config: Path
    batch_size: int
    # Steps of the untimed run that finds how many steps fill the window.
    probe_steps: int
    settings: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Shape:
    """A cluster. With no ps, training is synchronous."""

    ps: int
    workers: int
    flags: tuple[str, ...] = ()


MLP = Workload(ROOT / "configs/fashion_mlp.json", 128, 400, {"optimizer.schedule": "null"})


@dataclass(frozen=True)
class Run:
    summary: Event
    # Of all processes, each with its seconds since the start under "after".
    events: list[Event]
    peak_mb: dict[str, float]


class RunFailed(Exception):
    """A trainer gave no measurement."""


@contextmanager
def started(command: Sequence[str], output: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a command in its own process group, which is killed if it outlives the block."""
    environment = {key: value for key, value in os.environ.items() if key != "TF_CONFIG"}
    with output.open("wb") as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def failure(what: str, log: Path) -> RunFailed:
    return RunFailed(f"{what}:\n{log.read_text(errors='replace')[-LOG_TAIL:]}")


def peak_rss_mb(process: subprocess.Popen[bytes]) -> float:
    """Zero once it has exited. wait4 would not do: it counts this interpreter, before exec."""
    if process.poll() is not None:
        return 0.0
    try:
        status = Path(f"/proc/{process.pid}/status").read_text()
    except OSError:
        return 0.0
    _, found, rest = status.partition("VmHWM:")
    return int(rest.split()[0]) / 1024 if found else 0.0


def supervise(
    processes: dict[Path, subprocess.Popen[bytes]], is_enough: Callable[[], bool] = lambda: False
) -> dict[str, float]:
    """Waits until every process, named by its log, exits 0. Returns their peak MiB."""
    deadline = time.monotonic() + LIMIT_SECONDS
    peaks = {log.stem: 0.0 for log in processes}
    while True:
        codes = {log: process.poll() for log, process in processes.items()}
        for log, code in codes.items():
            peaks[log.stem] = max(peaks[log.stem], peak_rss_mb(processes[log]))
            if code:
                raise failure(f"{log.stem} exited with {code}", log)
            if code is None and time.monotonic() > deadline:
                raise failure(f"{log.stem} was still running after {LIMIT_SECONDS:.0f} s", log)
        if None not in codes.values() or is_enough():
            return peaks
        time.sleep(POLL_SECONDS)


def json_lines(log: Path) -> list[Event]:
    events = []
    for line in log.read_text(errors="replace").splitlines():
        with suppress(ValueError):
            events.append(json.loads(line))
    return [event for event in events if isinstance(event, dict)]


def run_gradwell(
    binary: Path,
    workload: Workload,
    shape: Shape,
    settings: dict[str, object],
    is_enough: Callable[[Path], bool] = lambda _: False,
) -> Run:
    """`is_enough` may end the run early. It is given the leader's log."""
    addresses = free_addresses(shape.ps + shape.workers)
    hosts = {"ps": addresses[: shape.ps], "worker": addresses[shape.ps :]}
    settings = {"train.epochs": "null"} | workload.settings | settings
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        scratch = Path(folder)
        command = [
            str(binary),
            *(f"--{role}_hosts={','.join(own)}" for role, own in hosts.items() if own),
            f"--threads={max(1, CORES // shape.workers)}",
            f"--config={workload.config}",
            f"--model_dir={scratch / 'model'}",
            "--log_format=json",
            *(f"--set={key}={value}" for key, value in settings.items()),
            *shape.flags,
        ]
        processes, start = {}, time.time()
        places = [(role, index) for role in hosts for index in range(len(hosts[role]))]
        for role, index in places:
            log = scratch / f"{role}-{index}.log"
            identity = [f"--job_name={role}", f"--task_index={index}"]
            processes[log] = running.enter_context(started(command + identity, log))
        peaks = supervise(processes, lambda: is_enough(scratch / "worker-0.log"))
        summary = scratch / "model" / "summary.json"
        events = [event for log in processes for event in json_lines(log) if "timestamp" in event]
        events = [event | {"after": logged_at(event) - start} for event in events]
        return Run(json.loads(summary.read_text()) if summary.exists() else {}, events, peaks)


def timed(binary: Path, workload: Workload, shape: Shape, seconds: float) -> Callable[[], Run]:
    """A run that trains for about `seconds`."""
    probe = run_gradwell(binary, workload, shape, {"train.max_steps": workload.probe_steps}).summary
    rows_per_step = probe["rows_trained"] / probe["global_step"]
    steps = max(20, round(probe["examples_per_second"] / rows_per_step * seconds))
    return lambda: run_gradwell(binary, workload, shape, {"train.max_steps": steps})


def last_result(*command: object) -> dict[str, Any]:
    """The last line of JSON that a program prints."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, f"{Path(str(command[0])).name}.log")
        with started([str(word) for word in command], log) as process:
            supervise({log: process})
        if not (results := json_lines(log)):
            raise failure(f"{command[0]} printed no result", log)
    return results[-1]


def verdict(target: str, met: bool) -> str:
    return f" (target: {target}, {'met' if met else 'MISSED'})"


def cpu_name() -> str:
    _, _, rest = Path("/proc/cpuinfo").read_text().partition("model name")
    return rest.partition("\n")[0].strip(": \t") or os.uname().machine


def build() -> Path:
    command = ["cargo", "build", "--release", "--locked"]
    subprocess.run(command, cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "gradwell"
