"""Measures gradwell beside TensorFlow's parameter servers, in alternating runs on this machine.

Results go to stdout and progress to stderr. The exit code is 1 if a target is missed, and 2 if
a run fails.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from nodes import ROOT, free_addresses

CORES = len(os.sched_getaffinity(0))
PEERS = ("tf1_ps", "tf2_ps")
TRAINERS = ("gradwell", *PEERS)

# How long a run may take beyond four times its window: imports, reading data, shutting down.
GRACE_SECONDS = 180.0
POLL_SECONDS = 0.05
LOG_TAIL = 3000


@dataclass(frozen=True)
class Workload:
    name: str
    config: str
    workers: int
    batch_size: int
    # Steps of the untimed run that finds how many steps fill the window.
    probe_steps: int
    target_ratio: float
    target_ps_mb: float | None = None


WORKLOADS = {
    "toy": Workload("toy", "toy.json", 1, 1, 5000, 10.0, 30.0),
    "mlp": Workload("mlp", "fashion_mlp.json", 2, 128, 400, 2.0),
}


@dataclass(frozen=True)
class Sample:
    examples_per_second: float
    ps_peak_mb: float | None = None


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
    return int(rest.split()[0]) * 1024 / 1e6 if found else 0.0


def supervise(processes: dict[Path, subprocess.Popen[bytes]], limit: float) -> float:
    """Waits until every process, named by its log, exits 0. Returns the first one's peak RSS."""
    first = next(iter(processes.values()))
    deadline = time.monotonic() + limit
    peak = 0.0
    while True:
        peak = max(peak, peak_rss_mb(first))
        codes = {log: process.poll() for log, process in processes.items()}
        for log, code in codes.items():
            if code:
                raise failure(f"{log.stem} exited with {code}", log)
            if code is None and time.monotonic() > deadline:
                raise failure(f"{log.stem} was still running after {limit:.0f} s", log)
        if None not in codes.values():
            return peak
        time.sleep(POLL_SECONDS)


def run_gradwell(
    binary: Path, workload: Workload, steps: int, limit: float, flags: Sequence[str] = ()
) -> Sample:
    ps, *workers = free_addresses(1 + workload.workers)
    settings = {
        "train.mode": "async",
        "train.epochs": "null",
        "train.max_steps": steps,
        "train.batch_size": workload.batch_size,
        # The peers do not print the toy's values either.
        "log.watch_every_steps": steps,
    }
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        scratch = Path(folder)
        command = [
            str(binary),
            f"--ps_hosts={ps}",
            f"--worker_hosts={','.join(workers)}",
            f"--threads={max(1, CORES // workload.workers)}",
            f"--config={ROOT / 'configs' / workload.config}",
            f"--model_dir={scratch / 'model'}",
            *(f"--set={key}={value}" for key, value in settings.items()),
            *flags,
        ]
        processes = {}
        for role, index in [("ps", 0), *(("worker", index) for index in range(len(workers)))]:
            log = scratch / f"{role}-{index}.log"
            identity = [f"--job_name={role}", f"--task_index={index}"]
            processes[log] = running.enter_context(started(command + identity, log))
        ps_peak_mb = supervise(processes, limit)
        summary = json.loads((scratch / "model" / "summary.json").read_text())
    if summary["global_step"] != steps:
        raise RunFailed(f"gradwell made {summary['global_step']} steps instead of {steps}")
    return Sample(summary["examples_per_second"], ps_peak_mb)


def run_peer(kit: Path, peer: str, workload: Workload, seconds: float, limit: float) -> Sample:
    options = [f"--workers={workload.workers}", f"--seconds={seconds}"]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, f"{peer}.log")
        with started([str(kit / "run"), peer, workload.name, *options], log) as process:
            supervise({log: process}, limit)
        results = [line for line in log.read_text().splitlines() if line.startswith("{")]
        if not results:
            raise failure(f"{peer} printed no result", log)
    return Sample(json.loads(results[-1])["examples_per_second"])


def measure(args: argparse.Namespace, workload: Workload) -> dict[str, list[Sample]]:
    limit = GRACE_SECONDS + 4 * args.seconds
    probe = run_gradwell(args.binary, workload, workload.probe_steps, limit)
    steps = max(100, round(probe.examples_per_second / workload.batch_size * args.seconds))
    samples: dict[str, list[Sample]] = {trainer: [] for trainer in TRAINERS}
    for number in range(args.rounds):
        # Rotating the order spreads any drift of the machine over all trainers.
        first = number % len(TRAINERS)
        for trainer in TRAINERS[first:] + TRAINERS[:first]:
            if trainer == "gradwell":
                sample = run_gradwell(args.binary, workload, steps, limit)
            else:
                sample = run_peer(args.peers, trainer, workload, args.seconds, limit)
            samples[trainer].append(sample)
            rate = f"{sample.examples_per_second:,.0f} examples/s"
            print(f"{workload.name}, round {number + 1}: {trainer} {rate}", file=sys.stderr)
    return samples


def report(workload: Workload, samples: dict[str, list[Sample]]) -> bool:
    """Prints a Markdown table, and returns whether the workload's targets are met."""
    rates = {name: [run.examples_per_second for run in runs] for name, runs in samples.items()}
    medians = {name: statistics.median(values) for name, values in rates.items()}
    print(f"\n| {workload.name}, 1 ps + {workload.workers} | examples/s | range | gradwell is |")
    print("|---|--:|--:|--:|")
    for name, median in medians.items():
        spread = f"{min(rates[name]):,.0f} to {max(rates[name]):,.0f}"
        print(f"| {name} | {median:,.0f} | {spread} | {medians['gradwell'] / median:.2f}x |")

    ratio = medians["gradwell"] / max(medians[peer] for peer in PEERS)
    fast = ratio >= workload.target_ratio
    target = verdict(f"at least {workload.target_ratio:g}x", fast)
    print(f"\n- {ratio:.2f}x the faster peer{target}")

    peak = max(run.ps_peak_mb or 0.0 for run in samples["gradwell"])
    small, target = True, ""
    if workload.target_ps_mb is not None:
        small = 0 < peak < workload.target_ps_mb
        target = verdict(f"under {workload.target_ps_mb:g} MB", small)
    print(f"- peak RSS of gradwell's ps: {peak:.1f} MB{target}", flush=True)
    return fast and small


def verdict(target: str, met: bool) -> str:
    return f" (target: {target}, {'met' if met else 'MISSED'})"


def cpu_name() -> str:
    _, _, rest = Path("/proc/cpuinfo").read_text().partition("model name")
    return rest.partition("\n")[0].strip(": \t") or os.uname().machine


def build() -> Path:
    command = ["cargo", "build", "--release", "--locked"]
    subprocess.run(command, cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "gradwell"


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each trainer; default 3")
    parser.add_argument("--seconds", type=float, default=10.0, help="timed window; default 10")
    parser.add_argument("--binary", type=Path, help="default: build the release binary")
    parser.add_argument(
        "--peers",
        type=Path,
        default=ROOT.parent / "shared" / "peers",
        help="the peers' kit, after its ./setup; default ../shared/peers",
    )
    args = parser.parse_args()
    for name in args.workloads:
        if name not in WORKLOADS:
            parser.error(f"there is no workload {name!r}; use {' or '.join(WORKLOADS)}")
    if args.rounds < 1 or not 0 < args.seconds <= 3600:
        parser.error("--rounds must be at least 1, and --seconds above 0 and at most 3600")
    if not (args.peers / "run").is_file():
        parser.error(f"{args.peers / 'run'} is missing; give the peers' kit with --peers")
    args.peers = args.peers.resolve()
    return args


def main() -> int:
    args = parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        args.binary = args.binary.resolve() if args.binary else build()
        print(f"{CORES} cores of {cpu_name()}; medians of {args.rounds} runs of {args.seconds:g} s")
        workloads = [WORKLOADS[name] for name in args.workloads or WORKLOADS]
        met = [report(workload, measure(args, workload)) for workload in workloads]
    except (RunFailed, OSError, subprocess.CalledProcessError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
