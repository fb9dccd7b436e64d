"""Calls the user's functions on one batch, and checks what they give."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .channel import Json, Mistake, blaming
from .loader import name_rows
from .tensors import from_bytes, load_batch, seed_generators
from .variables import find_variables

RESERVED_METRICS = ("rows", "classes", "heads", "calibration", "confusion_matrix")
MAX_METRICS = 256
MAX_EXACT_FLOAT = 2**24


def kind_of(value: object) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def function_of(user: ModuleType, name: str) -> Any:
    """`None` also for an import of that name, as in `from sklearn import metrics`."""
    found = getattr(user, name, None)
    return found if callable(found) else None


class Inputs:
    """The batches and table rows of one request."""

    def __init__(self, request: Json, payload: bytearray, device: torch.device) -> None:
        self.payload, self.device = memoryview(payload), device
        self.tables = [self.tensor(table).requires_grad_(table["is_trained"]) for table in request["tables"]]

    def tensor(self, spec: Json) -> Tensor:
        return from_bytes(self.payload[spec["start"] :], getattr(torch, spec["dtype"]), spec["shape"], self.device)

    def batch(self, spec: Json) -> Any:
        if "indices" in spec:
            return load_batch(self.payload[spec["start"] :], self.device)
        batch = {}
        for name, entry in spec["entries"].items():
            batch[name] = self.tensor(entry)
            if "table" in entry:
                # Padding names a row of zeros after the last.
                rows = nn.functional.pad(self.tables[entry["table"]], (0, 0, 0, 1))
                batch[name] = nn.functional.embedding(batch[name], rows)
        return batch


class Model:
    def __init__(self, user: ModuleType, args: Json, device: torch.device) -> None:
        with blaming("model()"):
            module = user.model(args)
        if not isinstance(module, nn.Module):
            raise Mistake(f"model() gave {kind_of(module)}; return a torch.nn.Module")
        # Moving a module would untie its buffers, and hide which tensors share memory.
        self.variables = find_variables(module)
        for variable in self.variables:
            variable.tensor.data = variable.tensor.data.to(device)
        self.user, self.module, self.device = user, module.to(device), device
        self.keys = list(module.state_dict())
        self.is_training: bool | None = None
        self.modes: list[tuple[nn.Module, bool]] = []
        self.passes = 0

    def set_mode(self, is_training: bool) -> None:
        """The user's last call may have left another."""
        if is_training == self.is_training and all(module.training == mode for module, mode in self.modes):
            return
        self.is_training = is_training
        self.module.train(is_training)
        # Frozen statistics are used in training too, or it would differ from evaluation.
        for variable in self.variables:
            for module, attribute in variable.places:
                if variable.is_frozen and attribute == "running_mean":
                    module.eval()
        self.modes = [(module, module.training) for module in self.module.modules()]

    def call(self, function: str, inputs: Inputs, spec: Json) -> Any:
        """Each call gets a batch of its own, since it may change it."""
        batch = inputs.batch(spec)
        self.set_mode(bool(self.is_training))
        seed_generators(spec["seed"], self.device.type == "cuda")
        rows = f", for {name_rows(spec['indices'])}," if "indices" in spec else ""
        with blaming(f"{function}(){rows}"):
            return getattr(self.user, function)(self.module, batch)

    def loss(self, inputs: Inputs, spec: Json) -> Tensor:
        loss = self.call("loss", inputs, spec)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise Mistake(f"loss() gave {kind_of(loss)}; return a scalar tensor, the mean over the batch's rows")
        return loss.reshape(())

    def backward(self, inputs: Inputs, spec: Json, share: float) -> Tensor:
        """Adds `share` of the batch's gradient, and gives its loss."""
        self.passes += 1
        # Only passes 1, 2, 4, 8 and so on are audited, since that reads every weight.
        before = self.sums() if self.passes & (self.passes - 1) == 0 else None
        loss = self.loss(inputs, spec)
        if not loss.requires_grad:
            raise Mistake("loss() gave a tensor without a gradient; look for detach(), no_grad() or torch.tensor()")
        with blaming("the backward pass"):
            (loss if share == 1 else loss * share).backward()
        if before is not None:
            self.audit(before)
        return loss.detach()

    def sums(self) -> dict[str, str]:
        parameters = (variable for variable in self.variables if not variable.is_buffer)
        return {p.name: repr(p.tensor.detach().real.sum(dtype=torch.float32).item()) for p in parameters}

    def audit(self, before: dict[str, str]) -> None:
        """Refuses changes that would be lost with the next pull."""
        for name, total in self.sums().items():
            if total != before[name]:
                raise Mistake(
                    f"loss() changed the parameter {name} in place, but only the optimizer may; "
                    "make it a buffer, or compute with a changed copy"
                )
        if added := sorted(set(self.module.state_dict()) - set(self.keys)):
            raise Mistake(
                f"loss() added {added[0]} to the module; create it in model(), "
                "or if it is a cache register it with persistent=False"
            )

    def metrics(self, inputs: Inputs, spec: Json) -> dict[str, float | None]:
        values = self.call("metrics", inputs, spec) if function_of(self.user, "metrics") else {}
        if not isinstance(values, dict) or len(values) > MAX_METRICS:
            raise Mistake(f"metrics() gave {kind_of(values)}; return a dict of at most {MAX_METRICS} numbers by name")
        means = {}
        for name, value in {"loss": self.loss(inputs, spec), **values}.items():
            if not isinstance(name, str) or name in RESERVED_METRICS:
                raise Mistake(f"metrics() gave the name {name!r}; use text other than {', '.join(RESERVED_METRICS)}")
            try:
                mean = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise Mistake(f"metrics() gave {kind_of(value)} for {name}; return the mean over the batch") from None
            means[name] = mean if math.isfinite(mean) else None
        return means

    def predict(self, inputs: Inputs, spec: Json) -> Tensor:
        """As float32 [rows, values]."""
        output, rows = self.call("predict", inputs, spec), spec["rows"]
        if not isinstance(output, Tensor) or output.shape[:1] != (rows,) or not output.numel():
            raise Mistake(f"predict() gave {kind_of(output)} for {rows} rows; return a tensor with a row for each")
        if not output.is_floating_point() and output.double().abs().max() > MAX_EXACT_FLOAT:
            raise Mistake(f"predict() gave whole numbers beyond {MAX_EXACT_FLOAT}, which float32 would round")
        return output.reshape(rows, -1).float()
