"""Stored images to network inputs, a batch at a time on the device."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ensemblab.data.preprocessing import Preprocessing


class Draws(NamedTuple):
    """Each image's crop corner in its padded picture, and whether it is mirrored. All are (n,)."""

    top: Tensor
    left: Tensor
    flip: Tensor


class Transform(nn.Module):
    """uint8 (batch, height, width, channels) to standardised float32 (batch, channels, h, w), channels-last."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing, pad: int = 0, flip: bool = False) -> None:
        super().__init__()
        self.stored, self.resized, self.size = preprocessing.shape[:2], preprocessing.resized, preprocessing.size
        self.pad, self.flip, self.interpolation = pad, flip, preprocessing.interpolation
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(preprocessing.std), persistent=False)

    @property
    def random(self) -> bool:
        return self.flip or self.pad > 0 or self.size != self.resized

    def draw(self, count: int, generator: torch.Generator) -> Draws:
        room = [full + 2 * self.pad - cut + 1 for full, cut in zip(self.resized, self.size, strict=True)]
        top, left, flip = (torch.randint(high, (count,), generator=generator) for high in (*room, 1 + self.flip))
        return Draws(top, left, flip.bool())

    def forward(self, images: Tensor, draws: Draws | None = None) -> Tensor:
        return self.standardise(self.cut(images, draws))

    def cut(self, images: Tensor, draws: Draws | None) -> Tensor:
        """With `draws`: pad with black, crop and mirror each image. Without: the central crop."""
        if self.resized != self.stored:
            planes = images.permute(0, 3, 1, 2).float()
            images = F.interpolate(planes, self.resized, mode=self.interpolation, antialias=True).permute(0, 2, 3, 1)
            images = images.clamp(0, 255) if self.interpolation == "bicubic" else images
        height, width = self.size
        if draws is None:
            top, left = (self.resized[0] - height) // 2, (self.resized[1] - width) // 2
            images = images[:, top : top + height, left : left + width]
        else:
            padded = F.pad(images, (0, 0, self.pad, self.pad, self.pad, self.pad))
            each, down, across = (torch.arange(count, device=images.device) for count in (len(images), height, width))
            rows = draws.top[:, None] + down
            columns = draws.left[:, None] + torch.where(draws.flip[:, None], width - 1 - across, across)
            images = padded[each[:, None, None], rows[:, :, None], columns[:, None, :]]
        return images

    def standardise(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).permute(0, 3, 1, 2)
