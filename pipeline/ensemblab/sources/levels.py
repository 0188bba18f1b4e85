"""Pixels of more than 8 bits, and the one scaling that brings a data set of them to 8."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ensemblab.config.pixels import Window

STRAY_PIXELS = 10_000  # one pixel in this many, at either end, may be hot or dead
STRAY_IMAGES = 0.01


@dataclass(frozen=True)
class Levels:
    """`values` is (height, width, channels): grey or RGB, and then perhaps alpha."""

    values: NDArray[Any]
    zero_is_white: bool = False
    premultiplied: bool = False

    @property
    def colours(self) -> NDArray[Any]:
        return self.values[..., : 1 if self.values.shape[2] < 3 else 3]

    def extremes(self) -> tuple[float, float] | None:
        """The darkest and the brightest value, strays aside. None if there is no number."""
        values = self.colours[np.isfinite(self.colours)]
        if not len(values):
            return None
        strays = min(max(self.colours.shape[2], len(values) // STRAY_PIXELS), (len(values) - 1) // 2)
        ends = [strays, len(values) - 1 - strays]
        low, high = np.partition(values, ends)[ends]
        return float(low), float(high)

    def image(self, window: Window) -> Image.Image:
        """Without a `window`, the range is that of 16 bits. Pillow's own conversion would clip at 255."""
        colours, alpha = self.colours, self.values[..., self.colours.shape[2] :]
        if window:
            colours = _scaled(colours, *window)
        elif colours.dtype.kind == "f" or colours.min() < 0 or colours.max() > 65_535:
            kind = "floats" if colours.dtype.kind == "f" else "negative or beyond 16 bits"
            raise ValueError(
                f"its pixels are {kind}, which have no fixed range. Prepare the data set with `intensity: auto`, "
                "or save it in 8 or 16 bits"
            )
        else:
            colours = (colours.astype(np.uint16) >> 8).astype(np.uint8)
        opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
        pixels = np.dstack([255 - colours if self.zero_is_white else colours, _scaled(alpha, 0, opaque)])
        if self.premultiplied:  # only what shows through is still to be added: white
            pixels = np.minimum(pixels[..., :-1], pixels[..., -1:]) + (255 - pixels[..., -1:])
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def common_window(extremes: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """What spans the images' own extremes, but for a few images that are far out."""
    lows, highs = zip(*extremes, strict=True)
    spared = int(STRAY_IMAGES * len(extremes))
    return sorted(lows)[spared], sorted(highs)[-1 - spared]


def _scaled(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    """NaN, which marks missing data, becomes black."""
    scaled = (values.astype(np.promote_types(values.dtype, np.float32)).clip(black, white) - black) / (white - black)
    return np.asarray(np.nan_to_num(255 * scaled).round().clip(0, 255), np.uint8)
