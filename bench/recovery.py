"""Measures how long a fault stops training, and checks that slowness is not taken for death.

The census job runs on a chief, 2 ps and 2 workers on loopback, with the default timeouts. A pause
is the longest time in which ps 0 applies no step, by its own log.
"""

import statistics
import subprocess
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from harness.nodes import Cluster, free_hosts, logged_at, running, set_flags
from harness.programs import ROOT, wait_until

from bench import flags
from bench.figures import CORES

SHAPE = {"chief": 1, "ps": 2, "worker": 2}
WORKING = SHAPE["chief"] + SHAPE["worker"]
ENDLESS = "train.epochs=100000 train.step_delay_ms=5"
SLOW_STEP_SECS = 60
BUSY_SECS = 30
SPINNERS_PER_CORE = 16


@contextmanager
def census(binary: str, sets: str) -> Iterator[Cluster]:
    command = [binary, "--config", str(ROOT / "configs/census.json"), "--log_level", "debug"]
    command += set_flags(f"log.every_secs=0 {sets}")
    with (
        tempfile.TemporaryDirectory() as folder,
        running(Path(folder), free_hosts(**SHAPE), lambda _: command) as cluster,
    ):
        yield cluster


def wait_for_workers(cluster: Cluster, workers: int) -> None:
    since = time.time()
    wait_until(
        f"{workers} workers to train",
        lambda: (cluster.progress(since) or {}).get("workers") == workers,
    )


def said(cluster: Cluster, text: str) -> list[str]:
    messages = (event["message"] for event in cluster.events())
    return [message for message in messages if message.startswith(text)]


def longest_pause(cluster: Cluster, since: float) -> float:
    def steps_after(moment: float) -> list[float]:
        events = cluster.nodes["ps 0"].events()
        times = (logged_at(e) for e in events if e["message"].startswith("applying step"))
        return [at for at in times if at > moment]

    now = time.time()
    wait_until("another step", lambda: steps_after(now))
    return max(later - earlier for earlier, later in pairwise([since, *steps_after(since)]))


# Each takes a process's name, strikes, and returns the moment from which the pause counts.
def kill(cluster: Cluster, name: str) -> float:
    now = time.time()
    cluster.nodes[name].kill()
    return now


def freeze(cluster: Cluster, name: str) -> float:
    now = time.time()
    cluster.nodes[name].freeze()
    return now


def restart(cluster: Cluster, name: str) -> float:
    wait_until("a checkpoint", lambda: said(cluster, "saved checkpoint"))
    cluster.nodes[name].kill()
    # Long enough for the others to call it at their slowest pace.
    time.sleep(1.5)
    now = time.time()
    cluster.nodes[name].start()
    return now


@dataclass
class Case:
    title: str
    strike: Callable[[Cluster, str], float]
    victim: str
    workers_after: int
    limit_secs: float
    sets: str = ""


CASES = (
    Case("a worker dies", kill, "worker 1", WORKING - 1, 1),
    Case("a ps returns", restart, "ps 1", WORKING, 2, "checkpoint.every_secs=1"),
    Case("a worker freezes", freeze, "worker 1", WORKING - 1, 10),
    Case("the leader dies", kill, "chief 0", WORKING - 1, 10),
    Case("the leader freezes", freeze, "chief 0", WORKING - 1, 10),
)


def measure(binary: str, case: Case, mode: str) -> float:
    with census(binary, f"{ENDLESS} train.mode={mode} {case.sets}") as cluster:
        wait_for_workers(cluster, WORKING)
        since = case.strike(cluster, case.victim)
        wait_for_workers(cluster, case.workers_after)
        return longest_pause(cluster, since)


def alarms(cluster: Cluster) -> list[str]:
    messages = (event["message"] for event in cluster.events())
    lost = ("lost worker", "lost ps", "lost chief")
    return [message for message in messages if "silent for" in message or message.startswith(lost)]


def slow_step(binary: str) -> list[str]:
    sets = f"train.mode=sync train.max_steps=1 train.step_delay_ms={SLOW_STEP_SECS * 1000}"
    with census(binary, sets) as cluster:
        wait_until("the job to finish", cluster.has_finished, 4 * SLOW_STEP_SECS)
        return alarms(cluster)


def busy_machine(binary: str) -> list[str]:
    with census(binary, "train.epochs=100000") as cluster, ExitStack() as stack:
        wait_for_workers(cluster, WORKING)
        for _ in range(SPINNERS_PER_CORE * CORES):
            spinner = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(spinner.kill)
        time.sleep(BUSY_SECS)
        wait_for_workers(cluster, WORKING)
        return alarms(cluster)


FALSE_ALARMS = {
    f"a step of {SLOW_STEP_SECS} s": slow_step,
    f"{SPINNERS_PER_CORE} busy processes a core for {BUSY_SECS} s": busy_machine,
}


def main(parser: ArgumentParser) -> bool:
    flags.add_rounds(parser)
    parser.add_argument("--times_only", action="store_true", help="leave out the slowness checks")
    args = flags.parse_with_binary(parser)
    missed = []
    print("| fault | mode | median pause | longest | limit |\n|---|---|--:|--:|--:|")
    for case in CASES:
        for mode in ("async", "sync"):
            pauses = [measure(args.binary, case, mode) for _ in range(args.rounds)]
            times = f"{statistics.median(pauses):.2f} s | {max(pauses):.2f} s"
            print(f"| {case.title} | {mode} | {times} | {case.limit_secs} s |", flush=True)
            if max(pauses) > case.limit_secs:
                missed.append(f"{case.title} ({mode})")
    for title, check in ({} if args.times_only else FALSE_ALARMS).items():
        raised = check(args.binary)
        print(f"{title}: {raised[0] if raised else 'nobody was taken for dead'}", flush=True)
        if raised:
            missed.append(title)
    for miss in missed:
        print(f"missed: {miss}")
    return not missed
