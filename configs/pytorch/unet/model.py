"""A 3D U-Net that finds the ball in a noisy volume, and leaves out a box that is as bright."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Volumes:
    def __init__(self, seeds: range, side: int) -> None:
        self.seeds = seeds
        self.grid = torch.cartesian_prod(*[torch.linspace(0, 1, side)] * 3).view(side, side, side, 3)

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        # A generator of its own makes an index the same volume in every epoch, as a file would be.
        own = torch.Generator().manual_seed(self.seeds[index])
        centres = 0.2 + 0.6 * torch.rand(2, 3, generator=own)
        radius = 0.12 + 0.1 * torch.rand(1, generator=own)
        ball = (self.grid - centres[0]).norm(dim=-1) < radius
        box = ((self.grid - centres[1]).abs() < torch.tensor([0.3, 0.06, 0.06])).all(-1)
        volume = (ball | box) + 0.5 * torch.randn(ball.shape, generator=own)
        return {"volume": volume[None], "mask": ball[None].float()}


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(layer, nn.BatchNorm3d(outputs), nn.ReLU())


class Level(nn.Module):
    """Halves the sides, runs the levels below, and joins the result to its own input."""

    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        wide = 2 * channels
        below = Level(wide, depth - 1) if depth > 1 else convolution(wide, wide)
        up = nn.ConvTranspose3d(wide, channels, 2, stride=2)
        self.inner = nn.Sequential(convolution(channels, wide, stride=2), below, up)
        self.join = convolution(wide, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.join(torch.cat([x, self.inner(x)], 1))


def model(args: dict) -> nn.Module:
    channels = args["channels"]
    return nn.Sequential(convolution(1, channels), Level(channels, 2), nn.Conv3d(channels, 1, 1))


def dataset(split: str, args: dict) -> Volumes:
    return Volumes(range(32, 32 + args["volumes"]) if split == "train" else range(32), args["side"])


def dice(found: Tensor, mask: Tensor) -> Tensor:
    return ((2 * found * mask).flatten(1).sum(1) / (found + mask).flatten(1).sum(1)).mean()


def loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    logits, mask = model(batch["volume"]), batch["mask"]
    return F.binary_cross_entropy_with_logits(logits, mask) + 1 - dice(logits.sigmoid(), mask)


def metrics(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"dice": dice((model(batch["volume"]) > 0).float(), batch["mask"])}
