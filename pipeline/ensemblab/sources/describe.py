"""Write data/NAME/about: each image's split, the counts, the doubtful images, and a contact sheet."""

import csv
import io
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ensemblab.data.store import SPLITS, About, Data, about_file, contact_sheet_file, read_data, splits_file
from ensemblab.files import write_if_changed
from ensemblab.sources.images import fit
from ensemblab.sources.listing import Flaw, Indices, Listing
from ensemblab.sources.selection import Selection

SHEET_CLASSES = 120
TILE, CAPTION, GAP = 56, 18, 8  # pixels
UNREADABLE = "cannot be read"
FORMULA = re.compile(r"^(?![+-]?[\d.]+$)(?=\s*[=+@-])")


def describe(folder: Path, listing: Listing, chosen: Selection, grouped: bool) -> About:
    """`grouped` is whether the test images' groups count as one draw each, in the report's intervals."""
    data, left_out = read_data(folder), {listing.name(index): why for index, why in sorted(chosen.left_out.items())}
    classes, pool = len(data.info.classes), np.concatenate([chosen.stored["train"], chosen.stored["test"]])
    tested = pool[np.argsort(chosen.folds[pool], kind="stable")] if chosen.folds.any() else chosen.stored["test"]
    groups = chosen.groups[tested].tolist()

    def flawed(flaw: Flaw) -> list[str]:
        return [listing.name(index) for index in sorted(listing.flaws) if flaw in listing.flaws[index]]

    about = About(
        class_counts={split: np.bincount(getattr(data, split).labels, minlength=classes).tolist() for split in SPLITS},
        test_names=list(map(listing.name, tested)) if listing.named or chosen.folds.any() else [],
        test_groups=groups if grouped and len(set(groups)) < len(groups) else [],
        skipped=[name for name, why in left_out.items() if why == UNREADABLE],
        left_out={name: why for name, why in left_out.items() if why != UNREADABLE},
        blank=flawed("blank"),
        cut=flawed("cut"),
        stacks=flawed("stacks"),
        **leaks(listing, chosen),
    )
    write_if_changed(about_file(folder), about.model_dump_json(indent=1).encode())
    write_splits(folder, listing, chosen)
    _contact_sheet(data).save(contact_sheet_file(folder))
    return about


def leaks(listing: Listing, chosen: Selection) -> dict[str, Any]:
    """As in about.json."""

    def shared(first: Indices, second: Indices) -> list[tuple[str, str]]:
        """A pair of names for each image of `second` that has a relative in `first`."""
        earliest = dict(zip(chosen.groups[first[::-1]].tolist(), first[::-1], strict=True))
        pairs = zip(chosen.groups[second].tolist(), second, strict=True)
        return [(listing.name(earliest[group]), listing.name(index)) for group, index in pairs if group in earliest]

    train, val, test = (chosen.stored[split] for split in SPLITS)
    sides = [(train, test)]
    if chosen.folds.any():
        test, folds = np.flatnonzero(chosen.folds), chosen.folds[chosen.folds > 0]
        sides = [(test[folds != fold], test[folds == fold]) for fold in np.unique(folds)]
    found = [pair for side in sides for pair in shared(*side)]
    return {"leaks": found, "val_in_train": shared(train, val), "val_in_test": shared(test, val)}


def write_splits(folder: Path, listing: Listing, chosen: Selection) -> None:
    """A leading ./ or apostrophe keeps a spreadsheet from running a name as a formula."""
    places = dict.fromkeys(chosen.left_out, "left out")
    places |= {index: split for split, indices in chosen.stored.items() for index in indices.tolist()}
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["path", "label", "split"])
    for index, (label, fold) in enumerate(zip(listing.labels, chosen.folds, strict=True)):
        place = f"fold {fold}" if fold else places.get(index, "unused")
        writer.writerow([FORMULA.sub("./", listing.name(index)), FORMULA.sub("'", listing.classes[label]), place])
    write_if_changed(splits_file(folder), text.getvalue().encode())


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
