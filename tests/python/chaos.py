#!/usr/bin/env python3
"""Kills, stops, freezes and partitions real processes at random, then audits what they trained.

Each round runs one job to its end on one of several clusters, with every process in a network namespace
of its own. The namespaces have no link to the machine's network and vanish with the script.
The seed fixes clusters, faults and pauses; the step that a fault meets depends on timing.

Needs Linux with user namespaces, util-linux, iproute2 and nftables.
"""

import argparse
import json
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from itertools import count, cycle
from pathlib import Path

from harness.namespaces import Namespace, enter_own_network, namespace, require
from harness.nodes import Cluster, Node, running, set_flags
from harness.programs import (
    BINARY,
    ROOT,
    Failure,
    checked_binary,
    clean_up_on_sigterm,
    run,
    wait_until,
)

SILENCE_SECS = 1.5
# Faults last from no time to well beyond the silence limit plus a takeover.
HOLD_SECS = (0.0, 0.1, 0.5, 2.0, 4.5)
MAX_FAULTS_AT_ONCE = 3
BLACKOUT_CHANCE = 0.04
# Then the job is left to finish, so that a run sees many clusters.
FAULTS_PER_ROUND = 12
MAX_IDLE_ROUNDS = 5
FINISH_PATIENCE_SECS = 600
SHAPES = (
    {"ps": 1, "worker": 2},
    {"ps": 2, "worker": 3},
    {"chief": 1, "ps": 2, "worker": 2},
    {"coordinator": 1, "ps": 2, "worker": 2},
    {"coordinator": 1, "ps": 3, "worker": 2},
    {"worker": 3},
    {"chief": 1, "ps": 1, "worker": 1},
)


@dataclass(frozen=True)
class Job:
    config: str
    sets: str
    # Takes the binary, this job and the finished cluster. Returns what it has verified.
    audit: Callable[[str, "Job", Cluster], str]

    def flags(self) -> list[str]:
        return ["--config", str(ROOT / self.config), *set_flags(self.sets)]


class Arrivals:
    """Files of new ids for the counting job, in a folder that it follows."""

    def __init__(self, folder: Path, rng: random.Random) -> None:
        self.folder, self.rng, self.rows = folder, rng, 0
        folder.mkdir(parents=True)

    def add(self) -> None:
        ids = range(self.rows, self.rows + self.rng.choice([1, 30, 600]))
        hidden = self.folder / ".writing"
        hidden.write_text("id,target\n" + "".join(f"{each},1000000\n" for each in ids))
        hidden.rename(self.folder / f"{self.rows}.csv")
        self.rows = ids.stop


def audit_counts(binary: str, job: Job, cluster: Cluster) -> str:
    epochs = json.loads((ROOT / job.config).read_text())["train"]["epochs"]
    rows = ROOT / "data/count_rows.csv.gz"
    table = run(binary, "predict", "--model_dir", cluster.model_dir, rows).stdout
    visits = Counter(map(float, table.splitlines()[1:]))
    if visits != {epochs: cluster.summary()["rows_per_epoch"]}:
        raise Failure(f"after {epochs} epochs, the rows by their visits are {dict(visits)}")
    return f"all {visits[epochs]} rows trained exactly {epochs} times"


@cache
def undisturbed_digest(binary: str, job: Job) -> str:
    with tempfile.TemporaryDirectory() as folder:
        flags = [*job.flags(), "--set", "train.step_delay_ms=0", "--model_dir", folder]
        return str(json.loads(run(binary, *flags).stdout.splitlines()[-1])["weights_sha256"])


def audit_bits(binary: str, job: Job, cluster: Cluster) -> str:
    digest, expected = cluster.summary()["weights_sha256"], undisturbed_digest(binary, job)
    if digest != expected:
        raise Failure(f"weights_sha256 is {digest}, but {expected} in one undisturbed process")
    return f"weights_sha256 {digest[:12]} as in one undisturbed process"


def catch_up(binary: str, job: Job, cluster: Cluster, *more: str | Path) -> str:
    """Runs one process on the round's files. A file may have come after the cluster had given up."""
    sets = set_flags(f"data.train={cluster.model_dir.parent / 'files'} train.step_delay_ms=0")
    return run(binary, *job.flags(), *sets, "--model_dir", cluster.model_dir, *more).stdout


def audit_arrivals(binary: str, job: Job, cluster: Cluster) -> str:
    catch_up(binary, job, cluster)
    table = run(binary, "predict", "--model_dir", cluster.model_dir, cluster.model_dir.parent / "files").stdout
    visits = Counter(map(float, table.splitlines()[1:]))
    if visits != {1: cluster.summary()["rows_trained"]}:
        raise Failure(f"the rows of the files that arrived, by their visits, are {dict(visits)}")
    return f"all {visits[1]} rows of {cluster.summary()['follow']['files']} files trained once"


def audit_replay(binary: str, job: Job, cluster: Cluster) -> str:
    again = ["--set", f"data.replay={cluster.model_dir}", "--model_dir", f"{cluster.model_dir}-again"]
    expected = json.loads(catch_up(binary, job, cluster, *again).splitlines()[-1])["weights_sha256"]
    if (digest := cluster.summary()["weights_sha256"]) != expected:
        raise Failure(f"weights_sha256 is {digest}, but {expected} in a replay")
    return f"weights_sha256 {digest[:12]} as in a replay of its {cluster.summary()['follow']['files']} files"


FOLLOWING = "data.follow=true data.settle_secs=0.2 data.poll_secs=0.1 data.idle_secs=5 train.epochs=1 train.step_delay_ms=2"
JOBS = {
    "arrivals": Job("configs/count_rows.json", FOLLOWING, audit_arrivals),
    # Adam's steps depend on their numbers, so the bits show the files' order.
    "sync_arrivals": Job(
        "configs/count_rows.json",
        f"{FOLLOWING} train.mode=sync train.batches_per_step=3 optimizer.type=adam",
        audit_replay,
    ),
    "count_rows": Job("configs/count_rows.json", "", audit_counts),
    "sync_census": Job(
        "configs/census.json",
        "train.mode=sync train.batches_per_step=4 train.step_delay_ms=15",
        audit_bits,
    ),
    "backups": Job(
        "configs/census.json",
        "train.mode=sync train.batches_per_step=1 train.step_delay_ms=5",
        audit_bits,
    ),
    "bounded_staleness": Job("configs/count_rows.json", "train.max_staleness=2", audit_counts),
    "async_windows": Job(
        "configs/count_rows.json",
        "train.local_steps=4 train.window=sum train.wire=bf16",
        audit_counts,
    ),
    # With fewer lanes than most clusters have workers, the spare ones are backups.
    "sync_windows": Job(
        "configs/census.json",
        "train.mode=sync train.batches_per_step=2 train.local_steps=3 train.step_delay_ms=15"
        " evaluate.every_steps=20 evaluate.keep_best=true"
        " evaluate.reduce_on_plateau.patience=1 evaluate.reduce_on_plateau.factor=0.5",
        audit_bits,
    ),
    "lane_rates": Job(
        "configs/modes/sync_lane_rates.json",
        "train.lane_rates=[0.001,0.0001] train.max_steps=800 train.step_delay_ms=15"
        " log.watch_every_steps=1000",
        audit_bits,
    ),
}


class Machine:
    """A network namespace on the bridge."""

    def __init__(self, number: int, space: Namespace) -> None:
        self.ip = f"10.0.0.{number}"
        self.address = f"{self.ip}:2222"
        self.enter = space.enter
        cable = f"link add to{number} master switch up type veth peer name eth0 netns {space.pid}"
        run("ip", *cable.split())
        space.ip("link set eth0 up", f"address add {self.ip}/24 dev eth0")

    def nft(self, script: str) -> None:
        run(*self.enter, "nft", "-f", "-", input=script)

    def cut_off(self, others: list["Machine"], both_ways: bool) -> None:
        """Drops what comes from `others`, and with `both_ways` also what goes to them."""
        ips = ", ".join(other.ip for other in others)
        chains = [("input", "saddr"), ("output", "daddr")][: 1 + both_ways]
        rules = "".join(
            f"chain {hook}s {{ type filter hook {hook} priority 0; "
            f"ip {field} {{ {ips} }} counter drop; }}\n"
            for hook, field in chains
        )
        self.nft(f"table ip partition {{\n{rules}}}")

    def reconnect(self) -> bool:
        """Whether the partition dropped any packet."""
        words = run(*self.enter, "nft", "list", "table", "ip", "partition").stdout.split()
        self.nft("delete table ip partition")
        return any(word == "packets" and words[at + 1] != "0" for at, word in enumerate(words))


# A fault strikes one process, and returns its cure, which says whether the fault took effect.
Cure = Callable[[], bool]


@dataclass
class Target:
    node: Node
    machine: Machine
    others: list[Machine]


def kill(target: Target, _: random.Random) -> Cure:
    was_hit = target.node.kill()

    def restart() -> bool:
        if was_hit:
            target.node.start()
        return was_hit

    return restart


def terminate(target: Target, _: random.Random) -> Cure:
    node = target.node
    node.process.terminate()

    def restart() -> bool:
        wait_until(f"{node.name} to exit after SIGTERM", lambda: not node.is_alive())
        # A process that has only just started has no handler yet.
        was_hit = node.process.returncode in (128 + signal.SIGTERM, -signal.SIGTERM)
        if was_hit:
            node.start()
        return was_hit

    return restart


def freeze(target: Target, _: random.Random) -> Cure:
    was_hit = target.node.freeze()

    def wake() -> bool:
        target.node.wake()
        return was_hit

    return wake


def partition(target: Target, rng: random.Random) -> Cure:
    others = rng.sample(target.others, rng.choice([1, len(target.others)]))
    target.machine.cut_off(others, both_ways=rng.random() < 0.5)
    return target.machine.reconnect


FAULTS = {"SIGKILL": kill, "SIGTERM": terminate, "SIGSTOP": freeze, "partition": partition}


class Round:
    def __init__(
        self, cluster: Cluster, machines: list[Machine], rng: random.Random, add_file: Callable[[], None]
    ) -> None:
        self.cluster, self.rng, self.add_file = cluster, rng, add_file
        self.targets = [
            Target(node, machine, [other for other in machines if other is not machine])
            for node, machine in zip(cluster.nodes.values(), machines, strict=True)
        ]
        self.hits: Counter[str] = Counter()

    def check_exits(self) -> bool:
        """Whether all have exited. None may do so before the job has finished."""
        codes = {name: node.process.poll() for name, node in self.cluster.nodes.items()}
        for name, code in codes.items():
            if code is not None and (code != 0 or not self.cluster.has_finished()):
                last_words = self.cluster.nodes[name].events()[-1]["message"]
                raise Failure(f"{name} exited {code}: {last_words}")
        return None not in codes.values()

    def is_training(self) -> bool:
        """Waits for the job to make a step or to finish, and says which it did."""
        since = time.time()
        self.add_file()

        def has_news() -> bool:
            self.check_exits()
            return self.cluster.has_finished() or self.cluster.progress(since) is not None

        wait_until("training to move", has_news)
        return not self.cluster.has_finished()

    def strike(self) -> None:
        """A few faults that overlap, so that some meet a rollback or a takeover; rarely, all die."""
        rng = self.rng
        timeline = []
        is_blackout = rng.random() < BLACKOUT_CHANCE
        victims = len(self.targets) if is_blackout else rng.randint(1, MAX_FAULTS_AT_ONCE)
        for target in rng.sample(self.targets, victims):
            begin, kind = rng.uniform(0, 0.6), rng.choice(list(FAULTS))
            end = begin + rng.choice(HOLD_SECS) + 0.001
            if is_blackout:
                begin, end, kind = begin / 10, end + 0.1, "SIGKILL"
            timeline += [(begin, kind, target), (end, kind, target)]
        start = time.monotonic()
        cures: dict[str, tuple[Cure, bool]] = {}
        for at, kind, target in sorted(timeline, key=lambda entry: entry[0]):
            time.sleep(max(0, start + at - time.monotonic()))
            self.add_file()
            name = target.node.name
            if name not in cures:
                cure = FAULTS[kind](target, rng)
                cures[name] = (cure, not self.cluster.has_finished())
                self.note(f"{kind} {name}")
            else:
                cure, met_a_running_job = cures[name]
                if cure() and met_a_running_job:
                    self.hits[kind] += 1
                self.note(f"cured {name}")

    def note(self, message: str) -> None:
        with (self.cluster.model_dir.parent / "faults.txt").open("a") as file:
            now = time.time()
            print(
                f"{time.strftime('%T', time.gmtime(now))}.{int(now % 1 * 1000):03}",
                message,
                file=file,
            )


def play(
    binary: str, job: Job, machines: list[Machine], seed: int, wanted: int, folder: Path
) -> Counter[str]:
    """Runs one job to its end, and returns the faults that hit it."""
    rng = random.Random(seed)
    shape = SHAPES[seed % len(SHAPES)]
    used = machines[: sum(shape.values())]
    unplaced = iter(used)
    hosts = {role: [next(unplaced).address for _ in range(size)] for role, size in shape.items()}
    flags = job.flags() + set_flags(
        f"timeouts.silence_secs={SILENCE_SECS} log.every_secs=0 "
        f"checkpoint.every_secs={rng.choice([0.05, 0.5, 2])}"
    )
    arrivals = Arrivals(folder / "files", rng) if job.sets.startswith(FOLLOWING) else None
    if arrivals:
        flags += set_flags(f"data.train={arrivals.folder}")
    commands = {machine.address: [*machine.enter, binary, *flags] for machine in used}
    with running(folder, hosts, commands.__getitem__) as cluster:
        this = Round(cluster, used, rng, arrivals.add if arrivals else lambda: None)
        while this.is_training() and this.hits.total() < wanted:
            this.strike()
        wait_until("every process to exit", this.check_exits, FINISH_PATIENCE_SECS)
    verdict = job.audit(binary, job, cluster)
    recoveries = cluster.summary()["recoveries"]
    print(f"{shape}, {this.hits.total()} faults, {recoveries} rollbacks: {verdict}")
    return this.hits


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--faults", type=int, default=120, help="how many must hit a running job (default 120)")
    add("--seed", type=int, default=random.randrange(10**6), help="of round 1 (default random)")
    add("--job", choices=JOBS, action="append", help="only this job; repeatable")
    add("--binary", type=checked_binary, default=BINARY)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    require("nft")
    enter_own_network()
    clean_up_on_sigterm()
    run("ip", "link", "add", "name", "switch", "up", "type", "bridge")
    names = arguments.job or list(JOBS)
    share = -(-arguments.faults // len(names))
    by_job: Counter[str] = Counter()
    by_kind: Counter[str] = Counter()
    idle_rounds = 0
    with ExitStack() as stack:
        most = max(sum(shape.values()) for shape in SHAPES)
        machines = [Machine(1 + n, stack.enter_context(namespace())) for n in range(most)]
        seeds = count(arguments.seed)
        for name in cycle(names):
            if all(by_job[each] >= share for each in names):
                break
            if by_job[name] >= share:
                continue
            seed, folder = next(seeds), Path(tempfile.mkdtemp(prefix="gradwell-chaos-"))
            print(f"--job {name} --seed {seed}: ", end="", flush=True)
            try:
                wanted = min(FAULTS_PER_ROUND, share - by_job[name])
                hits = play(arguments.binary, JOBS[name], machines, seed, wanted, folder / name)
            except Failure as failure:
                sys.exit(f"FAILED: {failure}\nThe logs and the list of faults are in {folder}")
            shutil.rmtree(folder)
            by_job[name] += hits.total()
            by_kind += hits
            idle_rounds = 0 if hits else idle_rounds + 1
            if idle_rounds == MAX_IDLE_ROUNDS:
                sys.exit(f"{name} ends before a fault can hit it; give it a train.step_delay_ms")
    print(f"passed: {by_kind.total()} faults hit a running job, {dict(by_kind)}")


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(str(failure))
