"""Tensors and batches as bytes, and the generators' seeds."""

from __future__ import annotations

import io
import pickle
import random
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def seed_generators(seed: int, cuda: bool = False) -> None:
    """`torch.manual_seed` would take longer than loading a small item."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if cuda:
        torch.cuda.manual_seed(seed)


def to_bytes(tensor: Tensor) -> bytearray:
    data = bytearray(tensor.numel() * tensor.element_size())
    if data:
        torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return data


def from_bytes(data: Any, dtype: torch.dtype, shape: Sequence[int], device: torch.device) -> Tensor:
    """Always a copy, since the bits of a product can depend on its operands' alignment."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    if tensor.numel():
        tensor.view(-1).copy_(torch.frombuffer(data, dtype=dtype, count=tensor.numel()))
    return tensor.to(device, non_blocking=True)


def split(batch: object) -> tuple[bytes, list[Tensor]]:
    """Takes the tensors out of a batch of any type."""
    tensors: list[Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, Tensor):
                return None
            tensors.append(value)
            return len(tensors) - 1

    rest = io.BytesIO()
    Pickler(rest, pickle.HIGHEST_PROTOCOL).dump(batch)
    return rest.getvalue(), tensors


def dump_batch(batch: object) -> bytes:
    rest, tensors = split(batch)
    plain = [(to_bytes(t), t.dtype, tuple(t.shape)) if t.layout == torch.strided else t for t in tensors]
    return pickle.dumps((rest, plain), pickle.HIGHEST_PROTOCOL)


def load_batch(data: memoryview, device: torch.device) -> Any:
    rest, plain = pickle.loads(data)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Tensor:
            if isinstance(plain[number], Tensor):
                return plain[number].to(device)
            data, dtype, shape = plain[number]
            return from_bytes(data, dtype, shape, device)

    return Unpickler(io.BytesIO(rest)).load()
