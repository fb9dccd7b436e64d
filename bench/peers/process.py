"""One child process: starting it, reading its progress and memory, ending it."""

import ctypes
import json
import os
import re
import signal
import subprocess
import tempfile
from dataclasses import asdict
from pathlib import Path

from harness.programs import memory

from bench.peers import spec
from bench.peers.task import PROGRESS, Task

_PR_SET_PDEATHSIG = 1
_PROGRESS_LINE = re.compile(rf"^{PROGRESS} ([\d.]+) (\d+)\n", re.MULTILINE)


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _environment(task: Task) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    return inherited | {
        "NO_GCE_CHECK": "true",
        "GLOO_SOCKET_IFNAME": "lo",
        "GRPC_FAIL_FAST": "use_caller",
        "TF_USE_LEGACY_KERAS": "1",
        "TF_ENABLE_ONEDNN_OPTS": str(int(task.onednn)),
        # Unlike jit_compile, this also serves a graph whose variables are on a ps.
        "TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit" if task.compiled else "",
        "TORCHINDUCTOR_CACHE_DIR": str(spec.HOME / "inductor"),
        "OMP_NUM_THREADS": str(task.threads),
        # Keeps glibc from unmapping the activations after every step, only to fault them back in.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    }


class Process:
    def __init__(self, peer: str, task: Task) -> None:
        self.task = task
        with tempfile.NamedTemporaryFile(dir=task.scratch, suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            self._child = subprocess.Popen(
                [*spec.command(peer), json.dumps(asdict(task))],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=_environment(task),
                preexec_fn=_die_with_parent,  # noqa: PLW1509 (the parent has no threads)
            )

    def exit_code(self) -> int | None:
        return self._child.poll()

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def progress(self, since: float = 0.0) -> list[tuple[float, int]]:
        marks = ((float(at), int(steps)) for at, steps in _PROGRESS_LINE.findall(self.log()))
        return [mark for mark in marks if mark[0] >= since]

    def steps_per_second(self, since: float) -> float:
        """The rate between the first and last reports made since then; 0 with fewer than two."""
        marks = self.progress(since)
        if len(marks) < 2:
            return 0.0
        return sum(steps for _, steps in marks[1:]) / (marks[-1][0] - marks[0][0])

    def peak_rss_mb(self) -> float:
        return memory(self._child, "VmHWM") / 2**20

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()
