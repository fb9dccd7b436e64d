"""Measures how fast one core parses and encodes a table, and prints a line of JSON.

`gradwell eval` reads a file into batches, for a linear regression. The time is its CPU time, start
and file reads included, and the best of five runs. One file is Criteo-shaped text with 39 features.
The others hold 400,000 x 33 floats, of 64 and of 32 bits, as CSV and as Parquet with pyarrow's
defaults. The targets are 200 MB/s for the text, and for Parquet a quarter of the time of CSV.
"""

import json
import os
import random
import tempfile
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from harness.programs import run

from bench import flags
from bench.runs import children_seconds

DISTINCT_ROWS = 20_000
RUNS = 5
FLOAT_ROWS, FLOAT_COLUMNS = 400_000, 33
MIN_TEXT_MB_PER_SECOND = 200
MAX_PARQUET_SHARE = 0.25


def row(draw: random.Random) -> str:
    """As in Criteo's logs, counts have a long tail, and about a sixth of the cells are empty."""
    counts = [str(int(draw.lognormvariate(2, 2))) * (draw.random() > 0.25) for _ in range(13)]
    hashes = [f"{draw.getrandbits(32):08x}" * (draw.random() > 0.12) for _ in range(26)]
    return "\t".join([str(int(draw.random() < 0.25)), *counts, *hashes]) + "\n"


def cpu_seconds(command: list[str], folder: Path) -> float:
    before = children_seconds()
    run(*command, cwd=folder)
    return children_seconds() - before


def float_seconds(binary: str, bits: int, folder: Path) -> dict[str, float]:
    """By format. The last column is the label."""
    names = [f"x{number}" for number in range(FLOAT_COLUMNS)]
    floats = np.random.default_rng(0).normal(size=(FLOAT_COLUMNS, FLOAT_ROWS))
    table = pa.table(list(floats.astype(f"float{bits}")), names)
    pyarrow.csv.write_csv(table.slice(0, 512), folder / "few.csv")
    pyarrow.csv.write_csv(table, folder / "floats.csv")
    pyarrow.parquet.write_table(table, folder / "floats.parquet")
    job = {
        "data": {"train": "few.csv", "label": {"column": names[-1], "type": "number"}},
        "features": [{"name": "x", "type": "numeric", "columns": names[:-1]}],
        "model": {"preset": "linear"},
        "train": {"max_steps": 1, "batch_size": 512},
    }
    (folder / "floats.json").write_text(json.dumps(job))
    model = ["--model_dir", f"floats{bits}"]
    cpu_seconds([binary, "--config", "floats.json", *model], folder)
    scores = {form: [binary, "eval", *model, f"floats.{form}"] for form in ("csv", "parquet")}
    return {
        form: round(min(cpu_seconds(score, folder) for _ in range(RUNS)), 3)
        for form, score in scores.items()
    }


def main(parser: ArgumentParser) -> bool:
    parser.add_argument("--megabytes", type=int, default=200, help="of text; default 200")
    args = flags.parse_with_binary(parser)
    binary, draw = args.binary, random.Random(0)
    text = "".join(row(draw) for _ in range(DISTINCT_ROWS))
    repeats = max(1, args.megabytes * 10**6 // len(text))
    counts = [f"I{number}" for number in range(1, 14)]
    job = {
        "data": {"train": "small.tsv", "label": {"type": "number"}},
        "features": [
            {"name": "counts", "type": "numeric", "columns": counts, "log": True},
            *({"name": f"C{number}", "type": "hashed"} for number in range(1, 27)),
        ],
        "model": {"preset": "linear", "inputs": ["counts"]},
        "train": {"max_steps": 1, "batch_size": 512},
    }
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(job))
        (folder / "small.tsv").write_text(text)
        (folder / "large.tsv").write_text(text * repeats)
        cpu_seconds([binary, "--config", "job.json", "--model_dir", "model"], folder)
        score = [binary, "eval", "--model_dir", "model", "large.tsv"]
        seconds = min(cpu_seconds(score, folder) for _ in range(RUNS))
        floats = {f"float{bits}_seconds": float_seconds(binary, bits, folder) for bits in (64, 32)}
    result = {
        "mb_per_second": round(len(text) * repeats / 1e6 / seconds, 1),
        "rows_per_second": round(DISTINCT_ROWS * repeats / seconds),
    }
    print(json.dumps(result | floats))
    shares = [each["parquet"] / each["csv"] for each in floats.values()]
    return result["mb_per_second"] >= MIN_TEXT_MB_PER_SECOND and max(shares) <= MAX_PARQUET_SHARE
