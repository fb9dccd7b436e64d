"""Trains an example of configs/pytorch briefly. Usage, in a scratch folder: ... GRADWELL NAME."""

import csv
import json
import random
import subprocess
import sys
from pathlib import Path

BINARY, NAME = sys.argv[1:]
FOLDER = Path("example").resolve()
JOB = ["--config", "job.json", "--model_dir", "run", "--python", sys.executable]


def run(*command, folder=FOLDER):
    done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def train(sets):
    run(BINARY, *JOB, *(f"--set={pair}" for pair in f"model.threads=1 {sets}".split()))
    return json.loads((FOLDER / "run/summary.json").read_text()).get("eval")


def gpt():
    done = subprocess.run([BINARY, *JOB], cwd=FOLDER, capture_output=True, text=True, check=False)
    assert done.returncode != 0 and f"put a text in {FOLDER}/input.txt" in done.stderr, done.stderr
    words = ["water", "stone", "north", "shore", "tower", "heart"]
    (FOLDER / "input.txt").write_text(" ".join(random.choices(words, k=3000)))
    sets = "model.args.layers=1 model.args.width=32 model.args.context=16"
    scores = train(f"{sets} train.max_steps=300 optimizer.learning_rate=0.01")
    # The choice of words costs 0.3. Knowing only the last character gives 0.95.
    assert 0.25 < scores["loss"] < 0.6, scores


def unet():
    scores = train("model.args.side=16 model.args.volumes=128 train.epochs=3")
    assert scores["dice"] > 0.7, scores


def text_classifier():
    topics = {
        "animal": ["dog", "cat", "horse", "sheep", "tiger"],
        "city": ["Paris", "Tokyo", "Cairo", "Lima", "Oslo"],
        "food": ["bread", "soup", "cheese", "rice", "pasta"],
    }
    starts = ["We talked about", "Well, she wrote a long letter on", "Think of"]
    with (FOLDER / "texts.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for label in random.choices(list(topics), k=300):
            writer.writerow([f"{random.choice(starts)} {random.choice(topics[label])}.", label])
    scores = train("train.epochs=2")
    assert scores["accuracy"] > 0.9, scores


def next_item():
    # Each user walks along a ring of items, one or two at a time. Chance would hit 5%.
    lines = []
    for user in range(1000):
        walk = [random.randrange(200)]
        for _ in range(random.randint(2, 8)):
            walk.append((walk[-1] + random.randint(1, 2)) % 200)
        lines.append(" ".join([f"user{user}", *(f"item{item}" for item in walk)]))
    (FOLDER / "sequences.txt").write_text("\n".join(lines))
    assert run(sys.executable, "prepare.py", "sequences.txt") == b"1000 users, 200 items\n"
    train("train.epochs=8")
    for name in ("users", "items"):
        vectors = run(BINARY, "predict", *JOB, f"{name}.jsonl", "--format", "parquet")
        (FOLDER / f"{name}.parquet").write_bytes(vectors)
    said = run(sys.executable, "rank.py").split()
    assert said[0] == b"HR@10" and float(said[1]) > 0.8, said


random.seed(0)
printed = json.loads(run(BINARY, "init", "--example", NAME, "--save_data", FOLDER, folder="."))
assert Path(printed["model"]["python"]) == FOLDER / "model.py", printed
{check.__name__: check for check in (gpt, unet, text_classifier, next_item)}[NAME]()
