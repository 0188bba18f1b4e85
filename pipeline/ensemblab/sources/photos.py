"""A listing of image files, and their decoding in parallel."""

import os
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ensemblab.errors import UserError, warn
from ensemblab.sources.images import load_image
from ensemblab.sources.listing import Indices, Listing, Pixels, Shape, some

MAX_THREADS = 16  # each holds one full-size image
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= {"val": "val", "valid": "val", "validation": "val"}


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


def list_photos(photos: Sequence[Photo], size: int, classes: list[str] | None = None, banner: int = 0) -> Listing:
    """Photos are stored as RGB squares of `size`. `classes` gives the labels' order where the source has its own."""
    if classes is None:
        classes = class_names(photos)
        _warn_of_lookalikes(classes)
    number = {name: label for label, name in enumerate(classes)}
    groups = None
    if any(photo.group for photo in photos):
        first: dict[str | int, int] = {}
        groups = np.array([first.setdefault(photo.group or index, index) for index, photo in enumerate(photos)])

    def read(indices: Indices) -> Iterator[Pixels | UserError]:
        return _decode((photos[index].path for index in indices), (size, size, 3), banner)

    return Listing(
        classes=classes,
        labels=np.array([number[photo.label] for photo in photos], np.int64),
        splits=np.array([photo.split for photo in photos]),
        shape=(size, size, 3),
        read=read,
        name=lambda index: photos[index].name,
        named=True,
        groups=groups,
    )


def _warn_of_lookalikes(classes: list[str]) -> None:
    """No error, since `A` and `a` really are two classes of a set of letters."""
    spellings = defaultdict(list)
    for name in classes:
        spellings["".join(name.casefold().removesuffix(".0").split())].append(f"`{name}`")
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        warn(f"these count as different classes; if they are one, spell them alike: {some(alike)}")


def _decode(paths: Iterable[Path], shape: Shape, banner: int) -> Iterator[Pixels | UserError]:
    """In order, and only a few images ahead of the reader. Threads suffice: Pillow decodes without the GIL."""

    def attempt(path: Path) -> Pixels | UserError:
        try:
            return load_image(path, shape, banner=banner)
        except UserError as error:
            return UserError(str(error))  # without the traceback, which holds the half-decoded image

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, MAX_THREADS)
    pending: deque[Future[Pixels | UserError]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for path in paths:
            pending.append(pool.submit(attempt, path))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
