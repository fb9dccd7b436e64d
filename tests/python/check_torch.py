"""Trains modules with gradwell and with a plain PyTorch loop, and compares. Usage: check_torch.py BINARY CASE"""

import copy
import csv
import importlib.util
import io
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

BINARY, CASE = sys.argv[1:]
FILE = Path(__file__).parent / "models/modules.py"
BATCH, SEED = 8, 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RUNS = itertools.count()

spec = importlib.util.spec_from_file_location("modules", FILE)
user = importlib.util.module_from_spec(spec)
spec.loader.exec_module(user)
torch.set_num_threads(1)


def gradwell(*words):
    done = subprocess.run([BINARY, *map(str, words)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def train(args, optimizer, launch=(), sections=None, **keys):
    """Gives the folder, and the exported weights in the user's module."""
    folder = f"run{next(RUNS)}"
    job = {
        "seed": SEED,
        "model": {"python": str(FILE), "args": args, "threads": 1},
        "optimizer": optimizer,
        "train": {"batch_size": BATCH, "shuffle": False, "max_steps": 50, "batches_per_step": 1, **keys},
        **(sections or {}),
    }
    Path(f"{folder}.json").write_text(json.dumps(job))
    gradwell(*launch, "--config", f"{folder}.json", "--model_dir", folder, "--python", sys.executable)
    gradwell("export", "--model_dir", folder, "--format", "safetensors", "--output", f"{folder}.safetensors")
    module = user.model(args)
    module.load_state_dict(load_file(f"{folder}.safetensors"), strict=True)
    return folder, module


def seeded(function, *arguments):
    torch.manual_seed(SEED)
    return function(*arguments)


def batches(split="train", size=BATCH):
    loader = torch.utils.data.DataLoader(seeded(user.dataset, split, {}), size)
    return [[tensor.to(DEVICE) for tensor in batch] for batch in loader]


def plain(args, make_optimizer, steps=50, clip=None, size=BATCH, module=None):
    module = (module or seeded(user.model, args)).to(DEVICE)
    optimizer = make_optimizer([p for p in module.parameters() if p.requires_grad])
    for batch in itertools.islice(itertools.cycle(batches(size=size)), steps):
        optimizer.zero_grad()
        user.loss(module, batch).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(module.parameters(), clip)
        optimizer.step()
    return module


def assert_same(found, known):
    torch.testing.assert_close(found.cpu().state_dict(), known.cpu().state_dict(), rtol=0, atol=1e-5)


def optimizers():
    sgd, adam, adamw = torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW
    for net, section, make in [
        ("normed", {"type": "sgd", "learning_rate": 0.1, "weight_decay": 0.01}, lambda p: sgd(p, 0.1, 0, 0, 0.01)),
        ("normed", {"type": "adamw", "learning_rate": 0.01}, lambda p: adamw(p, 0.01)),
        ("tied", {"type": "nesterov"}, lambda p: sgd(p, 0.01, 0.9, nesterov=True)),
        ("tied", {"type": "adam", "epsilon": 0.01, "weight_decay": 0.1}, lambda p: adam(p, eps=0.01, weight_decay=0.1)),
        ("sparse", {"type": "sgd", "learning_rate": 0.5}, lambda p: sgd(p, 0.5)),
        ("odd", {"type": "momentum", "learning_rate": 0.1}, lambda p: sgd(p, 0.1, 0.9)),
        ("viewed", {"type": "sgd", "learning_rate": 0.1}, lambda p: sgd(p, 0.1)),
        ("scripted", {"type": "sgd", "learning_rate": 0.1}, lambda p: sgd(p, 0.1)),
        ("cast", {"type": "sgd", "learning_rate": 0.1}, lambda p: sgd(p, 0.1)),
    ]:
        print(net, section)
        assert_same(train({"net": net}, section)[1], plain({"net": net}, make))


def modules():
    """On two ps, with a restart in between, and through every command that reads the model."""
    args = {"net": "odd"}
    section = {"type": "adamw", "learning_rate": 0.01, "weight_decay": 0.1, "clip_norm": 0.3}
    section["groups"] = [{"max_dims": 1, "weight_decay": 0}]
    folder, _ = train(args, section, ["launch", "--ps", 2, "--workers", 1], max_steps=20)
    python = ["--config", f"{folder}.json", "--model_dir", folder, "--python", sys.executable]
    summary = json.loads(gradwell(*python, "--set", "train.max_steps=50"))
    gradwell("export", "--model_dir", folder, "--format", "safetensors", "--output", "odd.safetensors")
    found = user.model(args)
    found.load_state_dict(load_file("odd.safetensors"), strict=True)

    def grouped(parameters):
        groups = [{"params": [p for p in parameters if p.dim() > 1], "weight_decay": 0.1}]
        return torch.optim.AdamW([*groups, {"params": [p for p in parameters if p.dim() < 2]}], 0.01, weight_decay=0)

    known = plain(args, grouped, clip=0.3).eval()
    with torch.no_grad():
        logits = torch.cat([user.predict(known, batch) for batch in batches("eval")]).cpu()
    assert_same(found, known)
    labels = seeded(user.dataset, "eval", {}).tensors[2]
    assert json.loads(gradwell("eval", *python)) == summary["eval"]
    assert math.isclose(summary["eval"]["loss"], torch.nn.functional.cross_entropy(logits, labels), abs_tol=1e-5)
    assert math.isclose(summary["eval"]["acc"], (logits.argmax(1) == labels).float().mean(), abs_tol=1e-6)
    header, *rows = csv.reader(io.StringIO(gradwell("predict", *python)))
    assert header == ["prediction", "prediction_1", "prediction_2", "prediction_3", "prediction_4"]
    torch.testing.assert_close(torch.tensor([[float(cell) for cell in row] for row in rows]), logits)
    count = json.loads(gradwell("inspect", "--model_dir", folder, "--tensor", "count"))
    assert (count["shape"], count["values"]) == ([], [2**60 + 51])

    # Only weights and gradients are rounded.
    _, rounded = train(args, section, ["launch", "--ps", 2, "--workers", 1], wire="bf16")
    torch.testing.assert_close(dict(rounded.named_buffers())["average"], known.average, rtol=0, atol=1e-6)
    assert rounded.count == known.count


def compiled():
    args = {"net": "tied", "compile": True}
    assert_same(train(args, {"type": "adam"})[1]._orig_mod, plain({"net": "tied"}, torch.optim.Adam))


def warm_starts():
    args, section = {"net": "odd"}, {"type": "adam", "learning_rate": 0.01}
    folder, _ = train(args, section, max_steps=20)
    # Two epochs, then three more with Adam's state. The buffer that is not persistent starts anew.
    _, found = train(args, section, sections={"warm_start": {"from": folder}}, max_steps=30)
    known, adam = seeded(user.model, args).to(DEVICE), []
    plain(args, lambda p: adam.append(torch.optim.Adam(p, 0.01)) or adam[0], 20, module=known).calls.zero_()
    assert_same(found, plain(args, lambda p: adam[0], 30, module=known))

    args = {"net": "normed"}
    folder, first = train(args, section, max_steps=20)
    sections = {
        "warm_start": {"pretrained": f"{folder}.safetensors", "exclude": "layers.4.*"},
        "freeze": {"before": "layers.4"},
    }
    _, found = train(args, section, sections=sections)
    first.layers[4] = seeded(user.model, args).layers[4]
    first.layers[:4].requires_grad_(False).eval()
    assert_same(found, plain(args, lambda p: torch.optim.Adam(p, 0.01), module=first))


def windows():
    args, adamw = {"net": "tied"}, {"type": "adamw", "learning_rate": 0.01}
    _, found = train(args, {**adamw, "clip_norm": 0.5}, local_steps=3, window="accumulate", max_steps=12)
    assert_same(found, plain(args, lambda p: torch.optim.AdamW(p, 0.01), 12, 0.5, 3 * BATCH))

    # With plain averaging outside, one lane's windows are one long run.
    args, inner = {"net": "odd"}, {"type": "sgd", "learning_rate": 0.1}
    _, found = train(args, {"type": "sgd"}, local_steps=5, window="change", local_optimizer=inner, max_steps=10)
    assert_same(found, plain(args, lambda p: torch.optim.SGD(p, 0.1)))

    for window in ["change", "mean"]:
        args, outer = {"net": "normed"}, {"type": "nesterov", "learning_rate": 1, "momentum": 0.5, "clip_norm": 1}
        schedule = {"schedule": {"type": "cosine"}} if window == "change" else {}
        keys = {"local_steps": 5, "window": window, "local_optimizer": adamw | schedule, "batches_per_step": 2}
        _, found = train(args, {"clip_norm": 1} if window == "change" else outer, max_steps=4, **keys)
        assert_same(found, two_lanes(seeded(user.model, args).to(DEVICE), window))


def two_lanes(module, window):
    """Four windows of five batches in each lane, which is an epoch each."""
    outer = torch.optim.SGD(module.parameters(), 1, 0.5, nesterov=True)
    for step in range(4):
        outer.zero_grad()
        lanes = []
        for own in (batches()[:5], batches()[5:]):
            lane, rows = copy.deepcopy(module), sum(len(batch[0]) for batch in own)
            inner = torch.optim.AdamW(lane.parameters())
            pushed = [torch.zeros_like(p) for p in lane.parameters()]
            for at, batch in enumerate(own):
                factor = (1 + math.cos(math.pi * (5 * step + at) / 20)) / 2 if window == "change" else 1
                inner.param_groups[0]["lr"] = 0.01 * factor
                inner.zero_grad()
                user.loss(lane, batch).backward()
                torch.nn.utils.clip_grad_norm_(lane.parameters(), 1)
                pushed = [total + p.grad * len(batch[0]) / rows for total, p in zip(pushed, lane.parameters())]
                inner.step()
            if window == "change":
                pushed = [(p - q).detach() for p, q in zip(module.parameters(), lane.parameters())]
            lanes.append((rows / user.ROWS, pushed, list(lane.buffers())))
        for at, parameter in enumerate(module.parameters()):
            parameter.grad = sum(share * pushed[at] for share, pushed, _ in lanes)
        for at, buffer in enumerate(module.buffers()):
            mean = sum(share * buffers[at] for share, _, buffers in lanes)
            buffer.copy_(mean if buffer.is_floating_point() else lanes[0][2][at])
        outer.step()
    return module


globals()[CASE]()
