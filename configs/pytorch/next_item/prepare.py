"""Writes users.jsonl and items.jsonl from lines of "user item item ...", oldest item first.

Each user's last item is held out as `next`, which only rank.py reads.
"""

import json
from argparse import ArgumentParser
from pathlib import Path

parser = ArgumentParser(description=__doc__)
parser.add_argument("sequences", type=Path)
lines = parser.parse_args().sequences.read_text(encoding="utf-8").splitlines()
folder = Path(__file__).parent
longest = json.loads((folder / "job.json").read_text())["model"]["args"]["longest"]

numbers: dict[str, int] = {}
users: list[dict] = []
for words in map(str.split, lines):
    # One item to start from, one to learn and one to hold out.
    if len(words) > 3:
        *history, last = (numbers.setdefault(item, len(numbers)) for item in words[1:])
        users.append({"user": words[0], "history": history[-longest:], "next": last})
if not users:
    parser.error("no line has a user and three items")
# A history of one item makes predict give that item's vector.
items: list[dict] = [{"item": item, "history": [number]} for item, number in numbers.items()]
for name, rows in (("users.jsonl", users), ("items.jsonl", items)):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
print(f"{len(users)} users, {len(items)} items")
