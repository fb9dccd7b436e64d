"""Small modules with what real ones have, chosen by args["net"]. Nothing in them is random after the start."""

import torch
from torch import nn
from torch.nn import functional

ROWS = 77


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(1, 4, 3, bias=False), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 5)
        )

    def forward(self, x, ids):
        return self.layers(x[:, None])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix, self.head = nn.Embedding(5, 6), nn.Linear(6, 6), nn.Linear(6, 5, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, x, ids):
        return self.head(torch.tanh(self.mix(self.embedding(ids) + x)))


class Odd(nn.Module):
    """A frozen layer, a layer that only some batches use, one that none does, and buffers of every kind."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.main, self.rare, self.unused = nn.Linear(6, 5), nn.Linear(6, 5), nn.Linear(1, 1)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.empty = nn.Parameter(torch.empty(0))
        self.register_buffer("mask", torch.tensor([0, 0, 0, 0, 0, -torch.inf]))
        self.register_buffer("count", torch.tensor(2**60 + 1))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("average", torch.zeros(6))
        self.register_buffer("phase", torch.polar(torch.ones(2), torch.tensor([1.0, 2.0])))
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, x, ids):
        if self.training:
            self.count += 1
            self.calls += 1
            self.flags = ~self.flags
            self.average = 0.9 * self.average + 0.1 * x.mean(0)
        self.cache = torch.zeros(len(x))
        hidden = self.frozen(x - self.average) * (x + self.mask).softmax(1) * self.phase[0].real
        logits = self.main(hidden) * self.scale / (1 + self.calls / 100)
        return logits + self.rare(x) if ids[0] == 0 else logits


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 5, sparse=True)

    def forward(self, x, ids):
        return self.embedding(ids)


class Cast(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 8).bfloat16().requires_grad_(False)
        self.head = nn.Linear(8, 5)

    def forward(self, x, ids):
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.head(self.body(x)).float()


class Viewed(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 5)
        self.decoder = self.encoder.weight.data.t()

    def forward(self, x, ids):
        return self.encoder(x + self.encoder(x) @ self.decoder.t())


def model(args):
    nets = {"normed": Normed, "tied": Tied, "odd": Odd, "sparse": Sparse, "cast": Cast, "viewed": Viewed}
    module = torch.jit.script(Normed()) if args["net"] == "scripted" else nets[args["net"]]()
    return torch.compile(module, backend="aot_eager") if args.get("compile") else module


def dataset(split, args):
    rows = ROWS if split == "train" else 21
    x = torch.randn(rows, 6)
    return torch.utils.data.TensorDataset(x, torch.randint(5, (rows,)), x[:, :5].argmax(1))


def loss(model, batch):
    x, ids, label = batch
    return functional.cross_entropy(model(x, ids), label)


def metrics(model, batch):
    return {"acc": (predict(model, batch).argmax(1) == batch[2]).float().mean()}


def predict(model, batch):
    return model(*batch[:2])
