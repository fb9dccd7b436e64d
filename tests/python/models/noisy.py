"""Dropout, batch norm, and augmentation from all three generators. Files in its folder order faults."""

import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

ROWS = 200


def obey(place):
    """Whichever process first removes the file does what it says."""
    for order in ("hang", "spin", "exit"):
        try:
            Path(f"{order}-in-{place}").unlink()
        except FileNotFoundError:
            continue
        print(f"obeying {order}")
        if order == "exit":
            os._exit(7)
        while order == "spin":
            pass
        time.sleep(3600)


class Rows:
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        obey("dataset")
        noise = random.random() + np.random.rand() + torch.rand(())
        return torch.tensor([index % 13, index % 7]) + noise, index


def dataset(split, args):
    return Rows() if split == "train" else None


def collate(rows):
    x, index = torch.utils.data.default_collate(rows)
    return {"x": x * random.uniform(0.9, 1.1), "index": index}


def model(args):
    if args.get("count"):
        return nn.ParameterDict({"visits": torch.zeros(ROWS)})
    return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 1))


def loss(model, batch):
    obey("loss")
    if isinstance(model, nn.ParameterDict):
        return -model["visits"][batch["index"]].sum()
    return (model(batch["x"])[:, 0] - batch["index"] % 13).square().mean()
