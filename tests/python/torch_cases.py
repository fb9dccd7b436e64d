"""Writes, for each preset, what PyTorch computes from random inputs. Usage: torch_cases.py FOLDER.

Each file has the weights (`state/`), the logits in evaluation mode, and the loss and gradients
(`push/`) in training mode. The push of a moving average is the batch's own statistic.
"""

import json
import sys
from itertools import combinations
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

ROWS, IDS, DIM = 16, 11, 4
LISTS = {"user": 1, "item": 1, "history": 3}
TABLES = {"user": "user", "item": "items", "history": "items"}


def write(case, model, network, inputs, extra=None, smoothing=0.0):
    """`inputs` have their channels last. The network runs in double precision."""
    tensors = {f"state/{name}": value.clone() for name, value in network.state_dict().items()}
    network.double()
    doubles = [value.double() for value in inputs.values()]
    logits = network.eval()(*doubles)
    labels = torch.randint(max(2, logits.shape[1]), (len(logits),))
    for layer in network.modules():
        if hasattr(layer, "running_mean"):
            layer.momentum = 1.0
    trained = network.train()(*doubles)
    if logits.shape[1] == 1:
        targets = labels.double() * (1 - smoothing) + smoothing / 2
        loss = functional.binary_cross_entropy_with_logits(trained[:, 0], targets)
    else:
        loss = functional.cross_entropy(trained, labels, label_smoothing=smoothing)
    loss.backward()
    tensors |= {f"push/{name}": value.grad for name, value in network.named_parameters()}
    tensors |= {f"push/{name}": value for name, value in network.named_buffers()}
    tensors |= {f"input/{name}": value for name, value in inputs.items()}
    tensors |= {"labels": labels, "logits": logits, "loss": loss[None]} | (extra or {})
    about = {"model": model | {"heads": [{"label_smoothing": smoothing}]}, "features": list(inputs)}
    save_file(
        {name: value.detach().float().contiguous() for name, value in tensors.items()},
        Path(sys.argv[1], case),
        {"case": json.dumps(about)},
    )


class Recommender(nn.Module):
    """The four models, from their papers. Weights are made at their first use."""

    def __init__(self, preset, weights):
        super().__init__()
        self.preset, self.weights = preset, weights

    def parameter(self, name, *shape):
        if not hasattr(self, name):
            self.register_parameter(name, nn.Parameter(torch.randn(shape) * 0.3))
        return getattr(self, name)

    def dense(self, name, values, units, bias=True):
        if not hasattr(self, name):
            self.add_module(name, nn.Linear(values.shape[1], units, bias=bias))
        return getattr(self, name)(values)

    def embed(self, prefix, lists, dim):
        vectors = []
        for name, ids in zip(LISTS, lists, strict=True):
            table = self.parameter(f"{prefix}embedding/{TABLES[name]}", IDS, dim)
            weights = self.weights[name].to(table.dtype)
            total = functional.embedding_bag(
                ids.long(), table, mode="sum", per_sample_weights=weights
            )
            vectors.append(total / weights.sum(1, keepdim=True) if name == "history" else total)
        return vectors

    def top(self, prefix, values):
        for number, units in enumerate([6, 5], 1):
            values = self.dense(f"{prefix}hidden_{number}", values, units).relu()
        return self.dense(f"{prefix}output", values, 1)

    def forward(self, numbers, *lists):
        vectors = self.embed("", lists, DIM)
        if self.preset == "dcn":
            first = crossed = torch.cat([numbers, *vectors], 1)
            for number in (1, 2, 3):
                crossed = first * self.dense(f"cross_{number}", crossed, first.shape[1]) + crossed
            return self.top("", crossed)
        if self.preset == "dlrm":
            bottom = self.dense("bottom_2", self.dense("bottom_1", numbers, 64).relu(), DIM).relu()
            fields = torch.stack([bottom, *vectors], 1)
            later, earlier = torch.tril_indices(fields.shape[1], fields.shape[1], -1)
            return self.top("", torch.cat([bottom, (fields @ fields.mT)[:, later, earlier]], 1))
        fields = [self.dense("factors/numbers", numbers, DIM, bias=False), *vectors]
        logits = self.parameter("linear/bias", 1) + sum(self.embed("linear/", lists, 1))
        logits = logits + self.dense("linear/dense", numbers, 1, bias=False)
        logits = logits + sum((a * b).sum(1, keepdim=True) for a, b in combinations(fields, 2))
        return logits if self.preset == "fm" else logits + self.top("deep/", torch.cat(fields, 1))


def recommender(preset):
    inputs = {"numbers": torch.randn(ROWS, 3)}
    inputs |= {name: torch.randint(IDS, (ROWS, count)).float() for name, count in LISTS.items()}
    weights = {name: torch.rand(ROWS, count) + 0.5 for name, count in LISTS.items()}
    network = Recommender(preset, weights)
    network(*inputs.values())
    model = {
        "preset": preset,
        "embedding_dim": DIM,
        "shared_tables": {"items": ["item", "history"]},
        "combiners": {"history": "mean"},
    } | ({} if preset == "fm" else {"hidden": [6, 5]})
    extra = {f"weights/{name}": value for name, value in weights.items()}
    write(preset, model, network, inputs, extra, smoothing=0.1 if preset == "dcn" else 0.0)


def image_case(case, model, network, shape):
    """Gives the network's normalisations weights of their own, unless it is trained."""
    for layer in network.modules():
        if hasattr(layer, "running_mean") and case != "resnet18":
            for tensor in (layer.weight, layer.running_var):
                nn.init.uniform_(tensor, 0.7, 1.3)
            for tensor in (layer.bias, layer.running_mean):
                nn.init.uniform_(tensor, -0.3, 0.3)
    network.register_forward_pre_hook(lambda _, images: images[0].movedim(-1, 1))
    write(case, model, network, {"image": torch.randn(9 if case == "cnn" else 4, *shape)}, smoothing=0.1)


class ChannelsLast(nn.Module):
    def forward(self, values):
        return values.movedim(1, -1).flatten(1)


def sequence(layers):
    network = nn.Sequential()
    for name, layer in layers.items():
        network.add_module(name, layer)
    return network


def volume():
    layers = [
        {"name": "a", "type": "conv", "filters": 9, "size": [3, 2, 3], "stride": [1, 1, 2]}
        | {"padding": [1, 0, 1]},
        {"name": "b", "type": "batch_norm", "activation": "relu6"},
        {"name": "c", "type": "max_pool", "size": 3, "stride": 2, "padding": 1},
        {"name": "d", "type": "depthwise_conv", "size": 3, "padding": "same"},
        {"name": "e", "type": "conv", "filters": 41, "size": 3, "stride": 2, "padding": 1},
        {"name": "f", "type": "average_pool", "size": 2, "stride": 1, "padding": 1},
        {"name": "g", "type": "global_max_pool"},
        {"name": "h", "type": "dense", "units": 3},
    ]
    network = {
        "a": nn.Conv3d(2, 9, (3, 2, 3), (1, 1, 2), (1, 0, 1)),
        "b": nn.BatchNorm3d(9),
        "clamp": nn.ReLU6(),
        "c": nn.MaxPool3d(3, 2, 1),
        "d": nn.Conv3d(9, 9, 3, padding=1, groups=9),
        "e": nn.Conv3d(9, 41, 3, 2, 1),
        "f": nn.AvgPool3d(2, 1, 1, count_include_pad=False),
        "g": nn.AdaptiveMaxPool3d(1),
        "flat": nn.Flatten(),
        "h": nn.Linear(41, 3),
    }
    image_case("volume", {"layers": layers}, sequence(network), (9, 12, 15, 2))


def cnn():
    network = {}
    for number, (inputs, outputs) in enumerate([(1, 32), (32, 64)], 1):
        network[f"conv_{number}"] = nn.Conv2d(inputs, outputs, 3, padding=1)
        network[f"pool_{number}"] = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2))
    network |= {"flat": ChannelsLast(), "hidden_1": nn.Linear(7 * 6 * 64, 128), "relu": nn.ReLU()}
    network["output"] = nn.Linear(128, 10)
    image_case("cnn", {"preset": "cnn"}, sequence(network), (28, 27, 1))


def main():
    torch.manual_seed(0)
    for preset in ("fm", "deepfm", "dcn", "dlrm"):
        recommender(preset)
    volume()
    cnn()
    for preset, network in [
        ("resnet18", timm.create_model("resnet18.a1_in1k", pretrained=True)),
        ("mobilenet_v2", timm.create_model("mobilenetv2_100", num_classes=10)),
    ]:
        image_case(preset, {"preset": preset}, network, (64, 70, 3))


if __name__ == "__main__":
    main()
