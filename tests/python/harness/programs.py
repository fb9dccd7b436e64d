"""Finding, running and waiting for programs."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[3]
RELEASE = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/gradwell"
BINARY = os.environ.get("GRADWELL", str(RELEASE))
PATIENCE_SECS = 120.0
POLL_SECS = 0.01
LOG_TAIL = 3000

T = TypeVar("T")


class Failure(Exception):
    """A program did not do what it should."""


def checked_binary(path: str) -> str:
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        raise Failure(f"{path} is not an executable; run: cargo build --release")
    return str(Path(path).resolve())


def run(*command: object, **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs a command that must succeed, and keeps its output. Options are subprocess.run's."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    if done.returncode != 0:
        raise Failure(f"{' '.join(words)} exited {done.returncode}:\n{done.stderr[-LOG_TAIL:]}")
    return done


def wait_until(
    what: str,
    look: Callable[[], T | None],
    patience: float = PATIENCE_SECS,
    poll: float = POLL_SECS,
) -> T:
    deadline = time.monotonic() + patience
    while not (found := look()):
        if time.monotonic() > deadline:
            raise Failure(f"waited {patience:.0f} s for {what}")
        time.sleep(poll)
    return found


def memory(process: subprocess.Popen[bytes], field: str) -> int:
    """VmRSS or its peak, VmHWM, in bytes. Zero once the process has ended."""
    # wait4's peak would not do: it counts this interpreter, before exec.
    if process.poll() is not None:
        return 0
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def clean_up_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
