"""The GPT's job, and the ways to train it: gradwell, a plain loop or DDP, and torchrun."""

import json
import os
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.nodes import Event, free_addresses, free_hosts, logged_at, running
from harness.programs import LOG_TAIL, ROOT, Failure, run, wait_until

from bench.runs import LIMIT_SECONDS, Shape

EXAMPLES = ROOT / "configs/pytorch"
PEER = ROOT / "bench/peers/torch_job.py"
ENDLESS = 10**6
WINDOW = 30
WARM_UP_BATCHES = 30
POLL_SECS = 0.2

Job = dict[str, Any]
# For each worker's address, the words that run a command on its machine.
Machines = dict[str, list[str]]


def gpt_job(text: Path, threads: int, batches: int = ENDLESS) -> Job:
    job: Job = json.loads((EXAMPLES / "gpt/job.json").read_text())
    job["model"] |= {"python": str(EXAMPLES / "gpt/model.py"), "device": "cpu", "threads": threads}
    job["model"]["args"]["text"] = str(text)
    job["train"]["max_steps"] = batches
    return job | {"seed": 0, "log": {"every_secs": 0}}


def with_windows(job: Job) -> Job:
    """The same batches, in windows whose change is pushed."""
    inner = dict(job["optimizer"])
    outer = {"clip_norm": inner.pop("clip_norm")}
    train = {"local_steps": WINDOW, "window": "change", "local_optimizer": inner}
    train["max_steps"] = job["train"]["max_steps"] // WINDOW
    return job | {"optimizer": outer, "train": job["train"] | train}


def made_up_text(folder: Path) -> Path:
    """Speed does not depend on what a text says."""
    characters = random.Random(0).choices([chr(code) for code in range(48, 113)], k=200_000)
    (folder / "text.txt").write_text("".join(characters))
    return folder / "text.txt"


@dataclass
class Training:
    """A job under way, whoever trains it."""

    job: Job
    workers: int
    events: Callable[[], list[Event]]
    # Raises if a process has failed.
    has_ended: Callable[[], bool]
    summary: Callable[[], Event]
    # Kills the last worker, which neither leads nor saves, and has it started again.
    strike: Callable[[], None]

    def marks(self) -> list[tuple[float, int]]:
        """After the warm-up, when each count of a worker's batches was first logged."""
        size, times = self.job["train"].get("local_steps", 1), dict[int, float]()
        for event in self.events():
            if "steps" in event and event["step"] * size >= WARM_UP_BATCHES:
                times.setdefault(event["step"] * size, logged_at(event))
        return [(times[batches], batches) for batches in sorted(times)]

    def rate(self) -> float:
        """Rows a second. Steps that were lost and trained again count once."""
        marks = self.marks()
        if len(marks) < 2:
            raise Failure("the run was too short to time")
        (start, first), (end, last) = marks[0], marks[-1]
        return float((last - first) * self.workers * self.job["train"]["batch_size"] / (end - start))

    def wait(self, what: str, is_enough: Callable[[], bool] = lambda: False) -> None:
        wait_until(what, lambda: self.has_ended() or is_enough(), LIMIT_SECONDS, POLL_SECS)

    def rate_over(self, seconds: float) -> float:
        self.wait("training", lambda: bool(m := self.marks()) and m[-1][0] - m[0][0] >= seconds)
        return self.rate()

    def finish(self) -> Event:
        self.wait("the job's end")
        return self.summary()

    def finish_under_fire(self, every: float) -> int:
        """The number of kills. The first comes after half the interval."""
        self.wait("training", lambda: bool(self.marks()))
        due, kills = time.monotonic() + every / 2, 0
        # A worker that returns after the end would wait for a job that is gone.
        last = 0.9 * self.job["train"]["max_steps"]

        def strike_if_due() -> bool:
            nonlocal due, kills
            if self.marks()[-1][1] >= last:
                return True
            if time.monotonic() >= due:
                self.strike()
                due, kills = due + every, kills + 1
            return False

        self.wait("the job's last tenth", strike_if_due)
        self.finish()
        return kills


@contextmanager
def job_file(job: Job) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(job))
        yield Path(folder, "job.json")


@dataclass(frozen=True)
class Trainers:
    binary: str
    python: str

    @contextmanager
    def gradwell(self, job: Job, shape: Shape, machines: Machines | None = None) -> Iterator[Training]:
        hosts = free_hosts(ps=shape.ps, worker=shape.workers)
        if machines:
            hosts = {"worker": [f"{address}:2222" for address in machines]}
        job = job | {"train": job["train"] | {"mode": "sync", "batches_per_step": shape.workers}}

        def command(address: str) -> list[str]:
            enter = machines[address.partition(":")[0]] if machines else []
            return [*enter, self.binary, f"--config={file}", f"--python={self.python}", *shape.flags]

        def has_ended() -> bool:
            for node in cluster.nodes.values():
                if code := node.process.poll():
                    raise node.failure(f"exited with {code}")
            return cluster.has_finished()

        def strike() -> None:
            victim = cluster.nodes[f"worker {shape.workers - 1}"]
            victim.kill()
            victim.start()

        threads = job["model"]["threads"]
        with (
            job_file(job) as file,
            running(file.parent, hosts, command, threads=threads, as_user=True) as cluster,
        ):
            yield Training(job, shape.workers, cluster.events, has_ended, cluster.summary, strike)

    @contextmanager
    def plain(self, job: Job, workers: int = 1, machines: Machines | None = None) -> Iterator[Training]:
        """A plain loop, or with several workers DDP."""
        host, _, port = free_addresses(1)[0].partition(":")
        places = list(machines.items()) if machines else [(host, [])] * workers
        commands = []
        for rank, (address, enter) in enumerate(places):
            device = run(*enter, "ip", "-o", "address", "show", "to", address).stdout if enter else ""
            variables = {"MASTER_ADDR": places[0][0], "MASTER_PORT": port, "RANK": rank}
            variables |= {"WORLD_SIZE": workers, "GLOO_SOCKET_IFNAME": (device or "1: lo").split()[1]}
            settings = [f"{name}={value}" for name, value in variables.items()]
            commands.append([*enter, "env", *settings, self.python, "-BP", str(PEER), "job.json"])
        with peers(job, workers, commands) as training:
            yield training

    @contextmanager
    def torchrun(self, job: Job, workers: int) -> Iterator[Training]:
        """At its best: one agent sees the death at once, and no rendezvous waits for a lost node."""
        # With the agent's store shared, the job does not get going again after a kill.
        command = ["env", "GLOO_SOCKET_IFNAME=lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"]
        command += [self.python, "-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={free_addresses(1)[0]}"]
        command += ["--local-addr=127.0.0.1", "--max-restarts=1000", "--log-dir=logs", "--no-python"]
        command += [self.python, "-BP", str(PEER), "job.json", "checkpoint.pt"]
        with peers(job, workers, [command]) as training:
            yield training


@contextmanager
def peers(job: Job, workers: int, commands: list[list[str]]) -> Iterator[Training]:
    struck = set()

    def events() -> list[Event]:
        return [json.loads(line) for line in out.read_text().split("\n")[:-1]]

    def has_ended() -> bool:
        codes = [process.poll() for process in processes]
        if any(codes):
            raise Failure(f"PyTorch exited with {codes}:\n{errors.read_text()[-LOG_TAIL:]}")
        return None not in codes

    def strike() -> None:
        def victim() -> int | None:
            pid = [event["pid"] for event in events() if event.get("rank") == workers - 1][-1]
            return None if pid in struck else int(pid)

        struck.add(pid := wait_until("the restart", victim, poll=POLL_SECS))
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    with job_file(job) as file, ExitStack() as held:
        out, errors = file.with_name("out.jsonl"), file.with_name("errors.log")
        logs = [held.enter_context(path.open("ab")) for path in (out, errors)]
        processes = []
        for command in commands:
            process = subprocess.Popen(command, cwd=file.parent, stdout=logs[0], stderr=logs[1])
            processes.append(held.enter_context(process))
            # Not SIGKILL, which would leave torchrun's ranks behind.
            held.callback(process.terminate)
        yield Training(job, workers, events, has_ended, lambda: events()[-1], strike)
