"""A transformer that predicts a user's next item. The items' vectors are rows of a gradwell table.

    python prepare.py sequences.txt
    gradwell --config job.json --model_dir run
    gradwell predict --config job.json --model_dir run users.jsonl --format parquet > users.parquet
    gradwell predict --config job.json --model_dir run items.jsonl --format parquet > items.parquet
    python rank.py

With `--set model.embeddings=null --set model.args.items=COUNT` they are an nn.Embedding instead.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class NextItem(nn.Module):
    def __init__(self, args: dict) -> None:
        super().__init__()
        width, dropout = args["width"], args["dropout"]
        self.positions = nn.Parameter(0.02 * torch.randn(args["longest"], width))
        self.enter = nn.Sequential(nn.LayerNorm(width), nn.Dropout(dropout))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, args["heads"], 2 * width, dropout, batch_first=True)
            for _ in range(args["layers"])
        )
        self.items = nn.Embedding(args["items"], width) if args.get("items") else None
        if self.items is not None:
            nn.init.uniform_(self.items.weight, -0.05, 0.05)  # as a table's rows start

    def forward(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """For each place in each history, the user's vector so far and the item's own."""
        items = batch["history"] if self.items is None else self.items(batch["ids"])
        length = items.shape[1]
        # Padding is on the right, so this hides it too.
        future = nn.Transformer.generate_square_subsequent_mask(length, items.device)
        users = self.enter(items + self.positions[:length])
        for layer in self.layers:
            users = layer(users, future, is_causal=True)
        return users, items


def model(args: dict) -> nn.Module:
    return NextItem(args)


def loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    users, items = model(batch)
    has_next = batch["ids_mask"][:, 1:]
    ids = batch["ids"][:, 1:][has_next]
    # The batch's other next items are the negatives, but for further copies of the right one.
    scores = users[:, :-1][has_next] @ items[:, 1:][has_next].T
    copies = (ids[:, None] == ids).fill_diagonal_(False)
    right = torch.arange(len(ids), device=ids.device)
    return F.cross_entropy(scores.masked_fill(copies, -torch.inf), right)


def predict(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """The user's vector, and then the last item's."""
    last = batch["ids_mask"].sum(1) - 1
    return torch.cat(model(batch), -1)[torch.arange(len(last), device=last.device), last]
