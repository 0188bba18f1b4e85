"""A quick look at a user's data, from its listing and a few headers: enough to choose a recipe."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median_low

import numpy as np

from ensemblab.errors import UserError
from ensemblab.sources.decoding import measure, opened
from ensemblab.sources.images import MUCH_CUT, cut_share
from ensemblab.sources.listing import require_trained
from ensemblab.sources.npz import list_npz
from ensemblab.sources.own import Kind, kind_of, read_photos
from ensemblab.sources.photos import Photo, list_photos

HEADERS = 32
UNEVEN = 0.8  # the effective number of classes, 1 / Σp², as a share of them all. Two at 3 to 1 give this


@dataclass(frozen=True)
class Survey:
    """`train_images` is the count before any are held out. `side` is a typical image's shorter side, in pixels.

    `channels` is as stored, so 3 for all photos. `settings` are the keys of `own_datasets` that these images need.
    """

    kind: Kind
    train_images: int
    classes: int
    side: int
    channels: int
    settings: dict[str, str] = field(default_factory=dict)
    sides: tuple[int, int] = field(default=(0, 0), compare=False)  # the height and width of an array's images
    val_images: int = field(default=0, compare=False)  # of the source's own splits, as is `test_images`
    test_images: int = field(default=0, compare=False)
    uneven: bool = field(default=False, compare=False)


def survey(path: Path) -> Survey:
    """Refuses a layout or labels that preparation would refuse."""
    kind, settings = kind_of(path), {}
    if kind == "npz":
        listing = list_npz(path, None)
    else:
        photos = read_photos(path)
        headers = _headers(photos)
        listing = list_photos(photos, median_low(min(width, height) for width, height, _ in headers))
        if median_low(cut_share((width, height)) for width, height, _ in headers) > MUCH_CUT:
            settings["fit"] = "pad"
        if any(deep for *_, deep in headers):
            settings["intensity"] = "auto"
    require_trained(listing.classes, listing.labels, listing.splits)
    height, width, channels = listing.shape
    images, val, test = (int((listing.splits == split).sum()) for split in ("train", "val", "test"))
    classes, counts = len(listing.classes), np.bincount(listing.labels[listing.splits == "train"])
    uneven = bool(images**2 <= UNEVEN * classes * (counts**2).sum())
    return Survey(kind, images, classes, min(height, width), channels, settings, (height, width), val, test, uneven)


def _headers(photos: list[Photo]) -> list[tuple[int, int, bool]]:
    headers = []
    for photo in photos[:: max(1, len(photos) // HEADERS)]:
        with suppress(UserError), opened(photo.path) as file:
            headers.append(measure(file))
    if not headers:  # none can be read: let the first say why
        with opened(photos[0].path) as file:
            headers.append(measure(file))
    return headers
