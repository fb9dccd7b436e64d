"""Ranks all items for each user, and prints how often the held-out one is among the first ten.

Reads users.parquet and items.parquet from predict, and users.jsonl. Needs pyarrow.
"""

import json
from pathlib import Path

import numpy as np
from pyarrow import parquet

FOLDER, USERS_AT_ONCE = Path(__file__).parent, 512


def halves(file: str) -> list[np.ndarray]:
    table = parquet.read_table(FOLDER / file)
    columns = [table[name] for name in table.column_names if name.startswith("prediction")]
    return np.hsplit(np.column_stack(columns).astype(np.float32), 2)


users, items = halves("users.parquet")[0], halves("items.parquet")[1]
rows = [json.loads(line) for line in (FOLDER / "users.jsonl").read_text().splitlines()]
hits = 0
for start in range(0, len(rows), USERS_AT_ONCE):
    part = slice(start, start + USERS_AT_ONCE)
    for row, scores in zip(rows[part], users[part] @ items.T, strict=True):
        # What the user already has is not offered again.
        scores[row["history"]] = -np.inf
        # A tie counts against the held-out item, so that equal vectors score nothing.
        hits += int(len(scores) - np.count_nonzero(scores < scores[row["next"]]) <= 10)
print(f"HR@10 {hits / len(rows):.4f}")
