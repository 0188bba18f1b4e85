"""Two corruptions from each family of Hendrycks and Dietterich (2019): noise, blur, weather or light, and digital.

They are our own, so their scores are not those of CIFAR-10-C. Each takes (n, channels, height, width) pixels in
[0, 1] and a strength in (0, 1]. Lengths are shares of the image's side. Draws are made on the CPU, and so are the
same on any device.
"""

import math

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from ensemblab.config.sections import SEVERITIES


def gaussian(images: Tensor, strength: float, draws: Generator) -> Tensor:
    return images + 0.15 * strength * torch.randn(images.shape, generator=draws).to(images)


def impulse(images: Tensor, strength: float, draws: Generator) -> Tensor:
    """Salt and pepper."""
    chance, each = torch.rand(images.shape, generator=draws).to(images), 0.04 * strength
    return images.masked_fill(chance < each, 0).masked_fill(chance > 1 - each, 1)


def defocus(images: Tensor, strength: float, draws: Generator) -> Tensor:
    """Gaussian blur."""
    for axis in (2, 3):
        images = _smeared(images, axis, (0.008 + 0.032 * strength) * min(images.shape[2:]), box=False)
    return images


def motion(images: Tensor, strength: float, draws: Generator) -> Tensor:
    """Along the rows or, for half of the images, along the columns."""
    reach = 0.5 + 0.1 * strength * min(images.shape[2:])
    across = torch.rand(len(images), 1, 1, 1, generator=draws).to(images) < 0.5
    return torch.where(across, _smeared(images, 3, reach, box=True), _smeared(images, 2, reach, box=True))


def brightness(images: Tensor, strength: float, draws: Generator) -> Tensor:
    return images + 0.35 * strength


def fog(images: Tensor, strength: float, draws: Generator) -> Tensor:
    """A light grey veil, whose thickness varies smoothly over the image."""
    patches = torch.rand(len(images), 1, 4, 4, generator=draws).to(images)
    veil = strength * (0.3 + 0.5 * F.interpolate(patches, images.shape[2:], mode="bilinear"))
    return images * (1 - veil) + 0.8 * veil


def contrast(images: Tensor, strength: float, draws: Generator) -> Tensor:
    mean = images.mean((2, 3), keepdim=True)
    return mean + (images - mean) * (1 - 0.8 * strength)


def pixelate(images: Tensor, strength: float, draws: Generator) -> Tensor:
    coarse = [math.ceil(side * (0.9 - 0.6 * strength)) for side in images.shape[2:]]
    small = F.interpolate(images, coarse, mode="bilinear", antialias=True)
    return F.interpolate(small, images.shape[2:], mode="nearest-exact")


def _smeared(images: Tensor, axis: int, reach: float, box: bool) -> Tensor:
    """Each pixel becomes a weighted mean of its row or column. `reach` is a half-width or a deviation, in pixels."""
    places = torch.arange(images.shape[axis]).to(images)
    distances = (places[:, None] - places).abs()
    weights = (reach + 0.5 - distances).clamp(0, 1) if box else torch.exp(-0.5 * (distances / reach).square())
    weights = weights.masked_fill(weights < 1e-6, 0)  # a CPU is slow with subnormal numbers
    return (images.transpose(axis, 3) @ (weights / weights.sum(0))).transpose(axis, 3)


BY_NAME = {each.__name__: each for each in (gaussian, impulse, defocus, motion, brightness, fog, contrast, pixelate)}


def corrupt(images: Tensor, name: str, severity: int, draws: Generator) -> Tensor:
    """Stored uint8 (n, height, width, channels) images, to the same."""
    pixels = BY_NAME[name](images.permute(0, 3, 1, 2).contiguous() / 255, severity / len(SEVERITIES), draws)
    return (255 * pixels.clamp(0, 1)).round().byte().permute(0, 2, 3, 1).contiguous()
