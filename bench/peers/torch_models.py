"""The workloads in PyTorch. Each module's forward pass returns the loss of a batch."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.ctr_data import COLUMNS, FLOATS, IDS
from bench.peers import spec


def _dense_stack(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class Toy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.empty(2).uniform_(-1, 1))
        self.b = nn.Parameter(torch.empty(2).uniform_(-1, 1))

    def forward(self) -> Tensor:
        return (self.a + self.b - 100.0).square().mean()


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)

    def logits(self, images: Tensor) -> Tensor:
        return self.network(images / 255.0)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(images), labels)


class Ctr(nn.Module):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        self.fused = fused
        self.offsets = torch.arange(COLUMNS) * IDS
        self.tables = nn.ModuleList(
            nn.Embedding.from_pretrained(
                torch.empty(size, spec.EMBEDDING_DIM).uniform_(-0.05, 0.05),
                freeze=False,
                sparse=True,
            )
            for size in ([COLUMNS * IDS] if fused else [IDS] * COLUMNS)
        )
        self.head = _dense_stack(FLOATS + COLUMNS * spec.EMBEDDING_DIM, 256, 128, 1)

    def forward(self, labels: Tensor, floats: Tensor, ids: Tensor) -> Tensor:
        columns = [ids + self.offsets] if self.fused else ids.long().unbind(1)
        embedded = [table(column).flatten(1) for table, column in zip(self.tables, columns)]
        logits = self.head(torch.cat([floats, *embedded], dim=1)).squeeze(1)
        return functional.binary_cross_entropy_with_logits(logits, labels)


def _cnn() -> nn.Module:
    layers: list[nn.Module] = [nn.Unflatten(1, (1, 28, 28))]
    for inputs, outputs in (1, 32), (32, 64):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), _dense_stack(7 * 7 * 64, 128, 10))


def _mobilenet() -> nn.Module:
    from torchvision.models import mobilenet_v2  # Slow to load, and needed only here.

    return mobilenet_v2(num_classes=10)


def build(workload: str, tables: str = "fused") -> nn.Module:
    return {
        "toy": Toy,
        "mlp": lambda: Classifier(_dense_stack(784, 512, 256, 10)),
        "cnn": lambda: Classifier(_cnn()),
        "ctr": lambda: Ctr(tables == "fused"),
        "mobilenet": lambda: Classifier(_mobilenet()),
    }[workload]()
