"""From an image file to pixels, as a viewer shows them. Preparation and prediction both come through here.

An export's classify.py holds a copy of this file. So it imports nothing from ensemblab, and imports the libraries for
TIFF, HEIC and 16-bit colour only when it meets such an image.
"""

import io
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

MAX_PIXELS = 80_000_000
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".avif", ".jp2", ".ppm"}
SUFFIXES |= {".pgm", ".pbm", ".heic", ".heif", ".hif", ".dcm"}  # DICOM is not read, but must not be skipped unawares
FORMATS = ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF", "JPEG2000", "PPM"]  # another would run Ghostscript
TURNS = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), 2))  # what undoes EXIF orientations 2 to 8
PngImagePlugin.MAX_TEXT_CHUNK = 64 * 2**20  # it also limits colour profiles
T = TypeVar("T")


class UnreadableError(OSError):
    """Its message names the file."""


@dataclass(frozen=True)
class Picture:
    """As its file stores it. Over 8 bits, `content` is an array (height, width, channels), perhaps with alpha."""

    content: Image.Image | NDArray[Any]
    height: int  # the file's own, since a JPEG may come scaled down
    orientation: Any
    profile: object
    is_stack: bool
    zero_is_white: bool
    premultiplied: bool = False

    def shown(self, intensity: Sequence[float] | None) -> Image.Image:
        """Upright, in 8-bit grey or sRGB, on white. `intensity` has the values that become black and white."""
        image, profile = self.content, self.profile
        if isinstance(image, np.ndarray):
            image = self._in_8_bits(image, (0, 255) if image.dtype == np.uint8 else intensity)
            if image.mode == "L" and np.asarray(self.content).dtype != np.uint8:
                profile = None  # it describes the stored values
        if isinstance(self.orientation, int) and self.orientation in TURNS:
            image = image.transpose(TURNS[self.orientation])
        if image.has_transparency_data:
            layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
            image.paste(layer, mask=layer)
        elif image.mode not in ("L", "RGB", "CMYK"):
            image = image.convert("RGB")
        if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
            return transform.apply(image)
        return image.convert("RGB") if image.mode == "CMYK" else image

    def _in_8_bits(self, values: NDArray[Any], intensity: Sequence[float] | None) -> Image.Image:
        colours, alpha = split_alpha(values)
        if not intensity and not fits_16_bits(colours):
            raise ValueError("its pixels are floats or beyond 16 bits, and the data set has no `intensity` for those")
        colours = _scaled(colours, *intensity) if intensity else (colours.astype(np.uint16) >> 8).astype(np.uint8)
        opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
        pixels = np.dstack([255 - colours if self.zero_is_white else colours, _scaled(alpha, 0, opaque)])
        if self.premultiplied:  # only what shows through is still to be added: white
            pixels = np.minimum(pixels[..., :-1], pixels[..., -1:]) + (255 - pixels[..., -1:])
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def find_files(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """The files in `folder` and below it, sorted. Links are followed; hidden files and other clutter are skipped."""
    if (real := folder.resolve()) in above:
        raise UnreadableError(f"{folder} is a link to a folder that contains it. Remove the link.")
    paths = sorted((path for path in folder.iterdir() if not is_clutter(path.name)), key=lambda path: path.name)
    return [file for path in paths for file in (find_files(path, above | {real}) if path.is_dir() else [path])]


def find_images(folder: Path) -> list[Path]:
    return list(filter(is_image, find_files(folder)))


def load_image(
    path: Path, shape: tuple[int, int, int], how: str = "crop", intensity: Sequence[float] | None = None
) -> NDArray[np.uint8]:
    """The picture as it is shown, fitted to `shape` (height, width, 1 or 3)."""
    with opened(path) as file:
        return fit(decode(file, max(shape[:2]), all_bits=bool(intensity)).shown(intensity), shape, how)


def fit(image: Image.Image, shape: tuple[int, int, int], how: str = "crop") -> NDArray[np.uint8]:
    """Scale a grey or RGB image to cover `shape` and `crop` it, to lie inside it and `pad` it, or `squash` it."""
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


def is_blank(pixels: NDArray[np.uint8]) -> bool:
    return all(np.ptp(pixels[..., channel]) < 16 for channel in range(pixels.shape[2]))


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Any failure in the block is an UnreadableError."""
    try:
        with path.open("rb") as file:  # given a path, Pillow maps a TIFF into memory, and scrambles a rotated one
            yield file if file.seekable() else io.BytesIO(file.read())
    except MemoryError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableError(f"{path}: larger than the limit of {MAX_PIXELS:,} pixels. Scale it down") from error
    except UnidentifiedImageError as error:
        why = "DICOM is not read. Convert it to PNG" if path.suffix.lower() == ".dcm" else "not an image, or damaged"
        raise UnreadableError(f"{path}: {why if path.stat().st_size else 'the file is empty'}") from error
    except Exception as error:  # decoders fail on damaged files with many types of error
        raise UnreadableError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def decode(file: IO[bytes], side: int | None = None, *, all_bits: bool = False) -> Picture:
    """`side` is the size that is wanted in the end. Without `all_bits`, 16-bit colour may come as 8-bit."""
    if not is_tiff(file):
        return with_pillow(file, lambda image: _picture(image, side, all_bits))
    with suppress(Exception):  # tifffile then either reads it or tells why not
        image = _open(file)
        if not _pillow_misreads(image) and not (all_bits and is_deep(image)):
            return _picture(image, side, all_bits)
    return _tiff(file)


def with_pillow(file: IO[bytes], use: Callable[[Image.Image], T]) -> T:
    """Pillow refuses a whole JPEG or PNG over damaged metadata, so what fails is tried again without that."""
    try:
        return use(_open(file))
    except (MemoryError, Image.DecompressionBombError):
        raise
    except Exception:
        file.seek(0)
        return use(_open_without_metadata(file.read()))


def _open(file: IO[bytes]) -> Image.Image:
    file.seek(0)
    start, formats = file.read(32), FORMATS
    if start[4:8] == b"ftyp" and b"avi" not in start:
        import_module("pillow_heif" if find_spec("pillow_heif") else "pi_heif").register_heif_opener()  # the newer
        formats = [*FORMATS, "HEIF"]
    image = Image.open(file, formats=formats)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _open_without_metadata(data: bytes) -> Image.Image:
    """Of a PNG's chunks or a JPEG's segments, only the pixels, the orientation and the colours' coding are kept."""
    start, exif = 8 if data.startswith(b"\x89PNG") else 2, dict[str, bytes]()
    kept = [data[:start]]
    while data.startswith(b"\x89PNG") and start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        chunk, start = data[start : start + length + 12], start + length + 12
        if kind in (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"eXIf", b"iCCP"):
            kept.append(chunk)
    while data.startswith(b"\xff\xd8") and b"\xff\xc0" <= data[start : start + 2] != b"\xff\xda":  # up to the scan
        segment = data[start : start + 2 + int.from_bytes(data[start + 2 : start + 4])]
        body, start = segment[4:], start + len(segment)
        if segment[1] < 0xE0 or re.match(b"JFIF.{8}|Adobe.{7}|ICC_PROFILE.{3}", body, re.DOTALL):
            kept.append(segment)
        elif body.startswith(b"Exif\0\0"):  # it is handed over after opening, when Pillow no longer checks it
            exif = exif or {"exif": body}
    image = _open(io.BytesIO(b"".join([*kept, data[start:]])))
    image.info.update(exif.items())
    return image


def is_tiff(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def is_deep(image: Any) -> bool:
    """Whether it has over 8 bits. Ask before loading, which forgets how the file stores its pixels."""
    if image.format == "TIFF":
        return bool(max(image.tag_v2.get(Tag.BitsPerSample, (1,))) > 8)
    return image.mode.startswith(("I", "F")) or (image.format == "PNG" and ";16" in image.tile[0].args)


def _pillow_misreads(tiff: Any) -> bool:
    """It takes the first of several grey bands for the whole, and scrambles uncompressed planes of 16 bits."""
    planes = tiff.tag_v2.get(Tag.PlanarConfiguration) == 2 and is_deep(tiff) and tiff.info["compression"] == "raw"
    return tiff.tag_v2.get(Tag.SamplesPerPixel, 1) > 1 and (len(tiff.getbands()) == 1 or planes)


def _picture(image: Any, side: int | None, all_bits: bool) -> Picture:
    height, content, orientation = image.height, image, None
    if all_bits and is_deep(image) and image.mode.startswith(("RGB", "LA")):  # Pillow drops a PNG's low byte
        from imagecodecs import png_decode

        image.fp.seek(0)
        content = png_decode(image.fp.read())
    elif side:  # a JPEG decodes several times faster at a fraction of its size. Twice `side` leaves resizing enough
        image.draft(None, (2 * side, 2 * side))
    image.load()
    if image.mode.startswith(("I", "F")):
        content = np.atleast_3d(image)
    with suppress(Exception):  # EXIF is damaged in many ways, and viewers then show the picture as it is stored
        orientation = image.getexif().get(Tag.Orientation)
    tiff, profile = image.format == "TIFF", image.info.get("icc_profile")
    zero_is_white = tiff and image.tag_v2.get(Tag.PhotometricInterpretation) == 0  # Pillow inverts only up to 8 bits
    return Picture(content, height, orientation, profile, tiff and image.is_animated, zero_is_white)


def first_page(file: IO[bytes]) -> Any:
    from tifffile import TiffFile

    file.seek(0)
    if not (pages := TiffFile(file).pages):
        raise UnidentifiedImageError
    if pages.first.imagewidth * pages.first.imagelength * pages.first.imagedepth > MAX_PIXELS:
        raise Image.DecompressionBombError
    return pages.first


def _tiff(file: IO[bytes]) -> Picture:
    page = first_page(file)
    colours = getattr(page.photometric, "name", page.photometric)
    bands = page.samplesperpixel - (page.extrasamples in ((1,), (2,)))  # alpha, premultiplied or not, is no band
    padded = colours == "RGB" and bands == 4  # Pillow passes over a fourth band of RGB too
    if colours not in ("MINISWHITE", "MINISBLACK", "RGB"):
        raise ValueError(f"this TIFF of {colours} colours is damaged, or of a kind that is not read. Save it as RGB")
    if bands not in (1, 3) and not padded:
        raise ValueError(f"it has {bands} bands, and only 1 (grey) or 3 (colour) are read. Save the ones you need")
    if page.dtype is None or page.dtype.kind not in "uif" or page.bitspersample < 8:
        raise ValueError(f"its pixels are {page.dtype} of {page.bitspersample} bits. Save it in 8 or 16 bits")
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > page.parent.filehandle.size:
        raise ValueError("the file is cut short")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (separate bands, height, width, interleaved bands)
    values, tag = np.dstack(planes)[..., : 3 if padded else None], page.tags.valueof
    flags = page.parent.pages.is_multipage, colours == "MINISWHITE", page.extrasamples == (1,)
    return Picture(values, page.imagelength, tag(Tag.Orientation), tag(Tag.InterColorProfile), *flags)


def split_alpha(values: NDArray[Any]) -> list[NDArray[Any]]:
    return np.split(values, [1 if values.shape[2] < 3 else 3], axis=2)


def fits_16_bits(values: NDArray[Any]) -> bool:
    return bool(values.dtype.kind != "f" and values.min() >= 0 and values.max() < 2**16)


def _scaled(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    """NaN, which marks missing data, becomes black."""
    scaled = (values.astype(np.promote_types(values.dtype, np.float32)).clip(black, white) - black) / (white - black)
    return np.asarray(np.nan_to_num(255 * scaled).round().clip(0, 255), np.uint8)


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a colour profile that is damaged or for another mode: viewers ignore those too."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
