"""Fine-tunes a pretrained network on a folder of photos, once with a ps and once with workers only,
each with an evaluator, and checks the accuracy on the rows that are held out."""

import json
import subprocess
import tempfile
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from harness.nodes import Event
from harness.programs import ROOT, Failure

from bench import flags
from bench.figures import verdict

CLUSTERS = {"1 ps + 2 workers": 1, "2 workers": 0}


def train(args: Namespace, ps: int, model_dir: Path) -> tuple[Event, float]:
    """The summary, and the evaluator's accuracy for the checkpoint that is the model."""
    command = [args.binary, "launch", "--ps", str(ps), "--workers", "2", "--evaluator"]
    command += ["--config", args.config, "--model_dir", str(model_dir)]
    for pair in [f"data.train={args.photos}", *args.set]:
        command += ["--set", pair]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    summary = json.loads((model_dir / "summary.json").read_text())
    step = summary.get("best_step") or summary["global_step"]
    scores = [json.loads(file.read_text()) for file in model_dir.glob("scores/*.json")]
    scored = [score["eval"]["accuracy"] for score in scores if score["global_step"] == step]
    if not scored:
        raise Failure(f"the evaluator did not score step {step}")
    return summary, scored[0]


def main(parser: ArgumentParser) -> bool:
    parser.add_argument("photos", help="a folder with one folder for each class")
    parser.add_argument("--config", default=str(ROOT / "configs/fine_tune.json"))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--accuracy", type=float, default=0.95, help="the least that passes")
    args = flags.parse_with_binary(parser)
    lines = [
        "| cluster | accuracy | the evaluator's | steps | stopped by | time |",
        "|---" * 6 + "|",
    ]
    worst = 1.0
    for name, ps in CLUSTERS.items():
        with tempfile.TemporaryDirectory() as folder:
            began = time.monotonic()
            summary, scored = train(args, ps, Path(folder))
        accuracy = summary["eval"]["accuracy"]
        worst = min(worst, accuracy, scored)
        lines.append(
            f"| {name} | {accuracy:.3f} | {scored:.3f} | {summary['global_step']} "
            f"| {summary['stop_reason']} | {time.monotonic() - began:.0f} s |"
        )
    print("\n".join(lines))
    met = worst >= args.accuracy
    print(f"\nThe lowest accuracy is {worst:.3f}{verdict(f'at least {args.accuracy}', met)}")
    return met
