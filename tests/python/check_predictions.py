"""Reads what `predict` writes with each format's own reader. Usage: check_predictions.py BINARY."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CLASSES = ["-1", "=1+2", "Zürich"]
# Each with its spelling in CSV.
NOTES = {"@home": "'@home", "-7": "-7", 'a,"b"\nc': 'a,"b"\nc', "": "", "n" * 9000: "n" * 9000}
# The long notes fill more than one row group.
ROWS = 25_000
BAD_EVERY = 1001


def gradwell(words: str) -> bytes:
    return subprocess.run([sys.argv[1], *words.split()], check=True, stdout=subprocess.PIPE).stdout


def write_csv(name: str, rows: list[list[object]]) -> None:
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def main() -> None:
    write_csv("train.csv", [["x", "y"], *([row % 3, CLASSES[row % 3]] for row in range(60))])
    job = {
        "data": {"train": "train.csv", "label": {"column": "y", "type": "class"}},
        "features": [{"name": "x", "type": "identity", "size": 3}],
        "model": {"preset": "linear"},
        "optimizer": {"type": "sgd", "learning_rate": 1},
        "train": {"epochs": 10},
    }
    Path("job.json").write_text(json.dumps(job))
    gradwell("--config job.json --model_dir model")

    notes = [list(NOTES)[row % len(NOTES)] for row in range(ROWS)]
    xs = [row % 3 if row % BAD_EVERY else "none" for row in range(ROWS)]
    write_csv("new.csv", [["=note", "x"], *map(list, zip(notes, xs, strict=True))])
    predict = f"predict --model_dir model --keep =note --max_bad_rows {ROWS} --format"
    file = pq.ParquetFile(io.BytesIO(gradwell(f"{predict} parquet new.csv")))
    table = file.read()
    lines = [json.loads(line) for line in gradwell(f"{predict} jsonl new.csv").splitlines()]
    header, *cells = csv.reader(io.StringIO(gradwell(f"{predict} csv new.csv").decode()))

    names = ["=note", "prediction", *(f"probability_{name}" for name in CLASSES)]
    assert file.num_row_groups > 1
    assert table.schema.types == [pa.string()] * 2 + [pa.float32()] * 3
    assert table.column_names == list(lines[0]) == names and header == ["'=note", *names[1:]]
    for note, x, typed, line, row in zip(notes, xs, table.to_pylist(), lines, cells, strict=True):
        label = CLASSES[x] if isinstance(x, int) else None
        assert typed["=note"] == line["=note"] == (note or None) and row[0] == NOTES[note]
        assert typed["prediction"] == line["prediction"] == label
        assert row[1] == {None: "", "=1+2": "'=1+2"}.get(label, label)
        for name, text in zip(names[2:], row[2:], strict=True):
            if label is None:
                assert (typed[name], line[name], text) == (None, None, "")
            else:
                assert np.float32(typed[name]) == np.float32(line[name]) == np.float32(text)

    write_csv("none.csv", [["=note", "x"]])
    empty = pq.read_table(io.BytesIO(gradwell(f"{predict} parquet none.csv")))
    assert (empty.num_rows, empty.column_names) == (0, names)


if __name__ == "__main__":
    main()
