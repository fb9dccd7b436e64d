"""The synthetic data of the fixtures. It is full of values that could be read in more than one way."""

import csv
import gzip
import io
import json
import math
import random
import struct
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import nibabel
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tensorboard.summary.writer.record_writer import RecordWriter

rng = random.Random(1)
pick = rng.choice

# The first nine are missing values by default, and the others only look like one.
NA_LIKE = ["?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None", "na", "-", "<NA>"]


def sometimes(value, *others):
    return pick(others) if rng.random() < 0.15 else value


def number(low, high):
    return round(rng.uniform(low, high), 2)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content.encode() if isinstance(content, str) else content
    if path.suffix == ".gz":
        content = gzip.compress(content, mtime=0)
    elif path.suffix == ".zst":
        content = pa.compress(content, "zstd", asbytes=True)
    path.write_bytes(content)


def as_csv(rows, delimiter=",", ending="\n"):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter, lineterminator=ending)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_parquet(rows, schema=None):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows, schema), file, row_group_size=50)
    return file.getvalue()


def as_tfrecord(rows):
    def varint(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    def field(tag, content):
        return varint(tag << 3 | 2) + varint(len(content)) + content

    def feature(key, value):
        items = value if isinstance(value, list) else [value]
        if isinstance(items[0], str):
            typed = field(1, b"".join(field(1, item.encode()) for item in items))
        elif isinstance(items[0], float):
            typed = field(2, field(1, struct.pack(f"<{len(items)}f", *items)))
        else:
            typed = field(3, field(1, b"".join(map(varint, items))))
        return field(1, field(1, key.encode()) + field(2, typed))

    file = io.BytesIO()
    for row in rows:
        present = [(key, value) for key, value in row.items() if value not in (None, [])]
        RecordWriter(file).write(field(1, b"".join(feature(*pair) for pair in present)))
    return file.getvalue()


def counting():
    """Each row has an id of its own, under the column names that Criteo's format dictates."""

    def rows(start, end):
        return [{"label": 1_000_000, "I1": row} for row in range(start, end)]

    # A skipped row shifts the numbers by which the holdout draws the later ones.
    write("count/a.csv", as_csv([*rows(0, 40), {"label": "", "I1": 999}, *rows(40, 130)]))
    write("count/b.parquet", as_parquet(rows(130, 250)))
    write("count/c.jsonl.zst", as_jsonl(rows(250, 300)))
    write("count/d.tfrecord.gz", as_tfrecord(rows(300, 350)))
    rest = "\t" * 12 + "\t68fd1e64" * 26
    write("count/e.tsv.gz", "".join(f"1000000\t{row}{rest}\n" for row in range(350, 400)))
    write("count-all.csv", as_csv(rows(0, 400)))


def customer(regions=(), blanks=("", "?")):
    age, plan = number(18, 80), pick(["basic", "plus", "Plus", "true", "1", "2.0", "007"])
    leaves = age / 80 + (plan == "basic") / 2 + rng.random() / 2 > 1.05
    return {
        "age": sometimes(age, *blanks),
        "spend": sometimes(number(-50, 900), *blanks),
        "plan": sometimes(plan, ""),
        "region": pick(["EU", "Zürich", "東京", *NA_LIKE, *regions]),
        "user": sometimes(pick(["7", "7.0", "07", "1e3", "TRUE", "true", "a, b", "é"]), *NA_LIKE),
        "shop": sometimes(rng.randrange(9), -1, *blanks),
        "device": pick([2**63 + 5, -7, 2**53 + 1, 0, 12]),
        "tags": "|".join(
            pick(["red", "green", "NA", "None", "1.0"]) for _ in range(pick([0, 1, 3]))
        ),
        # The class that sorts second, and so is the positive one, is the common and dull one.
        "status": "churned" if leaves else "stayed",
    }


def customers():
    blanks = ("", *NA_LIKE[:9])
    write("customers.csv", as_csv([customer(blanks=blanks) for _ in range(300)]))
    write("customers-later.csv", as_csv([customer(["Asia", "Oslo"] * 2) for _ in range(200)]))
    write("customers-new.csv", as_csv([customer(["Oslo", "Mars"]) for _ in range(50)]))
    spellings = {
        "age": blanks,
        "plan": ["TRUE", "1.0", "2", "BASIC", "basic.", " plus ", "PLUS", "7", "gold"],
        "region": [*NA_LIKE, "Zu\u0308rich", "eu", "none", "Null"],
        "user": [*NA_LIKE, "e\u0301", " 7 ", "True", "1000", "unseen"],
        "shop": ["3.0", "-1.0", "NA"],
        "spend": ["(12)", "12-", "1e2", "+5", "1,234.5"],
        "tags": ["['red', 'None']", "red||green", "RED|1"],
    }
    odd = [customer() | {key: cell} for key, cells in spellings.items() for cell in cells]
    write("customers-odd.csv", as_csv(odd))


def typed():
    schema = pa.schema(
        {
            "flag": pa.bool_(),
            "float_id": pa.float64(),
            "ratio": pa.float32(),
            "count": pa.int32(),
            "big": pa.uint64(),
            "price": pa.decimal128(7, 2),
            "word": pa.string(),
            "digits": pa.string(),
            "day": pa.date32(),
            "at": pa.timestamp("ms", "Asia/Tokyo"),
            "key": pa.uuid(),
            "user": pa.struct({"age": pa.int8()}),
            "vector": pa.list_(pa.float32()),
            "counts": pa.map_(pa.string(), pa.float64()),
            "bought": pa.bool_(),
        }
    )

    def row():
        flag, ratio = pick([True, False]), pick([0.1, 0.7, 2.0, -0.0, 1e-7, 3.25])
        cells = {
            "flag": flag,
            "float_id": sometimes(pick([0.0, 1.0, 7.0, 250.0, -1.0, 1e15]), math.nan),
            "ratio": sometimes(ratio, math.nan),
            "count": pick([-1, 0, 7, 10, 9]),
            "big": pick([2**64 - 2, 2**63, 3]),
            "price": Decimal(pick(["-0.05", "1.50", "20.00", "0.00"])),
            "word": pick(["", " pad ", "e\u0301", "word", *NA_LIKE]),
            "digits": pick(["1", "2.5", " 3 ", "NA"]),
            "day": date(2031, 1, pick([2, 3, 30])),
            "at": datetime(2031, 1, 2, pick([0, 23]), 45, 0, pick([0, 250_000]), UTC),
            "key": uuid.UUID(int=pick([1, 0xABCDEF << 100])).bytes,
            "user": {"age": sometimes(rng.randrange(90), None)},
            "vector": [number(0, 1), sometimes(number(0, 9), None)],
            "counts": [
                (key, number(0, 2)) for key in rng.sample(["a", "b", "NA"], pick([0, 1, 2]))
            ],
        }
        bought = flag + ratio / 3 + rng.random() > 1.2
        return {key: sometimes(cell, None) for key, cell in cells.items()} | {"bought": bought}

    for name, rows in [("typed/site=1", 100), ("typed/site=NA", 100), ("typed-new/site=1", 50)]:
        write(f"{name}/part.parquet", as_parquet([row() for _ in range(rows)], schema))
    # A model trained on Parquet is asked about the same values as a CSV file spells them.
    plain = {
        "flag": "true",
        "float_id": "7",
        "ratio": "0.1",
        "count": "7",
        "big": "3",
        "price": "1.50",
        "word": "word",
        "digits": "1",
        "day": "2031-01-02",
        "at": "2031-01-02 23:45:00",
        "key": str(uuid.UUID(int=1)),
        "user.age": "40",
        "vector": "[0.5, 2]",
        "counts.key": "['a']",
        "counts.value": "[1.5]",
        "site": "1",
        "bought": "true",
    }
    others = [
        ("flag", "True"),
        ("flag", "1"),
        ("float_id", "7.0"),
        ("ratio", "2"),
        ("ratio", "2.0"),
        ("count", "7.0"),
        ("price", "1.5"),
        ("at", "2031-01-02 23:45:00.250"),
        ("bought", "False"),
    ]
    write("typed-new.csv", as_csv([plain, *(plain | {key: cell} for key, cell in others)]))


def dates():
    def row():
        at = datetime(2031, 1, 1, tzinfo=UTC) + timedelta(minutes=rng.randrange(500_000))
        born = date(1950, 1, 1) + timedelta(days=rng.randrange(15_000))
        return {
            "zoned": sometimes(at, None),
            "naive": at.replace(tzinfo=None) + timedelta(hours=5),
            "day": sometimes(born, None),
            "written": at.strftime(pick(["%d/%m/%Y", "%d/%m/%Y %I:%M %p", "%d/%m/%Y, %H:%M"])),
            "sales": round(math.exp(at.hour / 8 + at.weekday() / 4 + rng.random()), 2),
            "busy": "yes" if at.hour > 14 else "no",
        }

    def as_text(row):
        zone = pick(["", "Z", "+09:00", "-0800", " UTC"])
        return row | {"zoned": row["zoned"] and row["zoned"].strftime("%Y-%m-%dT%H:%M:%S") + zone}

    schema = pa.schema(
        {
            "zoned": pa.timestamp("us", "America/New_York"),
            "naive": pa.timestamp("ns"),
            "day": pa.date32(),
            "written": pa.string(),
            "sales": pa.float64(),
            "busy": pa.string(),
        }
    )
    for name, rows in [("dates", 80), ("dates-new", 30)]:
        write(f"{name}.parquet", as_parquet([row() for _ in range(rows)], schema))
        write(f"{name}.csv", as_csv([as_text(row()) for _ in range(rows)]))


def spreadsheet():
    def row():
        price = number(0, 3000)
        written = f"{price:,.2f} €".translate(str.maketrans(",.", ".,"))
        return {
            "Preis": sometimes(written, "k.A.", "-999"),
            "Größe": f"{number(0, 9)}%".replace(".", ","),
            "Stadt": pick(["Köln", "Gießen", "NA", "?", "k.A.", "Bad; Ems"]),
            "Gewicht": pick(["1", "0,5", "2"]),
            # As numbers, these classes sort otherwise than as text.
            "Note": ["2", "9", "10"][int(price / 1001)] + pick(["", "."]),
        }

    for name, rows in [("sheet.csv", 150), ("sheet-new.csv", 30)]:
        table = as_csv([row() for _ in range(rows)], ";", "\r\n")
        write(name, f"Übersicht\r\n{table}# Ende\r\n".encode("cp1252"))


def clicks():
    def row():
        history = [f"item {int(rng.paretovariate(0.7))}" for _ in range(pick([0, 1, 2, 4]))]
        price = number(0, 5)
        return {
            "user": sometimes(f"üser {int(rng.paretovariate(0.4))}", None),
            "item": f"item {int(rng.paretovariate(0.7))}",
            "history": history,
            "dwell": [number(0, 2) for _ in history],
            "slot": pick([0.5, 1.0, 0.1]),
            "price": sometimes(price, None),
            "clicked": int(price + len(history) + rng.random() < 4),
        }

    write("clicks.jsonl", as_jsonl(row() for _ in range(120)))
    write("clicks.tfrecord", as_tfrecord([row() for _ in range(80)]))
    write("clicks-new.jsonl", as_jsonl(row() for _ in range(50)))
    write("clicks-new.tfrecord", as_tfrecord([row() for _ in range(20)]))
    odd = [row() | {"slot": slot} for slot in [1, "1.0", "1", 0.10, True, math.nan, "NA"]]
    write("clicks-odd.jsonl", as_jsonl(odd))


def sparse():
    def line():
        indices = sorted(rng.sample(range(1, 30), 4))
        pairs = " ".join(f"{index}:{number(0, 2)}" for index in indices)
        return f"{'+1' if sum(indices) > 60 else '-1'} qid:{rng.randrange(4)} {pairs}\n"

    for name, rows in [("sparse.svm", 200), ("sparse-new.svm", 40)]:
        write(name, "".join(line() for _ in range(rows)))


def stripes(kind, side, channels):
    def pixel(y, x):
        return 150 * ([y, x, x + y][kind] % 2) + rng.randrange(100)

    return bytes(pixel(y, x) for y in range(side) for x in range(side) for _ in range(channels))


def pictures():
    for kind, name in enumerate(["rows", "columns", "checks"]):
        for index in range(8):
            side, file = pick([6, 8]), io.BytesIO()
            Image.frombytes("RGB", (side, side), stripes(kind, side, 3)).save(file, "PNG")
            write(f"pictures/{name}/{index}.png", file.getvalue())
    for name, rows in [("train", 90), ("test", 50)]:
        kinds = [rng.randrange(3) for _ in range(rows)]
        images = b"".join(stripes(kind, 6, 1) for kind in kinds)
        write(f"{name}-images-idx3-ubyte", struct.pack(">4I", 0x803, rows, 6, 6) + images)
        # Labels that say nothing of the picture make the evaluation worse, so training stops early.
        labels = [pick([kind, rng.randrange(3)]) if name == "test" else kind for kind in kinds]
        write(f"{name}-labels-idx1-ubyte", struct.pack(">2I", 0x801, rows) + bytes(labels))


def deep_photos():
    """Of 16 bits, among files that the release passed over, skipped or read in part."""
    table = ["picture"]

    def save(name, image, is_read=False, **options):
        Path("deep", name).parent.mkdir(parents=True, exist_ok=True)
        image.save(f"deep/{name}", **options)
        if is_read:
            table.append(f"deep/{name}")

    def plain(kind):
        return Image.frombytes("L", (6, 6), stripes(kind, 6, 1))

    for kind, name in enumerate(["rows", "columns"]):
        for index in range(8):
            levels = [256 * level + rng.randrange(256) for level in stripes(kind, 8, 1)]
            save(f"{name}/{index}.png", Image.fromarray(np.uint16(levels).reshape(8, 8)), True)
        for ending in ["webp", "bmp", "tif", "gif"]:
            save(f"{name}/3.{ending}", plain(kind))
    save("rows/2-moving.png", plain(0), True, save_all=True, append_images=[plain(1)])
    save("columns/2-misnamed.png", plain(1), format="GIF")
    write("deep.csv", "\n".join(table) + "\n")


def scans():
    for kind, name in enumerate(["rows", "columns"]):
        for index in range(8):
            voxels = np.int16(list(stripes(kind, 5, 5))).reshape(5, 5, 5)
            affine = np.diag([pick([-1.0, 1.0]), -1, 1, 1])[[*rng.sample(range(3), 3), 3]]
            write(f"scans/{name}/{index}.nii.gz", nibabel.Nifti1Image(voxels, affine).to_bytes())


def write_all():
    """Into the working directory."""
    tables = [counting, customers, typed, dates, spreadsheet, clicks, sparse]
    for part in [*tables, pictures, deep_photos, scans]:
        rng.seed(part.__name__)
        part()
