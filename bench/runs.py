"""Timed runs of gradwell on loopback."""

import resource
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.nodes import Cluster, Event, free_hosts, running
from harness.programs import memory

from bench.figures import CORES

# As the peers talk. Unlike --no_encryption, --insecure is known to every version.
PLAIN_TCP = ("--tcp_only", "--insecure")
# Before a command. Else the allocator holds some 40 MB of huge pages that it does not use, and that varies.
LEAN_MEMORY = ["env", "MIMALLOC_ALLOW_THP=0", "MIMALLOC_PURGE_DELAY=0"]
# The longest that any run may take: imports, reading data, training, shutting down.
LIMIT_SECONDS = 900.0


@dataclass(frozen=True)
class Workload:
    config: Path
    # Steps of the untimed run that finds how many steps fill the window.
    probe_steps: int = 0
    settings: dict[str, object] = field(default_factory=dict)

    def in_precision(self, precision: str) -> "Workload":
        return replace(self, settings=self.settings | {"train.precision": precision})


@dataclass(frozen=True)
class Shape:
    """A cluster. With no ps, training is synchronous."""

    ps: int
    workers: int
    flags: tuple[str, ...] = ()

    def transports(self) -> dict[str, "Shape"]:
        """It as it is, and over TCP if it has a network, each under the words for a table."""
        over_tcp = {" --tcp_only": replace(self, flags=(*PLAIN_TCP, *self.flags))}
        return {"": self} | (over_tcp if self.ps + self.workers > 1 else {})


@dataclass(frozen=True)
class Run:
    summary: Event
    started_at: float
    events: list[Event]
    peak_mb: dict[str, float]


def run_gradwell(
    binary: str,
    workload: Workload,
    shape: Shape,
    settings: dict[str, object],
    watch: Callable[[Cluster], bool] = lambda _: False,
    poll: float = 0.05,
) -> Run:
    """`watch` is called every `poll` seconds, and ends the run early by returning true."""
    settings = {"train.epochs": "null"} | workload.settings | settings
    command = [binary, f"--config={workload.config}", *shape.flags]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    hosts = free_hosts(ps=shape.ps, worker=shape.workers)
    threads = max(1, CORES // shape.workers)
    peaks: dict[str, float] = {}

    def look() -> bool:
        for name, node in cluster.nodes.items():
            peaks[name] = max(peaks.get(name, 0), memory(node.process, "VmHWM") / 2**20)
        return watch(cluster)

    with (
        tempfile.TemporaryDirectory() as folder,
        running(Path(folder), hosts, lambda _: command, threads=threads, as_user=True) as cluster,
    ):
        cluster.wait(LIMIT_SECONDS, look, poll)
        return Run(cluster.summary(), cluster.started_at, cluster.events(), peaks)


def steps_for(seconds: float, binary: str, workload: Workload, shape: Shape) -> int:
    """The steps that take about that long."""
    probe = run_gradwell(binary, workload, shape, {"train.max_steps": workload.probe_steps}).summary
    rows_per_step = probe["rows_trained"] / probe["global_step"]
    return max(20, round(probe["examples_per_second"] / rows_per_step * seconds))


def timed(binary: str, workload: Workload, shape: Shape, steps: int) -> Callable[[], dict[str, float]]:
    """A run to repeat, whose figures have the names that a peer's have."""

    def once() -> dict[str, float]:
        run = run_gradwell(binary, workload, shape, {"train.max_steps": steps})
        rate = run.summary["examples_per_second"]
        return {"examples_per_second": rate, "peak_rss_mb": sum(run.peak_mb.values())}

    return once


def rates(results: list[dict[str, float]]) -> list[float]:
    return [result["examples_per_second"] for result in results]


def children_seconds() -> float:
    """The CPU time of all the children that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
