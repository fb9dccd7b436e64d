"""A frozen Hugging Face encoder with low-rank adapters, which classifies texts. Needs transformers.

First put texts.csv beside job.json, with the columns text and label. Every tenth row is held out.
`adapt` names the linear layers that get adapters; with [] only the head learns.
"""

import csv
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer


def read(args: dict) -> tuple[list[str], list[int]]:
    """The texts, and the places of their labels in sorted order."""
    path = Path(args["csv"]).resolve()
    if not path.is_file():
        raise FileNotFoundError(f"put a CSV in {path}, or name one with --set model.args.csv=FILE")
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    if len(rows) < 10 or not {"text", "label"} <= rows[0].keys():
        raise ValueError(f"{path} needs the columns text and label, and at least 10 rows")
    classes = sorted({row["label"] for row in rows})
    return [row["text"] for row in rows], [classes.index(row["label"]) for row in rows]


class Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen, self.down = frozen, nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Parameter(torch.zeros(rank, frozen.out_features))

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.down(x) @ self.up


class Classifier(nn.Module):
    def __init__(self, args: dict) -> None:
        super().__init__()
        self.body = AutoModel.from_pretrained(args["encoder"]).requires_grad_(False)
        for name, layer in list(self.body.named_modules()):
            if name.rpartition(".")[2] in args["adapt"]:
                self.body.set_submodule(name, Adapted(layer, args["rank"]))
        self.head = nn.Linear(self.body.config.hidden_size, max(read(args)[1]) + 1)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        states = self.body(batch["ids"], attention_mask=batch["mask"]).last_hidden_state
        mask = batch["mask"][..., None]
        return self.head((states * mask).sum(1) / mask.sum(1))


def model(args: dict) -> nn.Module:
    return Classifier(args)


def dataset(split: str, args: dict) -> list[tuple[list[int], int]]:
    texts, labels = read(args)
    tokenizer = AutoTokenizer.from_pretrained(args["encoder"])
    ids = tokenizer(texts, truncation=True, max_length=args["max_tokens"]).input_ids
    return [row for at, row in enumerate(zip(ids, labels)) if (at % 10 == 9) == (split == "eval")]


def collate(rows: list[tuple[list[int], int]]) -> dict[str, Tensor]:
    ids = nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids, _ in rows], True, padding_value=-1)
    return {"ids": ids.clamp(min=0), "mask": ids >= 0, "label": torch.tensor([y for _, y in rows])}


def loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch), batch["label"])


def predict(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(batch).softmax(1)


def metrics(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"accuracy": (model(batch).argmax(1) == batch["label"]).float().mean()}
