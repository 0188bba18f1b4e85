"""Which images of a source are stored, and in which split. Related images share one, and a placed image never moves."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ensemblab.config.specs import DataSpec
from ensemblab.data.splits import Mask, generator, hold_out, sample
from ensemblab.data.store import CALIBRATION, HELD_OUT, SPLITS
from ensemblab.data.subsets import deal_folds
from ensemblab.errors import UserError
from ensemblab.sources.assignments import UPGRADED, Row, column_for
from ensemblab.sources.listing import Indices, Listing, require_trained, some
from ensemblab.sources.names import as_text
from ensemblab.sources.related import Relations

Splits = NDArray[np.str_]  # for each image. One that is left out has ""
PLACES = ("", *SPLITS)  # of related images in two splits, those in the earlier one give way
JOINS = "is new, and related to images in two splits or folds"


@dataclass(frozen=True)
class Selection:
    """`stored` has each split's indices in the listing. `groups` and `folds` (or 0) have an entry for each image."""

    stored: dict[str, Indices]
    groups: Indices
    folds: Indices
    left_out: dict[int, str] = field(default_factory=dict)
    upgraded: bool = False


def draw_splits(listing: Listing, spec: DataSpec) -> Splits:
    """Where nothing is known of the images but their labels and groups."""
    everything = np.ones(len(listing.labels), bool)
    return _draw(listing, spec, listing.splits, listing.groups, {"test": everything, "val": everything})


def select(listing: Listing, spec: DataSpec, relations: Relations, usable: Mask, rows: list[Row]) -> Selection:
    """Place the `usable` images that `rows` has no place for, and note it there."""
    column, given, usable = column_for(listing, spec), listing.splits != "train", usable.copy()
    upgraded, left_out = np.array([column + UPGRADED in row for row in rows]), {}

    def leave_out(which: Mask, why: str, others: Indices | None = None) -> None:
        for index in np.flatnonzero(which & usable).tolist():
            left_out[index] = why if others is None else f"{why} {listing.name(others[index])}"
        usable[which] = False

    def settle(places: Indices, closed: list[int]) -> Indices:
        """Give new images, which have 0, their relatives' place, unless that is `closed`."""
        old = usable & (places > 0)
        top = _highest(groups := relations.groups(old), places * old)
        stands = upgraded & (places[_highest(groups, places * (old & upgraded))] == places[top])
        leave_out(old & (places < places[top]) & ~stands, "is related to", top)
        groups, old, new = relations.groups(usable), old & usable, places == 0
        top, bottom = _highest(groups, places * old), _highest(groups, (places.max() + 1 - places) * old)
        leave_out(new & np.isin(places[top], closed), "is related to", top)
        leave_out(new & (places[top] != places[bottom]), JOINS)
        return np.where(new, places[top], places) * usable

    for order in (listing.labels, -listing.labels):
        other = _highest(relations.identical, order)
        doubtful = (listing.labels != listing.labels[other]) & ~(upgraded & upgraded[other])
        leave_out(doubtful & (listing.splits != "test"), "has the same pixels, but not the label, of", other)

    # The test split does not depend on `validation`, so it is also known from the columns that differ only in that.
    alike = [name for name in {name for row in rows for name in row} if name.split()[:-1] == column.split()[:-1]]
    seen = [{row[name] for name in alike if name in row} for row in rows]
    earlier = [row.get(column, "test" * ("test" in each)) for row, each in zip(rows, seen, strict=True)]
    own = [PLACES.index(split) for split in set(listing.splits[given])]
    places = _numbered(np.where(given, listing.splits, earlier).tolist(), PLACES, spec)
    places = settle(np.where(np.isin(places, own) & ~given, 0, places), own)
    free = {"test": (places == 0) & np.array([not each for each in seen]), "val": places == 0}
    groups = relations.groups(usable)
    splits = np.where(usable, np.array(PLACES)[places.clip(1)], "")
    try:
        splits = _draw(listing, spec, splits, groups if np.bincount(groups).max() > 1 else None, free)
    except UserError as error:
        reasons = [f"{listing.name(index)} {why}" for index, why in left_out.items()]
        raise UserError(str(error) + f"\nSome images are left out: {some(reasons, 3)}." * bool(reasons)) from error
    for index in np.flatnonzero(usable):
        rows[index][column] = str(splits[index])

    stored, folds = capped(listing, splits, spec), np.zeros(len(rows), np.int64)
    usable &= np.isin(np.arange(len(rows)), np.concatenate(list(stored.values())))
    if spec.folds:
        column, validation = f"{column} folds={spec.folds}", usable & (splits == "val")
        usable &= ~validation
        folds = settle(_numbered([row.get(column, "") for row in rows], ("", *range(1, spec.folds + 1)), spec), [])
        stored = {split: each[(usable | validation)[each]] for split, each in stored.items()}
        folds = with_folds(listing, spec, stored, relations.groups(usable), folds)
        for index in np.flatnonzero(usable):
            rows[index][column] = str(folds[index])
        usable |= validation
    groups = relations.groups(usable)
    stored |= for_calibration(listing, spec, stored, groups, rows)
    return Selection(stored, groups, folds, left_out, bool(upgraded[usable].all()))


def with_folds(
    listing: Listing, spec: DataSpec, stored: Mapping[str, Indices], groups: Indices, folds: Indices
) -> Indices:
    pool = np.concatenate([stored["train"], stored["test"]])
    if spec.folds:
        labels, count = listing.labels[pool], spec.folds
        folds[pool] = deal_folds(labels, groups[pool], folds[pool], listing.classes, count, spec.split_seed)
    return folds


def for_calibration(
    listing: Listing, spec: DataSpec, stored: Mapping[str, Indices], groups: Indices, rows: list[Row]
) -> dict[str, Indices]:
    """They must be like the test images. So where the source has its own validation split, they are half of that."""
    if not spec.calibration:
        return {}
    split, share = ("val", 0.5) if "val" in listing.splits and len(stored["val"]) else ("train", spec.calibration)
    pool, column = stored[split], f"{column_for(listing, spec)} {CALIBRATION}={share}"
    groups, earlier = np.unique(groups[pool], return_inverse=True)[1], np.array([rows[i].get(column, "") for i in pool])
    held, rng = np.isin(groups, groups[earlier == CALIBRATION]), generator(spec.split_seed, CALIBRATION)
    related = groups if np.bincount(groups).max() > 1 else None
    held = hold_out(listing.labels[pool], related, share, rng, held, earlier == "")
    for index, place in zip(pool, np.where(held, CALIBRATION, split).tolist(), strict=True):
        rows[index][column] = place
    return {split: pool[~held], CALIBRATION: pool[held]}


def capped(listing: Listing, splits: Splits, spec: DataSpec) -> dict[str, Indices]:
    """The images to store in each split: up to `limit`, and those of `unfamiliar` classes apart."""

    def members(among: Mask, split: str) -> Indices:
        found, rng = np.flatnonzero(among & (splits == split)), generator(spec.split_seed, f"{split} limit")
        return found[sample(listing.labels[found], spec.limit or len(found), rng)]

    held = unfamiliar(listing, spec)[listing.labels]
    stored = {split: members(~held, split) for split in SPLITS}
    if spec.unfamiliar:
        stored[HELD_OUT] = members(held, "test")
        if not len(stored[HELD_OUT]) or not len(stored["test"]):
            raise UserError("`unfamiliar` must leave test images both among its classes and among the others.")
    return stored


def unfamiliar(listing: Listing, spec: DataSpec) -> Mask:
    """For each class."""
    names = set(map(as_text, spec.unfamiliar))
    if strange := sorted(names - set(listing.classes)):
        raise UserError(f"`unfamiliar` has {some(strange)}, and the classes are: {some(listing.classes, 20)}.")
    if names and len(listing.classes) - len(names) < 2:
        raise UserError("`unfamiliar` must leave at least 2 classes to train on.")
    return np.array([name in names for name in listing.classes])


def _draw(listing: Listing, spec: DataSpec, splits: Splits, groups: Indices | None, free: Mapping[str, Mask]) -> Splits:
    """Test, then validation, is filled from the `free` training images, unless the source has its own."""
    splits = splits.astype("U5")
    require_trained(listing.classes, listing.labels, splits)
    for split, share, among in (("test", spec.test, SPLITS), ("val", spec.validation, SPLITS[:2])):
        if share and split not in listing.splits:
            pool = np.flatnonzero(np.isin(splits, among) & (listing.splits == "train"))
            rng, its_groups = generator(spec.split_seed, split), None if groups is None else groups[pool]
            held = hold_out(listing.labels[pool], its_groups, share, rng, splits[pool] == split, free[split][pool])
            splits[pool[held]] = split
    if "test" not in splits:
        unit = "a single image" if groups is None else "a single group of related images, or shares one that has"
        cause = f"training needs every class, and each has {unit}" if free["test"].all() else "change `split_seed`"
        raise UserError(f"No image can be held out for testing: {cause}.")
    return splits


def _highest(groups: Indices, values: Indices) -> Indices:
    """For each image, the one in its group with the highest value."""
    order = np.lexsort((-values, groups))
    return order[np.searchsorted(groups[order], groups)]


def _numbered(cells: list[str], places: tuple[object, ...], spec: DataSpec) -> Indices:
    numbers = {str(place): number for number, place in enumerate(places)}
    if strange := set(cells) - set(numbers):
        raise UserError(f"splits/{spec.name}.csv has {some(sorted(strange))}, in place of {some(places[1:])}.")
    return np.array([numbers[cell] for cell in cells])
