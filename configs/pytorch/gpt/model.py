"""A character GPT. First put any text, of a megabyte or so, in input.txt beside job.json."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@cache
def characters(file: str) -> Tensor:
    path = Path(file).resolve()
    if not path.is_file():
        raise FileNotFoundError(f"put a text in {path}, or name one with --set model.args.text=FILE")
    text = path.read_text(encoding="utf-8")
    numbers = {character: number for number, character in enumerate(sorted(set(text)))}
    return torch.tensor([numbers[character] for character in text])


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.qkv, self.mix = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm1(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, vocabulary: int, layers: int, heads: int, width: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.empty(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width, bias=False), nn.Linear(width, vocabulary, False)
        self.head.weight = self.tokens.weight
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                # What adds to the residual stream starts smaller, so that depth does not inflate it.
                terms = 2 * layers if name.endswith(("mix.weight", "down.weight")) else 1
                nn.init.normal_(weight, std=0.02 / terms**0.5)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions[: ids.shape[1]])))


def model(args: dict) -> nn.Module:
    vocabulary = args.get("vocabulary") or int(characters(args["text"]).max()) + 1
    return GPT(vocabulary, args["layers"], args["heads"], args["width"], args["context"])


def dataset(split: str, args: dict) -> Tensor:
    ids, context = characters(args["text"]), args["context"]
    cut = len(ids) * 9 // 10
    if len(ids) - cut <= context:
        raise ValueError(f"{args['text']} needs more than {10 * context} characters")
    # A training row starts at every character. The evaluation scores each character once.
    part, stride = (ids[:cut], 1) if split == "train" else (ids[cut:], context)
    return part.unfold(0, context + 1, stride)


def loss(model: nn.Module, batch: Tensor) -> Tensor:
    with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
        return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
