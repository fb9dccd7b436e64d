"""Trains a job's model.py without gradwell: a plain loop, or DDP on gloo if WORLD_SIZE is set.

Usage, in the job's folder: torch_job.py JOB [CHECKPOINT]. It knows only what the GPT's job uses:
AdamW without decay on vectors, a warm-up, a cosine and clipping. It logs JSON lines, as gradwell does.
"""

import json
import math
import os
import runpy
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count, islice
from pathlib import Path
from time import monotonic

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

LOG_SECONDS, CHECKPOINT_STEPS = 0.2, 20


def log(**figures: object) -> None:
    # One write, since the ranks share the file.
    os.write(1, f"{json.dumps({'timestamp': datetime.now(UTC).isoformat(), **figures})}\n".encode())


def factor(step: int, steps: int, schedule: dict) -> float:
    warmup, final = schedule["warmup_steps"], schedule["final_factor"]
    done = max(0, step - 1 - warmup) / max(1, steps - warmup)
    return min(1, step / warmup) * (final + (1 - final) * (1 + math.cos(math.pi * done)) / 2)


def epochs(sampler: DistributedSampler) -> Iterator[int]:
    for epoch in count():
        sampler.set_epoch(epoch)
        yield from sampler


def main(job: dict, checkpoint: Path | None) -> None:
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    args, rule, device = job["model"]["args"], job["optimizer"], job["model"]["device"]
    steps, size = job["train"]["max_steps"], job["train"]["batch_size"]
    torch.set_num_threads(job["model"]["threads"])
    code = runpy.run_path(job["model"]["python"])
    torch.manual_seed(job["seed"])
    model = replica = code["model"](args).to(device)
    weights = list(model.parameters())
    groups = [
        {"params": [each for each in weights if each.dim() > 1], "weight_decay": rule["weight_decay"]},
        {"params": [each for each in weights if each.dim() < 2], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, rule["beta2"]), fused=True)
    done = 0
    if checkpoint and checkpoint.exists():
        done, saved_model, saved_optimizer = torch.load(checkpoint)
        model.load_state_dict(saved_model)
        optimizer.load_state_dict(saved_optimizer)
    if ranks > 1:
        distributed.init_process_group("gloo")
        replica = DistributedDataParallel(model, gradient_as_bucket_view=True)
    log(rank=rank, pid=os.getpid())

    rows = code["dataset"]("train", args)
    order = epochs(DistributedSampler(rows, ranks, rank, seed=job["seed"]))
    # Skipping indices resumes without loading the rows before.
    indices = islice(order, done * size, steps * size)
    loader = DataLoader(rows, size, sampler=indices, pin_memory=device == "cuda")
    logged = 0.0
    for step, batch in enumerate(loader, done + 1):
        for group in optimizer.param_groups:
            group["lr"] = rule["learning_rate"] * factor(step, steps, rule["schedule"])
        loss = code["loss"](replica, batch.to(device, non_blocking=True))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, rule["clip_norm"])
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and checkpoint and step % CHECKPOINT_STEPS == 0:
            partial = checkpoint.with_suffix(".partial")
            torch.save((step, model.state_dict(), optimizer.state_dict()), partial)
            partial.replace(checkpoint)
        if rank == 0 and (step == steps or monotonic() - logged > LOG_SECONDS):
            # Reading the loss waits for the device, so that the time is true.
            log(step=step, steps=steps, loss=loss.item())
            logged = monotonic()
    if ranks > 1:
        distributed.destroy_process_group()

    if rank == 0:
        rows = code["dataset"]("eval", args)
        model.eval()
        with torch.no_grad():
            sums = [len(b) * code["loss"](model, b.to(device)).item() for b in DataLoader(rows, size)]
        log(eval={"rows": len(rows), "loss": sum(sums) / len(rows)})


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]) if sys.argv[2:] else None)
