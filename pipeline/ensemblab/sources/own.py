"""A user's own data: which kind of source a path is, its listing, and a quick survey that helps to choose a recipe."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median_low
from typing import Literal

import numpy as np

from ensemblab.config.settings import Fit, Intensity
from ensemblab.errors import UserError
from ensemblab.sources.cache import ARCHIVE, unpacked
from ensemblab.sources.columns import is_table
from ensemblab.sources.decoding import Photo, list_photos, measure
from ensemblab.sources.folders import read_folder, read_test_folder
from ensemblab.sources.images import UnreadableError
from ensemblab.sources.listing import Listing, require_trained
from ensemblab.sources.npz import list_npz
from ensemblab.sources.table import read_table

Kind = Literal["folder", "csv", "npz"]  # an archive counts as a folder, and any table as a CSV
PHOTO_SIZE = 128
HEADERS = 32
UNEVEN = 0.8  # the effective number of classes, 1 / Σp², as a share of them all. Two at 3 to 1 give this


@dataclass(frozen=True)
class Survey:
    """`train_images` is the count before any are held out. `side` is a typical image's shorter side, in pixels."""

    kind: Kind
    train_images: int
    classes: int
    side: int
    channels: int  # as stored, so 3 for all photos
    sides: tuple[int, int] = field(default=(0, 0), compare=False)  # the height and width of an array's images
    val_images: int = field(default=0, compare=False)  # of the source's own splits, as is `test_images`
    test_images: int = field(default=0, compare=False)
    uneven: bool = field(default=False, compare=False)
    names: Sequence[str] = field(default=(), compare=False)  # of the classes


def kind_of(path: Path) -> Kind:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.is_dir() or ARCHIVE.search(path.name):
        return "folder"
    if is_table(path):
        return "csv"
    if path.suffix.lower() == ".npz":
        return "npz"
    raise UserError(f"{path} is not a folder, a zip, a tar, an .npz, or a table (.csv, .tsv, .txt or .xlsx).")


def list_own(
    path: Path, size: int | None, fit: Fit = "crop", intensity: Intensity = None, evaluation_only: bool = False
) -> Listing:
    if kind_of(path) == "npz":
        if intensity:
            raise UserError(f"`intensity` is for image files, and {path} holds arrays. Scale those before saving.")
        return list_npz(path, size, fit, evaluation_only)
    return list_photos(read_photos(path, evaluation_only), size or PHOTO_SIZE, fit=fit, intensity=intensity)


def read_photos(path: Path, evaluation_only: bool = False) -> list[Photo]:
    if kind_of(path) == "csv":
        return list(read_table(path).values())
    return (read_test_folder if evaluation_only else read_folder)(path if path.is_dir() else unpacked(path))


def survey(path: Path) -> Survey:
    """From the listing and a few headers. Refuses a layout or labels that preparation would refuse."""
    listing, sides = list_own(path, None), []
    require_trained(listing.classes, listing.labels, listing.splits)
    height, width, channels = listing.shape
    if files := listing.files:
        for file in files[:: max(1, len(files) // HEADERS)]:
            with suppress(UnreadableError):
                sides.append(min(measure(file)[:2]))
        height = width = median_low(sides or measure(files[0])[:2])  # if none can be read, the first says why
    images, val, test = (int((listing.splits == split).sum()) for split in ("train", "val", "test"))
    classes, counts = len(listing.classes), np.bincount(listing.labels[listing.splits == "train"])
    uneven = bool(images**2 <= UNEVEN * classes * (counts**2).sum())
    sizes = min(height, width), channels, (height, width)
    return Survey(kind_of(path), images, classes, *sizes, val, test, uneven, listing.classes)
