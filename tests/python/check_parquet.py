"""Writes Parquet files with pyarrow (`write`), and compares read.json with its reading (`compare`).

read.json has, by path, the column names and the text of the cells that gradwell found.
"""

import datetime as dt
import json
import math
import sys
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ITEM_MARK = "\x1f"


def write() -> None:
    instant = dt.datetime.fromisoformat("1969-07-20 20:17:40.250")
    amounts = [Decimal("-0.05"), None, Decimal("1234.50")]
    table = pa.table(
        {
            "text": ["Zürich", None, " padded "],
            "category": pa.array(["a", "b", None]).dictionary_encode(),
            "flag": [True, None, False],
            "small": pa.array([255, 0, None], pa.uint8()),
            "unsigned": pa.array([2**32 - 1, 0, None], pa.uint32()),
            "large": pa.array([2**64 - 2, 0, None], pa.uint64()),
            "half": np.array([0.5, np.nan, -2], np.float16),
            "single": np.array([0.1, np.nan, 1e30], np.float32),
            "day": [instant.date(), None, dt.date(2031, 1, 2)],
            "clock": [instant.time(), None, dt.time(1, 2)],
            "millis": pa.array([instant, None, instant], pa.timestamp("ms", "UTC")),
            "tokyo": pa.array([instant, None, instant], pa.timestamp("us", "Asia/Tokyo")),
            "wait": pa.array([1500, None, -20], pa.duration("ms")),
            "long_wait": pa.array([3 * 10**12, None, 0], pa.duration("ns")),
            "nanos": pa.array([instant, None, instant], pa.timestamp("ns")),
            "amount": pa.array(amounts, pa.decimal128(8, 2)),
            "huge": pa.array(amounts, pa.decimal256(70, 45)),
            "key": pa.array([uuid.UUID(int=2**100 + 7).bytes, None, None], pa.uuid()),
            "nothing": pa.nulls(3),
            "ids": [[None, 1, None, -2], None, []],
            "fixed": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
            "grid": [[[1, 2], [], [3]], [None], None],
            "user": [{"age": 3, "home": {"tags": ["a", "b"]}}, {"age": None, "home": None}, None],
            "seen": [[{"id": 1, "weight": 0.5}, {"id": 2, "weight": None}], [], None],
            "counts": pa.array([[("a", 1), ("b", 2)], [], None], pa.map_(pa.string(), pa.int8())),
        }
    )
    pq.write_table(table, "plain")
    pq.write_table(table, "groups", row_group_size=2, data_page_version="2.0", compression="zstd")
    old = {"use_deprecated_int96_timestamps": True, "use_compliant_nested_type": False}
    pq.write_table(table.drop_columns("tokyo"), "old", store_decimal_as_integer=True, compression="gzip", **old)
    parts = pa.table({"x": [1, 2, 3], "city": ["a/b c", "c=d", None], "hour": [7, 7, 7]})
    pq.write_to_dataset(parts.slice(0, 2), "parts", partition_cols=["city", "hour"])
    # Pages that straddle the pieces in which a column is fetched.
    lists = np.random.default_rng(0).integers(0, 2**60, (3000, 100)).tolist()
    pq.write_table(pa.table({"ids": lists}), "long", data_page_size=300_000)
    # Only its checksum tells that one number has changed.
    checked = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    pq.write_table(pa.table({"x": [1.5, 2.5]}), "damaged", **checked)
    whole = Path("damaged").read_bytes()
    Path("damaged").write_bytes(whole.replace(np.float64(2.5).tobytes(), np.float64(3.5).tobytes()))


def leaves(name: str, kind: pa.DataType, items: list[Any]) -> dict[str, list[Any]]:
    """One row's items in each column that lies under `name`."""
    if pa.types.is_map(kind):
        pairs = [{"key": key, "value": value} for item in items for key, value in item or []]
        return leaves(name, pa.struct({"key": kind.key_type, "value": kind.item_type}), pairs)
    if pa.types.is_struct(kind):
        found = {}
        for field in kind:
            inner = [item and item[field.name] for item in items]
            found |= leaves(f"{name}.{field.name}", field.type, inner)
        return found
    if pa.types.is_nested(kind):
        return leaves(name, kind.value_type, [each for item in items for each in item or []])
    return {name: items}


def agrees(text: str, value: Any) -> bool:
    match value:
        case None:
            return not text
        case bool():
            return text == str(value).lower()
        case float() | Decimal():
            return math.isclose(float(text), value, rel_tol=1e-7) if text else math.isnan(value)
        case dt.datetime():
            read = dt.datetime.fromisoformat(text)
            # pyarrow gives no zone to Spark's INT96, which is an instant all the same.
            return read == value.replace(tzinfo=value.tzinfo or read.tzinfo) and (
                read.utcoffset() == value.utcoffset() or not value.tzinfo
            )
        case dt.timedelta():
            return float(text) == value.total_seconds()
        case dt.time():
            return dt.time.fromisoformat(text) == value
        case bytes():
            return text == value.decode().strip()
    return text == str(value).strip()


def compare() -> None:
    for path, read in json.loads(Path("read.json").read_text(encoding="utf-8")).items():
        table = pq.read_table(path)
        for cells, row in zip(read["rows"], table.to_pylist(), strict=True):
            expected = {}
            for field in table.schema:
                expected |= leaves(field.name, field.type, [row[field.name]])
            assert read["names"] == list(expected), (path, read["names"])
            for cell, (name, items) in zip(cells, expected.items(), strict=True):
                pairs = zip(cell.split(ITEM_MARK), items or [None], strict=True)
                assert all(agrees(*pair) for pair in pairs), (path, name, cell, items)


if __name__ == "__main__":
    {"write": write, "compare": compare}[sys.argv[1]]()
