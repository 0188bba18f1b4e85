"""Decode a listing once, straight into the memory-mapped store."""

import math
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from ensemblab.data.store import array_file, create_split
from ensemblab.errors import UserError
from ensemblab.sources.listing import Indices, Listing, Pixels, Shape

HEADROOM = 16 * 2**20  # for the labels' and the description's files


def write_images(folder: Path, listing: Listing, stored: Mapping[str, Indices]) -> dict[int, UserError]:
    """`stored` has each split's ascending indices. Returns the unreadable ones, whose rows are left blank."""
    wanted = np.sort(np.concatenate(list(stored.values())))
    _require_space(folder, len(wanted), listing.shape)
    images = [_reserve(folder, split, listing.labels[stored[split]], listing.shape) for split in stored]
    places = np.zeros((len(listing.labels), 2), np.int64)  # an image's split, and its row there
    for number, split in enumerate(stored):
        places[stored[split], 0], places[stored[split], 1] = number, np.arange(len(stored[split]))
    console = Console(stderr=True)
    decoded: Iterable[tuple[np.int64, Pixels | UserError]] = zip(wanted, listing.read(wanted), strict=True)
    if console.is_terminal:
        decoded = track(decoded, f"Preparing {folder.name}", len(wanted), console=console, transient=True)
    unreadable = {}
    for index, pixels in decoded:
        if isinstance(pixels, UserError):
            unreadable[int(index)] = pixels
        else:
            number, row = places[index]
            images[number][row] = pixels
    return unreadable


def drop_rows(folder: Path, split: str, keep: NDArray[np.bool_]) -> None:
    """Write a split again with only the rows of `keep`."""
    old = array_file(folder, split, "images").rename(folder / "arrays" / "old.part")
    source, labels = np.load(old, mmap_mode="r"), np.load(array_file(folder, split, "labels"))
    _require_space(folder, int(keep.sum()), source.shape[1:])
    target = _reserve(folder, split, labels[keep], source.shape[1:])
    for row, kept in enumerate(np.flatnonzero(keep)):
        target[row] = source[kept]
    del source  # Windows will not delete a mapped file
    old.unlink()


def _require_space(folder: Path, count: int, shape: Shape) -> None:
    needed, free = count * (math.prod(shape) + 8) + HEADROOM, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"{count:,} images of {shape[0]} × {shape[1]} need {needed / 1e9:,.2f} GB in {folder}, and the disk has "
            f"{free / 1e9:,.2f} GB free. Free some space, or set a smaller `size`."
        )


def _reserve(folder: Path, split: str, labels: NDArray[np.int64], shape: Shape) -> Pixels:
    """Claim the blocks now. If the disk filled up under a memory map, the process would die of SIGBUS."""
    images = create_split(folder, split, labels, shape)
    if hasattr(os, "posix_fallocate"):
        with array_file(folder, split, "images").open("rb+") as file:
            os.posix_fallocate(file.fileno(), 0, os.fstat(file.fileno()).st_size)
    return np.asarray(images)
