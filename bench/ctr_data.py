"""Writes the ctr workload as CSV with the header label,f0..f12,c0..c25. Needs only numpy."""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np

FLOATS = 13
COLUMNS = 26
IDS = 100_000
ZIPF_EXPONENT = 1.05
TRUTH_SEED = 2024


def generate(rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns labels, floats and ids. Every seed draws its labels from the same hidden model."""
    truth = np.random.default_rng(TRUTH_SEED)
    float_weights = truth.normal(0.0, 0.3, FLOATS)
    id_weights = truth.normal(0.0, 0.3, (COLUMNS, IDS))

    cumulative = np.cumsum(np.arange(1, IDS + 1) ** -ZIPF_EXPONENT)
    cumulative /= cumulative[-1]
    draws = np.random.default_rng(seed)
    ids = np.searchsorted(cumulative, draws.random((rows, COLUMNS))).astype(np.int32)
    floats = draws.normal(size=(rows, FLOATS)).round(4).astype(np.float32)
    logits = floats @ float_weights + id_weights[np.arange(COLUMNS), ids].sum(axis=1) - 1.0
    labels = draws.random(rows) < 1.0 / (1.0 + np.exp(-logits))
    return labels.astype(np.float32), floats, ids


def write(file: Path, rows: int, seed: int = 0) -> None:
    header = ["label", *(f"f{i}" for i in range(FLOATS)), *(f"c{i}" for i in range(COLUMNS))]
    np.savetxt(
        file,
        np.column_stack(generate(rows, seed)),
        fmt=["%d"] + ["%.4f"] * FLOATS + ["%d"] * COLUMNS,
        delimiter=",",
        header=",".join(header),
        comments="",
    )


def main(parser: ArgumentParser) -> bool:
    parser.add_argument("rows", type=int)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="use another for held-out rows")
    args = parser.parse_args()
    if args.rows < 1:
        parser.error("rows must be at least 1")
    write(args.out, args.rows, args.seed)
    return True
