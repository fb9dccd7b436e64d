"""Has a released gradwell write the fixtures and its own answers. Usage: make.py BINARY NEW_FOLDER."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import inputs
from cases import CASES

# A model_dir records where its data lay, so the jobs run on a private mount.
NEUTRAL = Path("/mnt")
INSIDE = "--inside"
# The case that keeps its events and its page, which are large.
WITH_CURVES = "count-sync"
SUMMARY = [
    "status",
    "stop_reason",
    "global_step",
    "rows_trained",
    "rows_per_epoch",
    "bad_rows",
    "best_step",
]


def gradwell(words):
    return subprocess.run(
        [BINARY, *words.split()], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def write_json(name, value):
    Path(name).write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def interrupt(words, name, step):
    slowly = "--set train.step_delay_ms=40 --set log.every_secs=0.01"
    command = [BINARY, *f"{words} {slowly}".split()]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as job:
        for line in job.stderr:
            sys.stderr.write(line)
            progress = re.search(r"step (\d+).*examples/s", line)
            if progress and int(progress[1]) >= step:
                job.send_signal(signal.Signals[name])
                break
        sys.stderr.write(job.stderr.read())
    assert job.returncode == {"SIGTERM": 143, "SIGKILL": -9}[name], job.returncode


def scores(words):
    """Without the bins of the calibration, which are long and add nothing to the predictions."""
    return json.loads(
        gradwell(words),
        object_hook=lambda keys: {k: v for k, v in keys.items() if k != "calibration"},
    )


def answers(case, model, folder):
    """Writes the predictions into the folder, and returns the rest."""
    for name in case.inputs:
        Path(folder).mkdir(exist_ok=True)
        table = gradwell(f"predict --model_dir {model} ../data/{name}")
        Path(folder, f"{name}.out").write_text(table, encoding="utf-8")
    return {"eval": scores(f"eval --model_dir {model}")}


def description():
    gradwell("export --model_dir model --format safetensors --output ../export")
    exported = Path("../export").read_bytes()
    Path("../export").unlink()
    header = json.loads(exported[8 : 8 + int.from_bytes(exported[:8], "little")])
    described = json.loads(header["__metadata__"]["gradwell"])
    return {key: described[key] for key in ["missing", "features", "heads"]}


def make(name, case):
    write_json("job.json", case.job)
    launch = f"launch {case.cluster} " if case.cluster else ""
    train = f"{launch}--config job.json --model_dir model"
    for stop in case.stops:
        interrupt(train, *stop)
    if not case.stops:
        gradwell(train)
    if name != WITH_CURVES:
        for path in [
            *Path("model").glob("events.*"),
            Path("model/report.html"),
            Path("model/metrics.jsonl"),
        ]:
            path.unlink(missing_ok=True)

    expected = {
        "inputs": case.inputs,
        "interrupted": bool(case.stops),
        "inspect": json.loads(gradwell("inspect --model_dir model")),
        "export": description(),
        "stored": answers(case, "model", "stored"),
    }
    shutil.copytree("model", "copy")
    gradwell("--config job.json --model_dir copy")
    summary = json.loads(Path("copy/summary.json").read_bytes())
    expected["summary"] = {key: summary[key] for key in SUMMARY if key in summary}
    # Where an async job ends depends on timing, unless it only counts.
    mode = json.loads(Path("model/job.json").read_bytes())["job"]["train"]["mode"]
    if case.stops and (mode == "sync" or name.startswith("count")):
        expected["resumed"] = answers(case, "copy", "resumed")
    shutil.rmtree("copy")
    write_json("expected.json", expected)


def main():
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", NEUTRAL], check=True)
    root = NEUTRAL / "jobs"
    (root / "data").mkdir(parents=True)
    with contextlib.chdir(root / "data"):
        inputs.write_all()
    for name, case in CASES.items():
        print(f"== {name}", file=sys.stderr)
        (root / name).mkdir()
        with contextlib.chdir(root / name):
            make(name, case)
    shutil.copytree(root, sys.argv[2])


if sys.argv[-1] != INSIDE:
    os.execvp(
        "unshare",
        ["unshare", "--map-root-user", "--mount", sys.executable, "-B", *sys.argv, INSIDE],
    )
BINARY = Path(sys.argv[1]).resolve()
main()
