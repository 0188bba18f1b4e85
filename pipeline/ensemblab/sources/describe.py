"""Write data/NAME/about: the counts, the images that are in two splits, and a contact sheet."""

import hashlib
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ensemblab.data.about import About, about_file, contact_sheet_file
from ensemblab.data.store import SPLITS, Data
from ensemblab.sources.folds import Tested
from ensemblab.sources.images import fit
from ensemblab.sources.listing import Flaw, Indices, Listing

SHEET_CLASSES = 120
TILE, CAPTION, GAP = 56, 18, 8  # pixels


def describe(
    folder: Path,
    data: Data,
    listing: Listing,
    stored: Mapping[str, Indices],
    skipped: list[str],
    tested: Tested | None = None,
) -> About:
    """`stored` has, for each split, the listing's index of each of its rows. `tested` is for a data set in folds."""
    classes = len(data.info.classes)
    digests = {
        split: [hashlib.sha256(x.data).digest() for x in np.asarray(getattr(data, split).images)] for split in SPLITS
    }

    def shared(first: str, second: str) -> list[tuple[str, str]]:
        """A pair of names for each image of `second` whose stored pixels are also in `first`."""
        earliest = dict(zip(reversed(digests[first]), stored[first][::-1], strict=True))
        pairs = zip(digests[second], stored[second], strict=True)
        return [(listing.name(earliest[digest]), listing.name(index)) for digest, index in pairs if digest in earliest]

    def flawed(flaw: Flaw) -> list[str]:
        return [listing.name(index) for index in sorted(listing.flaws) if flaw in listing.flaws[index]]

    about = About(
        class_counts={split: np.bincount(getattr(data, split).labels, minlength=classes).tolist() for split in SPLITS},
        test_names=[listing.name(index) for index in stored["test"]] if listing.named else [],
        test_groups=[] if listing.groups is None else listing.groups[stored["test"]].tolist(),
        leaks=shared("train", "test"),
        val_in_train=shared("train", "val"),
        val_in_test=shared("test", "val"),
        skipped=skipped,
        blank=flawed("blank"),
        cut=flawed("cut"),
        stacks=flawed("stacks"),
    )
    if tested:
        names = [listing.name(index) for index in tested.indices]  # even a position, which is not in `test`
        groups = tested.groups.tolist() if tested.groups.max() + 1 < len(tested.groups) else []
        seen = {"leaks": [], "val_in_test": about.val_in_train + about.val_in_test}  # every image is tested
        about = about.model_copy(update={"test_names": names, "test_groups": groups, **seen})
    about_file(folder).parent.mkdir(exist_ok=True)
    about_file(folder).write_bytes(about.model_dump_json(indent=1).encode())
    _contact_sheet(data).save(contact_sheet_file(folder))
    return about


def _contact_sheet(data: Data) -> Image.Image:
    """A captioned strip of training images for each class, taken at even steps through the class."""
    images = data.train or data.test
    shown = np.unique(images.labels)[:SHEET_CLASSES]
    columns, tiles = (2, 8) if len(shown) <= 20 else (4, 4)
    width, height = tiles * TILE + GAP, CAPTION + TILE + GAP
    sheet = Image.new("RGB", (GAP + columns * width, GAP + -(-len(shown) // columns) * height), "white")
    font = ImageFont.load_default(12)
    for place, label in enumerate(shown):
        rows = np.flatnonzero(images.labels == label)
        strip = Image.new("RGB", (width - GAP, height), "white")
        caption = f"{_without_accents(data.info.classes[label])} ({len(rows):,})"
        ImageDraw.Draw(strip).text((0, 2), caption, "black", font)
        for tile, row in enumerate(rows[np.linspace(0, len(rows) - 1, min(tiles, len(rows))).astype(int)]):
            thumbnail = fit(Image.fromarray(images.images[row].squeeze()), (TILE - 2, TILE - 2, 3))
            strip.paste(Image.fromarray(thumbnail), (tile * TILE, CAPTION))
        sheet.paste(strip, (GAP + place % columns * width, GAP + place // columns * height))
    return sheet


def _without_accents(text: str) -> str:
    """Pillow's own font, the only one that every machine has, lacks accented letters."""
    return "".join(letter for letter in unicodedata.normalize("NFD", text) if not unicodedata.combining(letter))
