"""One batch or a window of them, on the device: from weights to what is pushed."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .channel import Json
from .model import Inputs, Model


class LocalOptimizer:
    """One of `torch.optim` for each rule that the worker names."""

    def __init__(self, rules: list[Json], members: str, tensors: Sequence[Tensor]) -> None:
        self.optimizers = {
            number: getattr(torch.optim, rule["class"])([tensors[at] for at in rule[members]], **rule["settings"])
            for number, rule in enumerate(rules)
            if rule[members]
        }

    def step(self, rates: list[float]) -> None:
        for number, optimizer in self.optimizers.items():
            optimizer.param_groups[0]["lr"] = rates[number]
            optimizer.step()


class Trainer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.local: LocalOptimizer | None = None

    def run(self, request: Json, inputs: Inputs) -> tuple[float, list[Tensor | None]]:
        """The mean loss, and for each variable and then each table its gradient or change, if it has one."""
        self.model.set_mode(True)
        tensors = [variable.tensor for variable in self.model.variables] + inputs.tables
        if request["local"]:
            loss, results = self.local_steps(request, inputs, tensors)
        else:
            losses = [self.model.backward(inputs, spec, spec["share"]) * spec["share"] for spec in request["batches"]]
            loss, results = torch.stack(losses).sum(), [tensor.grad for tensor in tensors]
        for tensor in tensors:
            tensor.grad = None
        return float(loss), results

    def local_steps(self, request: Json, inputs: Inputs, tensors: list[Tensor]) -> tuple[Tensor, list[Tensor | None]]:
        local = request["local"]
        if self.local is None or local["is_fresh"]:
            self.local = LocalOptimizer(local["rules"], "variables", tensors)
        of_tables = LocalOptimizer(local["rules"], "tables", inputs.tables)
        trained = {at: tensor for at, tensor in enumerate(tensors) if tensor.requires_grad}
        is_change = local["window"] == "change"
        # The weights at the start, or the gradients so far.
        totals = {at: t.detach().clone() if is_change else torch.zeros_like(t) for at, t in trained.items()}
        used: set[int] = set()
        losses = []
        for spec, rates in zip(request["batches"], local["rates"]):
            losses.append(self.model.backward(inputs, spec, 1) * spec["share"])
            gradients = {at: t.grad.to_dense() for at, t in trained.items() if t.grad is not None}
            for at, gradient in gradients.items():
                trained[at].grad = gradient
            if local["clip_value"]:
                nn.utils.clip_grad_value_(trained.values(), local["clip_value"])
            if local["clip_norm"]:
                nn.utils.clip_grad_norm_(trained.values(), local["clip_norm"])
            if not is_change:
                for at, gradient in gradients.items():
                    totals[at].add_(gradient, alpha=spec["share"] if local["window"] == "mean" else 1)
            self.local.step(rates)
            of_tables.step(rates)
            used.update(gradients)
            for tensor in trained.values():
                tensor.grad = None
        if is_change:
            for at in used:
                totals[at].sub_(trained[at].detach())
        return torch.stack(losses).sum(), [totals[at] if at in used else None for at in range(len(tensors))]
