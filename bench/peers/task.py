"""What one peer process is told to do, and how it reports its progress."""

import json
import sys
import time
from dataclasses import dataclass

from bench.figures import CORES

PROGRESS = "gradwell-progress"
"""Starts a log line that goes on with the Unix time and the steps done since the last one."""


@dataclass(frozen=True)
class Task:
    workload: str
    cluster: dict[str, list[str]]
    scratch: str
    role: str = "worker"
    index: int = 0
    tables: str = "fused"
    # Through torch.compile, or XLA.
    compiled: bool = False
    onednn: bool = True
    bf16: bool = False
    steps_per_call: int = 1
    steps: int = sys.maxsize

    @staticmethod
    def from_argv() -> "Task":
        return Task(**json.loads(sys.argv[1]))

    @property
    def workers(self) -> int:
        return len(self.cluster["worker"])

    @property
    def threads(self) -> int:
        return max(1, CORES // self.workers)


class Progress:
    """Logs the first step at once, and later ones at most ten times a second."""

    def __init__(self) -> None:
        self._steps = 0
        self._logged_at = 0.0

    def add(self, steps: int = 1) -> None:
        self._steps += steps
        now = time.time()
        if now - self._logged_at >= 0.1:
            print(PROGRESS, now, self._steps, flush=True)
            self._steps, self._logged_at = 0, now
