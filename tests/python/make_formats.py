"""Writes the rows of configs/count_rows.json in each format. Usage: make_formats.py ROWS."""

import gzip
import struct
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tensorboard.summary.writer.record_writer import RecordWriter

TARGET = 1_000_000
ids = range(int(sys.argv[1]))


def field(tag: int, content: bytes) -> bytes:
    return bytes([tag << 3 | 2, len(content)]) + content


def feature(key: str, number: float) -> bytes:
    floats = field(2, field(1, struct.pack("<f", number)))
    return field(1, field(1, key.encode()) + field(2, floats))


table = pa.table({"id": ids, "target": [TARGET] * len(ids), "day": [row % 3 for row in ids]})
pq.write_to_dataset(table, "parts", partition_cols=["day"], row_group_size=70)
with gzip.open("rows.tfrecord.gz", "wb") as file:
    writer = RecordWriter(file)
    for row in ids:
        writer.write(field(1, feature("id", row) + feature("target", TARGET)))
Path("rows.svm").write_text("".join(f"{TARGET} {row}:1\n" for row in ids))
rest = "\t" * 12 + "\t68fd1e64" * 26
Path("rows.tsv").write_text("".join(f"{TARGET}\t{row}{rest}\n" for row in ids))
