"""The data, optimizers and training loop that the PyTorch peers share."""

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn, optim

from bench.peers import spec
from bench.peers.task import Progress, Task


def configure(threads: int) -> None:
    torch.set_flush_denormal(True)  # As TensorFlow does; Adam's decaying moments become denormal.
    torch.set_num_threads(threads)


def load(arrays: Sequence[spec.Array]) -> list[Tensor]:
    return [torch.from_numpy(np.fromfile(a.path, a.dtype).reshape(a.shape)) for a in arrays]


def batches(workload: str) -> Iterator[Sequence[Tensor]]:
    if workload == "toy":
        return itertools.repeat(())
    size = spec.BATCH[workload]
    if workload == "mobilenet":
        pixels = torch.randint(256, (16 * size, 96, 96, 3), dtype=torch.uint8)
        tensors = [pixels.permute(0, 3, 1, 2), torch.randint(10, (16 * size,))]
    else:
        tensors = load(spec.INPUTS[workload])
    starts = range(0, len(tensors[0]) - size + 1, size)
    ready = [[tensor[start : start + size] for tensor in tensors] for start in starts]
    random.shuffle(ready)
    return itertools.cycle(ready)


def optimizers(workload: str, model: nn.Module) -> list[optim.Optimizer]:
    if workload == "toy":
        return [optim.SGD(model.parameters(), 1e-4)]
    if workload == "ctr":
        return [
            optim.Adagrad(model.tables.parameters(), 0.05, initial_accumulator_value=0.1),
            optim.Adagrad(model.head.parameters(), 0.05, initial_accumulator_value=0.1, fused=True),
        ]
    return [optim.Adam(model.parameters(), 1e-3, fused=True)]


def step(
    model: nn.Module, updates: list[optim.Optimizer], batch: Sequence[Tensor], bf16: bool = False
) -> None:
    with torch.autocast("cpu", torch.bfloat16) if bf16 else nullcontext():
        loss = model(*batch)
    loss.backward()
    for optimizer in updates:
        optimizer.step()
        optimizer.zero_grad()


def train(task: Task, model: nn.Module, updates: list[optim.Optimizer]) -> None:
    if task.compiled:
        model.compile()
    progress = Progress()
    for batch in itertools.islice(batches(task.workload), task.steps):
        step(model, updates, batch, task.bf16)
        progress.add()
