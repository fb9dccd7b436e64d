"""The workloads' sizes, and where the peers and their data lie."""

import os
from dataclasses import dataclass
from pathlib import Path

_DEFAULT_HOME = Path(os.environ.get("TMPDIR") or "/tmp", "gradwell-peers")
HOME = Path(os.environ.get("GRADWELL_PEERS_HOME") or _DEFAULT_HOME).absolute()

BATCH = {"toy": 1, "mlp": 128, "cnn": 64, "ctr": 512, "mobilenet": 32}
CTR_ROWS = 262_144
EMBEDDING_DIM = 16


@dataclass(frozen=True)
class Array:
    """A headerless file of rows, which numpy and a TensorFlow graph can both read."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def path(self) -> Path:
        return HOME / "data" / f"{self.name}.bin"


FASHION_TRAIN = (
    Array("train-images", "uint8", (60_000, 784)),
    Array("train-labels", "int64", (60_000,)),
)
FASHION_TEST = (
    Array("t10k-images", "uint8", (10_000, 784)),
    Array("t10k-labels", "int64", (10_000,)),
)
CTR = (
    Array("ctr-labels", "float32", (CTR_ROWS,)),
    Array("ctr-floats", "float32", (CTR_ROWS, 13)),
    Array("ctr-ids", "int32", (CTR_ROWS, 26)),
)
INPUTS = {"mlp": FASHION_TRAIN, "cnn": FASHION_TRAIN, "ctr": CTR}


def command(module: str) -> list[str]:
    """The words that run a module of this package with the interpreter of its framework."""
    python = HOME / ("tf" if module.startswith("tf") else "torch") / "bin/python"
    return [str(python), "-BP", "-m", f"bench.peers.{module}"]
