"""Attention over a list of items in a gradwell table. It prints what a batch holds."""

import torch
from torch import nn


def model(args):
    print("sizes:", args["features"], args["classes"])
    return nn.Linear(args["features"]["x"] + 2 * args["features"]["item"], len(args["classes"]))


def predict(model, batch):
    if len(batch["x"]) == 3:
        print("batch:", {name: (list(value.shape), str(value.dtype)[6:]) for name, value in batch.items()})
        print("masks:", batch["history_mask"].int().tolist(), batch["shop_mask"].int().tolist())
        assert not batch["history"][~batch["history_mask"]].any()
    scores = (batch["history"] @ batch["item"][:, :, None])[..., 0].masked_fill(~batch["history_mask"], -1e9)
    attended = (scores.softmax(1)[..., None] * batch["history"]).sum(1)
    return model(torch.cat([batch["x"], attended, batch["item"]], 1))


def loss(model, batch):
    return nn.functional.cross_entropy(predict(model, batch), batch["label"])
