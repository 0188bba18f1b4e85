"""Image files to pixels, as a viewer shows them. Preparation and prediction both come through here."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps

from ensemblab.config.pixels import Fit, Window
from ensemblab.errors import UserError
from ensemblab.sources.decoding import MAX_PIXELS as MAX_PIXELS
from ensemblab.sources.decoding import READABLE, TO_CONVERT, Encoded, decode, opened, with_pillow
from ensemblab.sources.levels import Levels
from ensemblab.sources.listing import Flaw, Shape

MUCH_CUT = 0.4  # of an image. A square takes a quarter off a 4:3 photo, and a third off a 3:2 one
BLANK_RANGE = 16  # of the 256 levels. 12-bit data that is read as 16-bit stays under it
_TURNS = {  # what undoes each EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def is_image(path: Path) -> bool:
    return path.suffix.lower() in READABLE or path.suffix.lower() in TO_CONVERT


def find_images(folder: Path) -> list[Path]:
    return list(filter(is_image, find_files(folder)))


def find_files(folder: Path) -> list[Path]:
    """The files in `folder` and below it, sorted. Links are followed; hidden files and other clutter are skipped."""

    def walk(current: Path, above: frozenset[Path]) -> Iterator[Path]:
        if (real := current.resolve()) in above:
            raise UserError(f"{current} is a link to a folder that contains it. Remove the link.")
        for entry in sorted(os.scandir(current), key=lambda entry: entry.name):
            if is_clutter(entry.name):
                continue
            path = current / entry.name
            if entry.is_dir():
                yield from walk(path, above | {real})
            else:
                yield path

    return list(walk(folder, frozenset()))


def load_image(
    path: Encoded, shape: Shape, *, banner: int = 0, how: Fit = "crop", intensity: Window = None
) -> NDArray[np.uint8]:
    """The picture, upright and in sRGB, fitted to `shape` (height, width, 1 or 3).

    `banner` is a number of pixel rows to take off the bottom first. `intensity` has the values that become black
    and white, in an image of more than 8 bits.
    """
    return load_with_flaws(path, shape, banner, how, intensity)[0]


def load_with_flaws(
    path: Encoded, shape: Shape, banner: int, how: Fit, intensity: Window
) -> tuple[NDArray[np.uint8], list[Flaw]]:
    with opened(path) as file:
        # A JPEG decodes several times faster at a fraction of its size. Twice the target leaves resizing enough.
        picture = decode(file, 2 * max(shape[:2]), all_bits=bool(intensity))
        image = picture.content.image(intensity) if isinstance(picture.content, Levels) else picture.content
        if isinstance(picture.orientation, int) and picture.orientation in _TURNS:
            image = image.transpose(_TURNS[picture.orientation])
        deep_grey = isinstance(picture.content, Levels) and image.mode == "L"  # its profile is for the stored values
        image = _as_shown(image, None if deep_grey else picture.profile)
        if banner:
            image = image.crop((0, 0, image.width, round(image.height * (1 - banner / picture.height))))
        pixels, flaws = fit_with_flaws(image, shape, how)
        return pixels, [*flaws, "stacks"] if picture.pages else flaws


def fit(image: Image.Image, shape: Shape, how: Fit = "crop") -> NDArray[np.uint8]:
    """Scale a grey or RGB image to cover `shape` and cut out its centre, to lie inside it on black, or to fill it."""
    height, width, channels = shape
    if how == "crop":
        fitted = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    else:
        scale = min(width / image.width, height / image.height)
        inner = (max(1, round(scale * image.width)), max(1, round(scale * image.height)))
        scaled = image.resize(inner if how == "pad" else (width, height), Image.Resampling.BICUBIC)
        fitted = Image.new(image.mode, (width, height))
        fitted.paste(scaled, ((width - scaled.width) // 2, (height - scaled.height) // 2))
    return np.array(fitted.convert("L" if channels == 1 else "RGB")).reshape(shape)


def fit_with_flaws(image: Image.Image, shape: Shape, how: Fit) -> tuple[NDArray[np.uint8], list[Flaw]]:
    pixels = fit(image, shape, how)
    flaws: list[Flaw] = ["cut"] if how == "crop" and cut_share(image.size, shape) > MUCH_CUT else []
    return pixels, [*flaws, "blank"] if is_blank(fit(image, shape, "squash") if how == "pad" else pixels) else flaws


def cut_share(size: tuple[int, int], shape: Shape = (1, 1, 1)) -> float:
    """How much of an image of `size` (width, height) the centre cut to `shape` takes off."""
    ratio = size[0] * shape[0] / (size[1] * shape[1])
    return 1 - min(ratio, 1 / ratio)


def is_blank(pixels: NDArray[np.uint8]) -> bool:
    return all(np.ptp(pixels[..., channel]) < BLANK_RANGE for channel in range(pixels.shape[2]))


@contextmanager
def open_image(path: Encoded) -> Iterator[Image.Image]:
    """Read an image's header. Any failure, there or in the block's decoding, is a UserError that names the file."""
    with opened(path) as file, with_pillow(file, lambda image: image) as image:
        yield image


def _as_shown(image: Image.Image, profile: object) -> Image.Image:
    """In 8-bit grey or sRGB, with whatever is transparent on white."""
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    elif image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image.convert("RGB") if image.mode == "CMYK" else image


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a colour profile that is damaged or for another mode: viewers ignore those too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
