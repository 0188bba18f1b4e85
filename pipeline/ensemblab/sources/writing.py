"""Decode a listing into memory-mapped files."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO

import numpy as np
from rich.console import Console
from rich.progress import track

from ensemblab.data.store import array_file, create_split
from ensemblab.errors import UserError
from ensemblab.sources.listing import Indices, Listing, Pixels

HEADROOM = 16 * 2**20  # for the labels' and the description's files


def decode(folder: Path, listing: Listing, indices: Indices) -> tuple[Pixels, dict[int, UserError]]:
    """The images at `indices`, in a temporary file, and why any of them are unreadable."""
    _require_space(folder, len(indices), listing)
    unreadable = {}
    with tempfile.TemporaryFile(dir=folder) as file:
        images = np.asarray(np.memmap(file, np.uint8, "w+", shape=(len(indices), *listing.shape)))
        _reserve(file)
    for row, (index, pixels) in enumerate(_read(listing, indices, f"Reading {folder.name}")):
        if isinstance(pixels, UserError):
            unreadable[index] = pixels
        else:
            images[row] = pixels
    return images, unreadable


def write_images(folder: Path, listing: Listing, stored: Mapping[str, Indices]) -> None:
    """`stored` has each split's ascending indices."""
    wanted = np.sort(np.concatenate(list(stored.values())))
    _require_space(folder, len(wanted), listing)
    images, places = [], np.zeros((len(listing.labels), 2), np.int64)  # an image's split, and its row there
    for number, (split, indices) in enumerate(stored.items()):
        images.append(np.asarray(create_split(folder, split, listing.labels[indices], listing.shape)))
        places[indices, 0], places[indices, 1] = number, np.arange(len(indices))
        with array_file(folder, split, "images").open("rb+") as file:
            _reserve(file)
    for index, pixels in _read(listing, wanted, f"Storing {folder.name}"):
        if isinstance(pixels, UserError):
            raise pixels
        images[places[index, 0]][places[index, 1]] = pixels


def _read(listing: Listing, indices: Indices, title: str) -> Iterable[tuple[int, Pixels | UserError]]:
    console, pairs = Console(stderr=True), zip(indices.tolist(), listing.read(indices), strict=True)
    return track(pairs, title, len(indices), console=console, transient=True) if console.is_terminal else pairs


def _require_space(folder: Path, count: int, listing: Listing) -> None:
    needed, free = count * (math.prod(listing.shape) + 8) + HEADROOM, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"{count:,} images of {listing.shape[0]} × {listing.shape[1]} need {needed / 1e9:,.2f} GB in {folder}, "
            f"and the disk has {free / 1e9:,.2f} GB free. Free some space, or set a smaller `size`."
        )


def _reserve(file: IO[bytes]) -> None:
    """Claim the blocks now. If the disk filled up under a memory map, the process would die of SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, os.fstat(file.fileno()).st_size)
