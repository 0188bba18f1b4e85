"""A listing of image files, and their decoding in parallel."""

import os
import unicodedata
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from ensemblab.config.pixels import Fit, Intensity, Window
from ensemblab.errors import UserError, warn
from ensemblab.sources.decoding import decode, measure, opened
from ensemblab.sources.images import load_with_flaws
from ensemblab.sources.levels import Levels, common_window
from ensemblab.sources.listing import Flaw, Indices, Listing, Pixels, Shape, some

MAX_THREADS = 16  # each holds one full-size image
CALIBRATION = 1_000  # images
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= {"val": "val", "valid": "val", "validation": "val"}

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Photo:
    """`name` is the path as its owner knows it. An empty `group` is a group of this photo alone."""

    path: Path
    name: str
    label: str
    split: str = "train"
    group: str = ""


def as_text(name: str) -> str:
    """One spelling of a name: macOS writes é as two characters, and a file's name need not be valid text."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def class_names(photos: Iterable[Photo]) -> list[str]:
    """In alphabetical order, or in numerical order where all are numbers."""
    names = sorted({photo.label for photo in photos})
    return sorted(names, key=int) if all(map(str.isdecimal, names)) else names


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
    if classes is None:
        classes = class_names(photos)
        _warn_of_lookalikes(classes)
    number = {name: label for label, name in enumerate(classes)}
    groups = None
    if any(photo.group for photo in photos):
        first: dict[str | int, int] = {}
        groups = np.array([first.setdefault(photo.group or index, index) for index, photo in enumerate(photos)])
    decoder = _Decoder([photo.path for photo in photos], (size, size, 3), banner, fit, intensity)
    return Listing(
        classes=classes,
        labels=np.array([number[photo.label] for photo in photos], np.int64),
        splits=np.array([photo.split for photo in photos]),
        shape=(size, size, 3),
        read=decoder.read,
        name=lambda index: photos[index].name,
        named=True,
        groups=groups,
        files=decoder.paths,
        flaws=decoder.flaws,
        calibrate=decoder.calibrate,
    )


def _warn_of_lookalikes(classes: list[str]) -> None:
    """No error, since `A` and `a` really are two classes of a set of letters."""
    spellings = defaultdict(list)
    for name in classes:
        spellings["".join(name.casefold().removesuffix(".0").split())].append(f"`{name}`")
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        warn(f"these count as different classes; if they are one, spell them alike: {some(alike)}")


class _Decoder:
    def __init__(self, paths: list[Path], shape: Shape, banner: int, fit: Fit, intensity: Intensity) -> None:
        self.paths, self.shape, self.banner, self.fit, self.auto = paths, shape, banner, fit, intensity == "auto"
        self.window: Window = (intensity[0], intensity[1]) if isinstance(intensity, list) else None
        self.flaws: dict[int, list[Flaw]] = {}

    def calibrate(self, training: Indices) -> Window:
        """From training images alone, taken at even steps through those of more than 8 bits."""
        if not self.auto:
            return self.window
        deep = training[list(_in_parallel(self._is_deep, training))]
        sample = deep[:: len(deep) // CALIBRATION + 1]
        if extremes := list(filter(None, _in_parallel(self._extremes, sample))):
            self.window = black, white = common_window(extremes)
            if black >= white:
                raise UserError(
                    f"nearly every training pixel is {black:g}. Set `intensity` to [black, white] yourself."
                )
        return self.window

    def read(self, indices: Indices) -> Iterator[Pixels | UserError]:
        return _in_parallel(self._load, indices)

    def _load(self, index: int) -> Pixels | UserError:
        try:
            pixels, flaws = load_with_flaws(self.paths[index], self.shape, self.banner, self.fit, self.window)
        except UserError as error:
            return UserError(str(error))  # without the traceback, which holds the half-decoded image
        if flaws:
            self.flaws[index] = flaws
        return pixels

    def _is_deep(self, index: int) -> bool:
        with suppress(UserError), opened(self.paths[index]) as file:  # `read` lists the unreadable ones
            return measure(file)[2]
        return False

    def _extremes(self, index: int) -> Window:
        with suppress(UserError), opened(self.paths[index]) as file:
            if isinstance(content := decode(file, all_bits=True).content, Levels):
                return content.extremes()
        return None


def _in_parallel(work: Callable[[int], T], indices: Indices) -> Iterator[T]:
    """In order, and only a few images ahead of the reader. Threads suffice: decoding needs no GIL."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, MAX_THREADS)
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for index in indices:
            pending.append(pool.submit(work, int(index)))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
