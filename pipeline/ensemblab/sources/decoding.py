"""Listings of image files and of arrays: how their pixels are decoded and fitted, and which look doubtful."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from joblib import cpu_count
from PIL import Image

from ensemblab.config.settings import Fit, Intensity, Window
from ensemblab.errors import UserError
from ensemblab.sources import images
from ensemblab.sources.images import UnreadableError, decode, fit, is_blank, opened
from ensemblab.sources.listing import Flaw, Indices, Listing, Pixels, Shape
from ensemblab.sources.names import find_groups, one_spelling

MAX_THREADS = 16  # each holds one full-size image
CALIBRATION = 1_000  # images
STRAY_PIXELS, STRAY_IMAGES = 10_000, 100  # one in this many, at either end, may be hot, dead or far out
FILLED = 2**14  # values from black to white. Fewer would be stored in under 64 of the 256 levels
MUCH_CUT = 0.4  # of an image. A square takes a quarter off a 4:3 photo, and a third off a 3:2 one

T = TypeVar("T")
Flaws = dict[int, list[Flaw]]
Padded = dict[int, tuple[float, float]]


@dataclass(frozen=True, slots=True)
class Photo:
    """`name` is the path as its owner knows it. `ids` has its cells in a table's columns such as patient_id."""

    path: Path
    name: str
    label: str
    split: str = "train"
    ids: Mapping[str, str] = field(default_factory=dict)


class Stack(NamedTuple):
    """One split of an .npz or a set such as CIFAR. `images` goes through them in order, so none need fit in memory."""

    labels: Indices
    images: Callable[[], Iterable[Pixels]]


def list_photos(
    photos: Sequence[Photo],
    size: int,
    classes: list[str] | None = None,
    banner: int = 0,
    *,
    fit: Fit = "crop",
    intensity: Intensity = None,
) -> Listing:
    """Photos are stored as RGB squares of `size`. `classes` gives the labels' order where the source has its own."""
    labels = [photo.label for photo in photos]
    if classes is None:
        spelling = one_spelling(labels)
        labels, classes = [spelling[label] for label in labels], sorted(set(spelling.values()))
        classes = sorted(classes, key=int) if all(map(str.isdecimal, classes)) else classes
    number, groups = {name: label for label, name in enumerate(classes)}, None
    if any(named := find_groups([photo.ids for photo in photos], labels)):
        first: dict[str | int, int] = {}
        groups = np.array([first.setdefault(group or index, index) for index, group in enumerate(named)])
    decoder = Decoder([photo.path for photo in photos], (size, size, 3), banner, fit, intensity)
    return Listing(
        classes=classes,
        labels=np.array([number[label] for label in labels], np.int64),
        splits=np.array([photo.split for photo in photos]),
        shape=(size, size, 3),
        read=decoder.read,
        name=lambda index: photos[index].name,
        named=True,
        groups=groups,
        files=decoder.paths,
        flaws=decoder.flaws,
        padded=decoder.padded,
        calibrate=decoder.calibrate,
    )


def list_arrays(
    classes: list[str], stacks: Mapping[str, Stack], shape: Shape, size: int | None, fit: Fit = "crop"
) -> Listing:
    """Every image of `stacks` has `shape`, and is stored as it is unless `size` is given."""
    splits = np.repeat(list(stacks), [len(stack.labels) for stack in stacks.values()])
    starts = {split: int(np.argmax(splits == split)) for split in stacks if split in splits}
    stored, flaws, padded = (size, size, shape[2]) if size else shape, Flaws(), Padded()

    def read(indices: Indices) -> Iterator[Pixels]:
        wanted = np.bincount(indices, minlength=len(splits))
        for index, pixels in enumerate(image for stack in stacks.values() for image in stack.images()):
            if wanted[index]:
                yield _fitted(pixels.reshape(shape), stored, fit, flaws, padded, index)

    def name(index: int) -> str:
        return f"{splits[index]} #{index - starts[splits[index]]}"

    labels = np.concatenate([stack.labels for stack in stacks.values()])
    return Listing(classes, labels, splits, stored, read, name, named=False, flaws=flaws, padded=padded)


class Decoder:
    """`banner` is a number of pixel rows to take off the bottom of each image."""

    def __init__(self, paths: list[Path], shape: Shape, banner: int, fit: Fit, intensity: Intensity) -> None:
        self.paths, self.shape, self.banner, self.fit, self.auto = paths, shape, banner, fit, intensity == "auto"
        self.window: Window = (intensity[0], intensity[1]) if isinstance(intensity, list) else None
        self.flaws, self.padded = Flaws(), Padded()

    def calibrate(self, training: Indices) -> Window:
        """From training images alone, taken at even steps through those of more than 8 bits.

        Unless `auto` is asked for, images that fill the range of 16 bits are left with that.
        """
        if self.window:
            return self.window
        training = training[[self.paths[index].suffix.lower() not in (".jpg", ".jpeg") for index in training]]
        deep = training[list(in_parallel(self._is_deep, training))]
        if extremes := list(filter(None, in_parallel(self._extremes, deep[:: len(deep) // CALIBRATION + 1]))):
            lows, highs, in_16_bits = zip(*extremes, strict=True)
            black, white = sorted(lows)[len(lows) // STRAY_IMAGES], sorted(highs)[-1 - len(lows) // STRAY_IMAGES]
            if black >= white and self.auto:
                raise UserError(f"nearly every training pixel is {black:g}. Set `intensity` to [black, white].")
            if black < white and (self.auto or white - black < FILLED or not all(in_16_bits)):
                self.window = black, white
        return self.window

    def read(self, indices: Indices) -> Iterator[Pixels | UserError]:
        return in_parallel(self._load, indices)

    def _load(self, index: int) -> Pixels | UserError:
        try:
            with opened(self.paths[index]) as file:
                picture = decode(file, max(self.shape[:2]), all_bits=bool(self.window))
                image = picture.shown(self.window)
                if self.banner:
                    image = image.crop((0, 0, image.width, round(image.height * (1 - self.banner / picture.height))))
                if picture.is_stack:
                    self.flaws[index] = ["stacks"]
                return _fitted(image, self.shape, self.fit, self.flaws, self.padded, index)
        except UnreadableError as error:
            return UserError(str(error))  # without the traceback, which holds the half-decoded image

    def _is_deep(self, index: int) -> bool:
        with suppress(UnreadableError):  # `read` lists those
            return measure(self.paths[index])[2]
        return False

    def _extremes(self, index: int) -> tuple[float, float, bool] | None:
        """The darkest and the brightest value, strays aside, and whether all fit 16 bits."""
        with suppress(UnreadableError), opened(self.paths[index]) as file:
            colours, _ = images.split_alpha(np.atleast_3d(np.asarray(decode(file, all_bits=True).content)))
            if len(values := colours[np.isfinite(colours)]):
                strays = min(max(colours.shape[2], len(values) // STRAY_PIXELS), (len(values) - 1) // 2)
                low, high = np.partition(values, ends := [strays, len(values) - 1 - strays])[ends]
                return float(low), float(high), images.fits_16_bits(values)
        return None


def measure(path: Path) -> tuple[int, int, bool]:
    """From the header: the width, the height, and whether there are more than 8 bits."""
    with opened(path) as file:
        if not images.is_tiff(file):
            return images.with_pillow(file, lambda image: (*image.size, images.is_deep(image)))
        page = images.first_page(file)
        return page.imagewidth, page.imagelength, bool(np.max(page.bitspersample) > 8)


def _fitted(image: Image.Image | Pixels, shape: Shape, how: Fit, flaws: Flaws, padded: Padded, index: int) -> Pixels:
    """Notes in `flaws` if the image loses much or is blank, and in `padded` if it gets bars."""
    if isinstance(image, np.ndarray) and image.shape == shape:
        pixels = content = image
    else:
        image = Image.fromarray(image.squeeze()) if isinstance(image, np.ndarray) else image
        pixels, ratio = fit(image, shape, how), image.width * shape[0] / (image.height * shape[1])
        content = pixels
        if how == "pad" and ratio != 1:
            content, padded[index] = fit(image, shape, "squash"), (min(1, ratio), min(1, 1 / ratio))
        if how == "crop" and 1 - min(ratio, 1 / ratio) > MUCH_CUT:
            flaws.setdefault(index, []).append("cut")
    if is_blank(content):
        flaws.setdefault(index, []).append("blank")
    return pixels


def in_parallel(work: Callable[[int], T], indices: Indices) -> Iterator[T]:
    """In order, and only a few images ahead of the reader. Threads suffice: decoding needs no GIL."""
    threads, pending = min(cpu_count(), MAX_THREADS), deque[Future[T]]()
    with ThreadPoolExecutor(threads) as pool:
        for index in indices:
            pending.append(pool.submit(work, int(index)))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
