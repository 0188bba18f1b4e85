"""An image file to the picture in it. Pillow reads most; tifffile and imagecodecs read what it refuses or cuts down."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar

import imagecodecs
import numpy as np
import tifffile
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from pillow_heif import register_heif_opener
from tifffile import EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from ensemblab.errors import UserError
from ensemblab.sources.levels import Levels
from ensemblab.sources.metadata import without_metadata

MAX_PIXELS = 80_000_000
READABLE = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".avif", ".jp2"}
READABLE |= {".ppm", ".pgm", ".pbm", ".heic", ".heif", ".hif"}
TO_CONVERT = {".dcm"}  # these count as images all the same, so that nobody trains without them unawares
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ALPHA = ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))

Encoded = Path | IO[bytes]
T = TypeVar("T")


@dataclass(frozen=True)
class Decoded:
    """As the file stores it, so not yet upright. `height` is the file's own, and `pages` is true of a TIFF stack."""

    content: Image.Image | Levels
    height: int
    orientation: object
    profile: object
    pages: bool = False


@contextmanager
def opened(path: Encoded) -> Iterator[IO[bytes]]:
    """Any failure in the block is a UserError that names the file."""
    name = path if isinstance(path, Path) else getattr(path, "name", "The image")
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is rotated.
        with path.open("rb") if isinstance(path, Path) else nullcontext(path) as file:
            yield file if file.seekable() else io.BytesIO(file.read())
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise UserError(f"{name}: larger than the limit of {MAX_PIXELS:,} pixels. Scale it down") from error
    except UnidentifiedImageError as error:
        raise UserError(f"{name}: {_why_unidentified(path)}") from error
    except Exception as error:  # decoders fail on damaged files with many types of error
        raise UserError(f"{name}: {getattr(error, 'strerror', None) or error}") from error


def decode(file: IO[bytes], side: int | None = None, *, all_bits: bool = False) -> Decoded:
    """A large photo may come scaled down, to no less than `side`. Without `all_bits`, 16-bit colour comes as 8-bit."""
    if not _is_tiff(file):
        return with_pillow(file, lambda image: _picture(image, side, all_bits))
    with suppress(Exception):  # tifffile then either reads it or tells why not
        image = _open(file)
        if not _misread(image) and not (all_bits and _is_deep(image)):
            return _picture(image, side, all_bits)
    return _tiff(file)


def measure(file: IO[bytes]) -> tuple[int, int, bool]:
    """From the header: the width, the height, and whether there are more than 8 bits."""
    if not _is_tiff(file):
        return with_pillow(file, lambda image: (*image.size, _is_deep(image)))
    with _first_page(file) as page:
        return page.imagewidth, page.imagelength, bool(np.max(page.bitspersample) > 8)


def with_pillow(file: IO[bytes], use: Callable[[Image.Image], T]) -> T:
    """Metadata never costs a picture: what fails is tried again without it."""
    try:
        return use(_open(file))
    except (MemoryError, Image.DecompressionBombError):
        raise
    except Exception:
        if not (bare := without_metadata(file)):
            raise
    image = _open(bare[0])
    image.info.update(bare[1].items())
    return use(image)


def _open(file: IO[bytes]) -> Image.Image:
    image = Image.open(file, formats=_formats())
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


@cache
def _formats() -> tuple[str, ...]:
    """Only the decoders of the listed suffixes: another of Pillow's would run Ghostscript on a file."""
    register_heif_opener()
    return tuple(sorted({kind for suffix, kind in Image.registered_extensions().items() if suffix in READABLE}))


def _is_tiff(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(4) in _TIFF_STARTS


def _misread(tiff: Any) -> bool:
    """Pillow takes the first of several grey bands for the whole, and scrambles uncompressed planes of 16 bits."""
    if tiff.tag_v2.get(Tag.SamplesPerPixel, 1) == 1:
        return False
    planes = tiff.tag_v2.get(Tag.PlanarConfiguration) == PLANARCONFIG.SEPARATE
    return len(tiff.getbands()) == 1 or (planes and _is_deep(tiff) and tiff.info["compression"] == "raw")


def _is_deep(image: Any) -> bool:
    """Before loading, which forgets how the file stores its pixels."""
    if image.format == "TIFF":
        return bool(max(image.tag_v2.get(Tag.BitsPerSample, (1,))) > 8)
    return image.mode.startswith(("I", "F")) or (image.format == "PNG" and ";16" in image.tile[0].args)


def _picture(image: Any, side: int | None, all_bits: bool) -> Decoded:
    height, content = image.height, image
    if all_bits and _is_deep(image) and image.mode.startswith(("RGB", "LA")):
        image.fp.seek(0)
        content = Levels(imagecodecs.png_decode(image.fp.read()))
    elif side:
        image.draft(None, (side, side))
    image.load()
    if image.mode.startswith(("I", "F")):
        # Pillow inverts a TIFF in which zero is white only up to 8 bits.
        zero_is_white = getattr(image, "tag_v2", {}).get(Tag.PhotometricInterpretation) == PHOTOMETRIC.MINISWHITE
        content = Levels(np.atleast_3d(image), zero_is_white)
    orientation = None
    with suppress(Exception):  # EXIF is damaged in many ways, and viewers then show the picture as it is stored
        orientation = image.getexif().get(Tag.Orientation)
    pages = image.format == "TIFF" and image.is_animated
    return Decoded(content, height, orientation, image.info.get("icc_profile"), pages)


@contextmanager
def _first_page(file: IO[bytes]) -> Iterator[Any]:
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        if not tiff.pages:
            raise UnidentifiedImageError
        page = tiff.pages.first
        if page.imagewidth * page.imagelength * page.imagedepth > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield page


def _tiff(file: IO[bytes]) -> Decoded:
    with _first_page(file) as page:
        bands = page.samplesperpixel - (page.extrasamples in _ALPHA)
        padded = page.photometric == PHOTOMETRIC.RGB and bands == 4  # Pillow passes over a fourth band of RGB too
        if page.photometric not in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
            colours = getattr(page.photometric, "name", page.photometric)
            raise ValueError(
                f"this TIFF of {colours} colours is damaged, or of a kind that is not read. Save it as RGB"
            )
        if bands not in (1, 3) and not padded:
            raise ValueError(f"it has {bands} bands, and only 1 (grey) or 3 (colour) are read. Save the ones you need")
        if page.dtype is None or page.dtype.kind not in "uif" or page.bitspersample < 8:
            raise ValueError(f"its pixels are {page.dtype} of {page.bitspersample} bits. Save it in 8 or 16 bits")
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > page.parent.filehandle.size:
            raise ValueError("the file is cut short")
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (separate bands, height, width, interleaved bands)
        values = np.dstack(planes)[..., : 3 if padded else None]
        levels = Levels(values, page.photometric == PHOTOMETRIC.MINISWHITE, page.extrasamples == _ALPHA[0])
        content = levels.image((0, 255)) if values.dtype == np.uint8 else levels
        orientation, profile = page.tags.valueof(Tag.Orientation), page.tags.valueof(Tag.InterColorProfile)
        return Decoded(content, page.imagelength, orientation, profile, page.parent.pages.is_multipage)


def _why_unidentified(path: Encoded) -> str:
    if isinstance(path, Path) and not path.stat().st_size:
        return "the file is empty"
    if isinstance(path, Path) and path.suffix.lower() in TO_CONVERT:
        return f"{path.suffix} files are not supported. Convert it to JPEG or PNG"
    return "not an image, or a damaged one"
