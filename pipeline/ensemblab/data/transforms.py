"""Stored images to network inputs, a batch at a time on the device. Augmentation is drawn an epoch ahead."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from ensemblab.config.settings import Recipe
from ensemblab.data.preprocessing import Preprocessing

ONE = 2**24  # an epoch's draws are integers, and a fraction is so many parts of this
ATTEMPTS = 10  # at a box that fits its image, as in torchvision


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


class Augmentation:
    """In order: the crop and its mirroring, the vertical flip, colour jitter, and mixup or CutMix."""

    def __init__(self, recipe: Recipe, transform: Transform, classes: int) -> None:
        self.recipe, self.transform, self.classes = recipe, transform, classes

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """(rows, count) integers, with no rows where the recipe asks for none of this."""
        recipe = self.recipe
        rows: list[NDArray[Any]] = [np.zeros((0, count))]
        random = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))  # torch's Beta takes no seed
        if recipe.min_area < 1:
            rows.append(draw_boxes(random, count, self.transform.stored, recipe.min_area))
        if recipe.vertical_flip:
            rows.append(random.integers(2, size=(1, count)))
        if recipe.jitter:
            rows.append(ONE * random.uniform(1 - recipe.jitter, 1 + recipe.jitter, (3, count)))
        if recipe.mixup or recipe.cutmix:
            rows.append(draw_mixtures(random, count, self.transform.size, recipe.mixup, recipe.cutmix))
        return torch.from_numpy(np.concatenate(rows).round()).long()

    def __call__(self, images: Tensor, labels: Tensor, crops: Draws | None, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Stored images to the network's inputs. Mixed images have (batch, classes) probabilities for labels."""
        recipe = self.recipe
        if recipe.min_area < 1:
            images, rows = resized_crop(images, rows[:4], self.transform.size, self.transform.interpolation), rows[4:]
            images = images if crops is None else images.flip(2).where(_each(crops.flip), images)
        else:
            images = self.transform.cut(images, crops)
        if recipe.vertical_flip:
            images, rows = images.flip(1).where(_each(rows[0].bool()), images), rows[1:]
        if recipe.jitter:
            images, rows = jitter(images, rows[:3] / ONE), rows[3:]
        if recipe.mixup or recipe.cutmix:
            images, labels = mix(images, labels, self.classes, rows[0] / ONE, rows[1:])
        return self.transform.standardise(images), labels


def draw_boxes(random: np.random.Generator, count: int, shape: tuple[int, int], min_area: float) -> np.ndarray:
    """(4, count) tops, lefts, heights and widths, of 3/4 to 4/3 the image's own aspect; failing that, all of it."""
    area = random.uniform(min_area, 1, (ATTEMPTS, count))
    aspect = np.exp(random.uniform(math.log(3 / 4), math.log(4 / 3), (ATTEMPTS, count)))
    whole = np.array(shape)[:, None]
    tried = (whole[..., None] * np.sqrt([area / aspect, area * aspect])).round().clip(min=1).astype(int)
    fits = (tried <= whole[..., None]).all(0)
    sides = np.where(fits.any(0), tried[:, fits.argmax(0), np.arange(count)], whole)
    return np.concatenate([random.integers(whole - sides + 1), sides])


def resized_crop(images: Tensor, boxes: Tensor, size: tuple[int, int], interpolation: str = "bilinear") -> Tensor:
    """Each (height, width, channels) image's own box, resized with antialiasing, as two matrix products."""

    def weights(start: Tensor, length: Tensor, stored: int, wanted: int) -> Tensor:
        source, target = (torch.arange(count, device=images.device) + 0.5 for count in (stored, wanted))
        source, length = source - start[:, None, None], length[:, None, None]
        distance = (source - target[:, None] * length / wanted).abs() / (length / wanted).clamp(min=1)
        kernel = (1 - distance).clamp(min=0)
        if interpolation == "bicubic":  # Keys's kernel with a = −1/2, as in Pillow
            far = (1 - distance) * (2 - distance).clamp(min=0).square() / 2
            kernel = torch.where(distance < 1, (1.5 * distance - 2.5) * distance.square() + 1, far)
        kernel = kernel * ((source > 0) & (source < length))
        return kernel / kernel.sum(-1, keepdim=True)

    down, across = (weights(boxes[axis], boxes[2 + axis], images.shape[1 + axis], size[axis]) for axis in (0, 1))
    with torch.autocast(images.device.type, enabled=False):
        rows = torch.einsum("nyh,nhwc->nywc", down, images.float())
        images = torch.einsum("nxw,nywc->nyxc", across, rows).contiguous()
    return images.clamp(0, 255) if interpolation == "bicubic" else images


def jitter(images: Tensor, factors: Tensor) -> Tensor:
    """Brightness, contrast and saturation, in that order, each by its (batch,) factors."""

    def grey(pixels: Tensor) -> Tensor:
        if pixels.shape[-1] != 3:
            return pixels
        return 0.2989 * pixels[..., :1] + 0.587 * pixels[..., 1:2] + 0.114 * pixels[..., 2:]

    brightness, contrast, saturation = map(_each, factors)
    images = (images * brightness).clamp(0, 255)
    images = grey(images).mean((1, 2, 3), keepdim=True).lerp(images, contrast).clamp(0, 255)
    return grey(images).lerp(images, saturation).clamp(0, 255)


def draw_mixtures(
    random: np.random.Generator, count: int, size: tuple[int, int], mixup: float, cutmix: float
) -> np.ndarray:
    """(5, count): mixup's λ, and CutMix's top, left, bottom and right. With both, each image gets one of the two."""
    cut = random.random(count) < (0.5 if mixup and cutmix else bool(cutmix))
    alpha = np.where(cut, cutmix, mixup)
    kept, whole = random.beta(alpha, alpha), np.array(size)[:, None]
    centre, half = random.integers(whole, size=(2, count)), (cut * np.sqrt(1 - kept) * whole / 2).astype(int)
    return np.vstack([ONE * np.where(cut, 1, kept), (centre - half).clip(min=0), (centre + half).clip(max=whole)])


def mix(images: Tensor, labels: Tensor, classes: int, kept: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """An image keeps the share `kept` of itself outside its box. The rest is the image before it in the batch."""
    top, left, bottom, right = boxes[..., None]
    down, across, each_class = (torch.arange(count, device=images.device) for count in (*images.shape[1:3], classes))
    inside = ((down >= top) & (down < bottom))[:, :, None] & ((across >= left) & (across < right))[:, None, :]
    own = kept[:, None, None] * ~inside
    images, labels = images.float(), (labels[:, None] == each_class).float()
    return images.roll(1, 0).lerp(images, own[..., None]), labels.roll(1, 0).lerp(labels, own.mean((1, 2))[:, None])


def _each(values: Tensor) -> Tensor:
    return values[:, None, None, None]
