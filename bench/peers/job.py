"""All the processes of one training job, on free loopback ports."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from harness.nodes import free_hosts
from harness.programs import LOG_TAIL, Failure, wait_until

from bench.peers import spec
from bench.peers.process import Process
from bench.peers.task import Task

OTHER_ROLES = {
    "tf1_ps": ["ps"],
    "tf2_ps": ["ps", "chief"],
    "tf2_multi_worker": [],
    "torch_ddp": [],
    "torch_single": [],
}


class Job:
    def __init__(self, peer: str) -> None:
        self.peer = peer
        self.started_at = time.time()
        self.processes: dict[str, Process] = {}

    def start(self, task: Task) -> None:
        self.processes[f"{task.role}{task.index}"] = Process(self.peer, task)

    def workers(self) -> list[Process]:
        return [p for p in self.processes.values() if p.task.role == "worker"]

    def require_alive(self) -> None:
        for name, process in self.processes.items():
            if (code := process.exit_code()) is not None:
                raise Failure(f"{name} exited with {code}:\n{process.log()[-LOG_TAIL:]}")

    def wait_until_training(self) -> None:
        def all_stepped() -> bool:
            self.require_alive()
            return all(worker.progress() for worker in self.workers())

        wait_until("every worker to make a step", all_stepped, poll=0.1)


@contextmanager
def running(peer: str, workload: str, workers: int, **options: Any) -> Iterator[Job]:
    """Starts a job, and kills what is left of it on the way out. Options are Task's fields."""
    if not (spec.HOME / "data" / ".complete").exists():
        raise Failure(f"nothing is installed in {spec.HOME}: run bench/peers/setup first")
    cluster = free_hosts(**dict.fromkeys(OTHER_ROLES[peer], 1), worker=workers)
    with tempfile.TemporaryDirectory(dir=spec.HOME) as scratch:
        task = Task(workload, cluster, scratch, **options)
        job = Job(peer)
        try:
            for role, addresses in cluster.items():
                for index in range(len(addresses)):
                    job.start(replace(task, role=role, index=index))
            yield job
        finally:
            for process in job.processes.values():
                process.kill()
