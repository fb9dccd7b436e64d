"""A process that turns indices of the user's datasets into batches."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import torch

from .channel import Json, Mistake, Reply, blaming
from .tensors import dump_batch, seed_generators, split, to_bytes

MAX_ROWS_NAMED = 16


def name_rows(indices: list[int]) -> str:
    more = len(indices) - MAX_ROWS_NAMED
    return f"rows {indices[:MAX_ROWS_NAMED]}" + (f" and {more} more" if more > 0 else "")


def fingerprint(batch: object) -> Json:
    """Floats are only summed, since their last bits differ between processors. Text beside tensors
    is left out, since it is often a path."""
    rest, tensors = split(batch)
    exact, sums = hashlib.sha256(b"" if tensors else rest), [0.0, 0.0]
    for tensor in tensors:
        if tensor.layout != torch.strided:
            tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        tensor = tensor.detach()
        exact.update(repr((tensor.dtype, tensor.shape)).encode())
        if tensor.is_floating_point() or tensor.is_complex():
            values = tensor.real.flatten().double().nan_to_num(0, 0, 0)
            sums[0] += float(values @ torch.linspace(1, 2, len(values), dtype=torch.float64))
            sums[1] += float(values.abs().sum())
        else:
            exact.update(to_bytes(tensor))
    return {"hash": exact.hexdigest()[:16], "sum": sums[0], "size": sums[1]}


class Loader:
    def __init__(self, datasets: dict[str, Any], lengths: Json, collate: Callable[[list[Any]], Any]) -> None:
        self.datasets, self.lengths, self.collate = datasets, lengths, collate

    def handle(self, request: Json, payload: bytearray) -> Reply:
        batch = self.batch(request)
        with blaming(f"pickling the batch of {name_rows(request['indices'])}"):
            return (fingerprint(batch), []) if request["op"] == "sample" else ({}, [dump_batch(batch)])

    def batch(self, request: Json) -> Any:
        name, indices = request["split"], request["indices"]
        dataset, items = self.datasets[name], []
        if len(dataset) != self.lengths[name]:
            raise Mistake(
                f'dataset("{name}") had {self.lengths[name]} rows and now has {len(dataset)}; '
                "keep it as it is while the job runs"
            )
        for index, seed in zip(indices, request["seeds"]):
            seed_generators(seed)
            with blaming(f'row {index} of dataset("{name}")'):
                items.append(dataset[index])
        seed_generators(request["seed"])
        with blaming(f'collate, for {name_rows(indices)} of dataset("{name}"),'):
            return self.collate(items)
