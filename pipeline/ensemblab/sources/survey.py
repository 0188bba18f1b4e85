"""A quick look at a user's data, from its listing and a few headers: enough to choose a recipe."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

from ensemblab.errors import UserError
from ensemblab.sources.images import open_image
from ensemblab.sources.listing import require_trained
from ensemblab.sources.npz import list_npz
from ensemblab.sources.own import Kind, kind_of, read_photos
from ensemblab.sources.photos import Photo, list_photos

HEADERS = 32


@dataclass(frozen=True)
class Survey:
    """`train_images` is the count before any are held out. `side` is a typical image's shorter side, in pixels.

    `channels` is as stored, so 3 for all photos.
    """

    kind: Kind
    train_images: int
    classes: int
    side: int
    channels: int


def survey(path: Path) -> Survey:
    """Refuses a layout or labels that preparation would refuse."""
    kind = kind_of(path)
    if kind == "npz":
        listing = list_npz(path, None)
    else:
        photos = read_photos(path)
        listing = list_photos(photos, _typical_side(photos))
    require_trained(listing.classes, listing.labels, listing.splits)
    height, width, channels = listing.shape
    return Survey(kind, int((listing.splits == "train").sum()), len(listing.classes), min(height, width), channels)


def _typical_side(photos: list[Photo]) -> int:
    sides = []
    for photo in photos[:: max(1, len(photos) // HEADERS)]:
        with suppress(UserError), open_image(photo.path) as image:
            sides.append(min(image.size))
    if not sides:  # none can be read: let the first say why
        with open_image(photos[0].path) as image:
            sides.append(min(image.size))
    return median_low(sides)
