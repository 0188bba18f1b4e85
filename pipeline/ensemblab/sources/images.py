"""Image files to pixels, as a viewer shows them. Preparation and prediction both come through here."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from ensemblab.errors import UserError

MAX_PIXELS = 80_000_000
# Pillow cannot read these. They count as images all the same, so that nobody trains without them unawares.
_TO_CONVERT = {".heic", ".heif", ".dcm"}
_READABLE = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".avif", ".jp2"}
_READABLE |= {".ppm", ".pgm", ".pbm"}
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _READABLE or path.suffix.lower() in _TO_CONVERT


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


def load_image(path: Path | IO[bytes], shape: tuple[int, int, int], *, banner: int = 0) -> NDArray[np.uint8]:
    """The picture, upright and in sRGB, scaled to cover `shape` (height, width, 1 or 3) and cut to its centre.

    `banner` is a number of pixel rows to take off the bottom first.
    """
    with open_image(path) as file:
        full_height = file.height
        # A JPEG decodes several times faster at a fraction of its size. Twice the target leaves resizing enough.
        file.draft(None, (2 * max(shape[:2]),) * 2)
        ImageOps.exif_transpose(file, in_place=True)
        image = _as_shown(file)
        if banner:
            image = image.crop((0, 0, image.width, round(image.height * (1 - banner / full_height))))
        return fit(image, shape)


def fit(image: Image.Image, shape: tuple[int, int, int]) -> NDArray[np.uint8]:
    """Scale a grey or RGB image to cover `shape`, and cut out its centre."""
    height, width, channels = shape
    fitted = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return np.array(fitted.convert("L" if channels == 1 else "RGB")).reshape(shape)


@contextmanager
def open_image(path: Path | IO[bytes]) -> Iterator[Image.Image]:
    """Read an image's header. Any failure, there or in the block's decoding, is a UserError that names the file."""
    name = path if isinstance(path, Path) else getattr(path, "name", "The image")
    too_large = f"{name}: larger than the limit of {MAX_PIXELS:,} pixels. Scale it down"
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is rotated.
        with (
            path.open("rb") if isinstance(path, Path) else nullcontext(path) as file,
            Image.open(file, formats=_formats()) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise UserError(too_large)
            yield image
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise UserError(too_large) from error
    except UnidentifiedImageError as error:
        raise UserError(f"{name}: {_why_unidentified(path)}") from error
    except Exception as error:  # Pillow's decoders fail on damaged files with many types of error
        raise UserError(f"{name}: {getattr(error, 'strerror', None) or error}") from error


@cache
def _formats() -> tuple[str, ...]:
    """Only the decoders of the listed suffixes: another of Pillow's would run Ghostscript on a file."""
    return tuple(sorted({kind for suffix, kind in Image.registered_extensions().items() if suffix in _READABLE}))


def _why_unidentified(path: Path | IO[bytes]) -> str:
    if isinstance(path, Path) and not path.stat().st_size:
        return "the file is empty"
    if isinstance(path, Path) and path.suffix.lower() in _TO_CONVERT:
        return f"{path.suffix} files are not supported. Convert it to JPEG or PNG"
    return "not an image, or a damaged one"


def _as_shown(image: Image.Image) -> Image.Image:
    """In 8-bit grey or sRGB, with whatever is transparent on white."""
    if image.mode.startswith(("I", "F")):
        return _eight_bits(image)
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    elif image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image.convert("RGB") if image.mode == "CMYK" else image


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which would turn a 16-bit image white."""
    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > 65_535:
        raise ValueError("its pixels are floats, signed or 32-bit, which have no fixed range. Save it in 8 or 16 bits")
    grey = Image.fromarray((levels >> 8).astype(np.uint8))
    white_is_zero = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    return ImageOps.invert(grey) if white_is_zero else grey  # Pillow inverts such a TIFF itself only up to 8 bits


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a colour profile that is damaged or for another mode: viewers ignore those too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
