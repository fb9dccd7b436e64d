"""The jobs whose speed is measured, and the clusters that they run on."""

import random
import struct
from collections.abc import Callable
from pathlib import Path

from harness.programs import ROOT

from bench.peers.spec import BATCH, CTR_ROWS
from bench.runs import Shape, Workload

STEADY: dict[str, object] = {"optimizer.schedule": "null"}
# The peers do not print the toy's values either.
TOY = Workload(ROOT / "configs/toy.json", 10_000, {"log.watch_every_steps": 10**9})
MLP = Workload(ROOT / "configs/fashion_mlp.json", 400, STEADY)
CNN = Workload(ROOT / "configs/fashion_cnn.json", 100, STEADY)


def ctr(folder: Path) -> Workload:
    from bench import ctr_data  # Needs numpy, which no other workload does.

    ctr_data.write(folder / "ctr.csv", CTR_ROWS)
    return Workload(ROOT / "configs/ctr.json", 200, {"data.train": folder / "ctr.csv"})


def mobilenet(folder: Path) -> Workload:
    images, count = folder / "random-images-idx4-ubyte", 1280
    header = struct.pack(">HBB4I", 0, 8, 4, count, 96, 96, 3)
    images.write_bytes(header + random.randbytes(count * 96 * 96 * 3))
    labels = struct.pack(">HBBI", 0, 8, 1, count) + bytes(row % 10 for row in range(count))
    (folder / "random-labels-idx1-ubyte").write_bytes(labels)
    settings = {"data.train": images, "data.eval": "null", "train.batch_size": BATCH["mobilenet"]}
    settings |= {"model": '{"preset": "mobilenet_v2", "dropout": 0.2}'}
    return Workload(CNN.config, 8, STEADY | settings)


# Each writes into the folder the files that gradwell reads, where a peer has its data in memory.
MAKERS: dict[str, Callable[[Path], Workload]] = {
    "toy": lambda _: TOY,
    "mlp": lambda _: MLP,
    "ctr": ctr,
    "cnn": lambda _: CNN,
    "mobilenet": mobilenet,
}
CASES = {
    "toy": ("toy", Shape(1, 1)),
    "mlp": ("mlp", Shape(1, 2)),
    "ctr": ("ctr", Shape(1, 2)),
    "cnn": ("cnn", Shape(1, 2)),
    "mlp-sync": ("mlp", Shape(0, 2)),
} | {f"{name}-alone": (name, Shape(0, 1)) for name in ("mlp", "ctr", "cnn", "mobilenet")}


def prepare(cases: list[str], folder: Path) -> dict[str, Workload]:
    """The workloads of these cases, by name."""
    return {name: MAKERS[name](folder) for name in {CASES[case][0] for case in cases}}
