"""Writes the data files once, so that no peer pays for decoding or generating them."""

import gzip
import sys
from pathlib import Path

import numpy as np

from bench import ctr_data
from bench.peers import spec


def save(array: spec.Array, values: np.ndarray) -> None:
    array.path.parent.mkdir(exist_ok=True)
    values.astype(array.dtype).reshape(array.shape).tofile(array.path)


def read_idx(path: Path) -> np.ndarray:
    raw = gzip.decompress(path.read_bytes())
    dimensions = raw[3]
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * dimensions)


def main(fashion_dir: Path) -> None:
    for array in spec.FASHION_TRAIN + spec.FASHION_TEST:
        save(array, read_idx(next(fashion_dir.glob(f"{array.name}-idx?-ubyte.gz"))))
    for array, values in zip(spec.CTR, ctr_data.generate(spec.CTR_ROWS)):
        save(array, values)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
