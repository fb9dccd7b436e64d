"""Measures Python models beside a plain loop, DDP on gloo and torchrun, which run the same model.py.

quality    the GPT's held-out loss, and the next-item model's HR@10 with a table and nn.Embedding
speed      the GPT in one process, and on two sync workers
slow_link  two workers 10 ms apart, with windows of 30 batches. Needs root
kills      one of three workers is killed again and again, and restarted
gpu        a GPT of 124M weights with windows of 30, if there is CUDA

Speeds come from the steps that each trainer logs, after 30 batches of warm-up.
"""

import os
import shutil
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from statistics import median

from harness.namespaces import enter_own_network
from harness.programs import ROOT, Failure, run

from bench import flags
from bench.figures import CORES, alternate, heading, spread, verdict
from bench.pytorch.trainers import (
    ENDLESS,
    EXAMPLES,
    WINDOW,
    Job,
    Trainers,
    Training,
    gpt_job,
    made_up_text,
    with_windows,
)
from bench.runs import PLAIN_TCP, Shape
from bench.slow_link import two_machines

ONE, TWO = Shape(0, 1), Shape(0, 2)
HALF = max(1, CORES // 2)
DELAY_SECS = 0.010
GPT_124M = {"layers": 12, "heads": 12, "width": 768, "context": 1024, "vocabulary": 50304}

Start = Callable[[], AbstractContextManager[Training]]


def existing(path: Path, flag: str) -> Path:
    if not path.is_file():
        raise Failure(f"{path} is missing; name another file with {flag}")
    return path.resolve()


def held_out_loss(start: Start) -> float:
    with start() as training:
        return float(training.finish()["eval"]["loss"])


def compare(title: str, entrants: dict[str, Start], seconds: float, rounds: int) -> list[float]:
    """Prints each one's rows a second, and gives the medians."""

    def once(start: Start) -> float:
        with start() as training:
            return training.rate_over(seconds)

    rates = alternate(title, {name: partial(once, start) for name, start in entrants.items()}, rounds)
    print(f"\n{heading(rounds, f'{seconds:g} s')}\n\n| {title} | rows/s |\n|---|--:|")
    for name, own in rates.items():
        print(f"| {name} | {spread(own, 1)} |")
    return [median(own) for own in rates.values()]


def at_least(what: str, ratio: float, target: float) -> bool:
    print(f"\n{what}: {ratio:.3f}{verdict(f'at least {target:g}', ratio >= target)}", flush=True)
    return ratio >= target


def hit_rate(args: Namespace, folder: Path, has_table: bool) -> float:
    """Follows the example's own instructions."""
    shutil.copytree(EXAMPLES / "next_item", folder)
    prepared = run(args.python, "prepare.py", existing(args.sequences, "--sequences"), cwd=folder)
    sets = ["model.threads=1", "model.device=cpu"]
    sets += [f"train.epochs={args.epochs}"] if args.epochs else []
    if not has_table:
        sets += ["model.embeddings=null", f"model.args.items={prepared.stdout.split()[-2]}"]
    job = ["--config=job.json", "--model_dir=run", f"--python={args.python}"]
    run(args.binary, *job, *(f"--set={pair}" for pair in sets), cwd=folder)
    for name in ("users", "items"):
        predict = [args.binary, "predict", *job, f"{name}.jsonl", "--format=parquet"]
        run("sh", "-c", f'"$@" > {name}.parquet', "sh", *predict, cwd=folder)
    return float(run(args.python, "rank.py", cwd=folder).stdout.split()[-1])


def quality(args: Namespace, trainers: Trainers, folder: Path) -> bool:
    job = gpt_job(existing(args.text, "--text"), HALF, args.batches or 2000)
    entrants: dict[str, Callable[[], float]] = {
        "GPT, gradwell: held-out loss": lambda: held_out_loss(lambda: trainers.gradwell(job, ONE)),
        "GPT, plain loop: held-out loss": lambda: held_out_loss(lambda: trainers.plain(job)),
        "next item, gradwell table: HR@10": lambda: hit_rate(args, folder / "table", True),
        "next item, nn.Embedding: HR@10": lambda: hit_rate(args, folder / "own", False),
    }
    print("\n| quality | one run |\n|---|--:|")
    figures = []
    for name, measure in entrants.items():
        figures.append(measure())
        print(f"| {name} | {figures[-1]:.4f} |", flush=True)
    ours, theirs, table, own = figures
    is_close, is_like = abs(ours - theirs) <= 0.02, abs(table - own) <= 0.1 * own
    print(f"\nThe losses differ by {ours - theirs:+.4f}{verdict('within 0.02', is_close)}")
    print(f"\nThe hit rates differ by {table - own:+.4f}{verdict('within 10%', is_like)}")
    return at_least("HR@10 with a table", table, 0.03) and is_close and is_like


def speed(args: Namespace, trainers: Trainers, folder: Path) -> bool:
    text = made_up_text(folder)
    alone, each = gpt_job(text, CORES), gpt_job(text, HALF)
    entrants: dict[str, Start] = {
        "gradwell, one process": partial(trainers.gradwell, alone, ONE),
        "plain loop": partial(trainers.plain, alone),
        "DDP on gloo, two workers": partial(trainers.plain, each, 2),
    }
    for words, shape in TWO.transports().items():
        entrants[f"gradwell, two workers{words}"] = partial(trainers.gradwell, each, shape)
    one, loop, ddp, two, _ = compare("GPT", entrants, args.seconds, args.rounds)
    met = at_least("One process, of a plain loop", one / loop, 0.95)
    return at_least("Two workers, of DDP", two / ddp, 1.0) and met


def slow_link(args: Namespace, trainers: Trainers, folder: Path) -> bool:
    text, shape = existing(args.text, "--text"), Shape(0, 2, PLAIN_TCP)
    batches = max(1, (args.batches or 600) // WINDOW) * WINDOW
    job, short = gpt_job(text, HALF), gpt_job(text, HALF, batches)
    # Without delay the packets still pass through the link, so that its own cost is in both.
    with two_machines(0) as near, two_machines(DELAY_SECS) as far:
        entrants: dict[str, Start] = {
            "windows, no delay": partial(trainers.gradwell, with_windows(job), shape, near),
            "windows, 10 ms each way": partial(trainers.gradwell, with_windows(job), shape, far),
            "plain sync, 10 ms each way": partial(trainers.gradwell, job, shape, far),
            "DDP on gloo, 10 ms each way": partial(trainers.plain, job, 2, far),
        }
        # Fewer and longer runs, since a window takes seconds.
        rates = compare("GPT, two workers", entrants, 2 * args.seconds, (args.rounds + 1) // 3 or 1)
    met = at_least(f"Windows of {WINDOW} with delay, of those without", rates[1] / rates[0], 0.9)
    # A sync job has the same bits on any link, so these need no slow one.
    windows = held_out_loss(partial(trainers.gradwell, with_windows(short), TWO))
    sync = held_out_loss(partial(trainers.gradwell, short, TWO))
    print(f"\nHeld-out loss after {batches} batches a worker: windows {windows:.4f}, sync {sync:.4f}")
    return met


def kills(args: Namespace, trainers: Trainers, folder: Path) -> bool:
    job = gpt_job(made_up_text(folder), max(1, CORES // 3), args.batches or 360)

    def once(start: Start, is_disturbed: bool) -> tuple[float, int, str | None]:
        with start() as training:
            count = training.finish_under_fire(args.kill_every) if is_disturbed else 0
            digest = training.finish().get("weights_sha256")
            if is_disturbed and not count:
                raise Failure("the run ended before the first kill; raise --batches")
            return training.rate(), count, digest

    # With a ps, since a worker that holds a shard takes the steps since the checkpoint with it.
    ours = partial(trainers.gradwell, job, Shape(1, 3))
    starts: dict[str, Start] = {"gradwell": ours, "torchrun": partial(trainers.torchrun, job, 3)}
    entrants = {
        f"{name}{words}": partial(once, start, bool(words))
        for name, start in starts.items()
        for words in ("", " with kills")
    }
    results = {name: runs[0] for name, runs in alternate("kills", entrants, 1).items()}
    print(f"\n| GPT, three workers on {CORES} cores | undisturbed, rows/s ", end="")
    print(f"| one killed every {args.kill_every:g} s | share | kills |\n|---|--:|--:|--:|--:|")
    for name in starts:
        (calm, _, _), (rate, count, _) = results[name], results[f"{name} with kills"]
        print(f"| {name} | {calm:.1f} | {rate:.1f} | {rate / calm:.1%} | {count} |")
    (calm, _, expected), (rate, _, found) = results["gradwell"], results["gradwell with kills"]
    is_same = found is not None and found == expected
    print(f"\nweights_sha256: {expected} and {found}{verdict('the same', is_same)}")
    return at_least("With kills, of the undisturbed speed", rate / calm, 0.8) and is_same


def gpu(args: Namespace, trainers: Trainers, folder: Path) -> bool:
    ask = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    if not (card := run(args.python, "-c", ask).stdout.strip()):
        print("\nThere is no CUDA, so the GPU was not measured.")
        return True
    job: Job = gpt_job(made_up_text(folder), HALF, ENDLESS)
    # A plain loop does not switch deterministic algorithms on either.
    job["model"] |= {"device": "cuda", "deterministic": False}
    job["model"]["args"] |= GPT_124M
    entrants: dict[str, Start] = {
        f"gradwell, windows of {WINDOW}": partial(trainers.gradwell, with_windows(job), ONE),
        "plain loop": partial(trainers.plain, job),
    }
    ours, loop = compare(f"GPT of 124M weights, {card}", entrants, 2 * args.seconds, args.rounds)
    return at_least("Windows, of a plain loop", ours / loop, 0.9)


PARTS: dict[str, Callable[[Namespace, Trainers, Path], bool]] = {
    part.__name__: part for part in (quality, speed, slow_link, kills, gpu)
}


def torch_python() -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    installed = cache / "gradwell/conda/bin/python"
    return os.environ.get("GRADWELL_TORCH_PYTHON", str(installed) if installed.exists() else "python3")


def main(parser: ArgumentParser) -> bool:
    flags.add_parts(parser, PARTS)
    flags.add_rounds(parser)
    flags.add_seconds(parser, 8)
    add, data = parser.add_argument, ROOT.parent / "shared/data"
    text = "a worker's, in runs to an end; default 2000 in quality, 600 in slow_link, 360 in kills"
    add("--batches", type=flags.count, help=text)
    add("--epochs", type=flags.count, help="of the next-item model; default its job's")
    add("--kill_every", type=flags.seconds, default=15, help="seconds; default 15")
    add("--text", type=Path, default=data / "shakespeare/input.txt", help="tiny Shakespeare")
    add("--sequences", type=Path, default=data / "beauty/Beauty.txt", help="Amazon Beauty, 5-core")
    add("--python", default=torch_python(), help="one with PyTorch; default %(default)s")
    args, met = flags.parse_with_binary(parser), True
    if not (python := shutil.which(args.python)):
        raise Failure(f"there is no {args.python}; name an interpreter with --python")
    args.python = os.path.abspath(python)
    # PyTorch's rendezvous listens on every interface.
    if set(args.parts) - {"quality", "gpu"}:
        enter_own_network()
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    for name in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            met &= PARTS[name](args, Trainers(args.binary, args.python), Path(folder))
    return met
