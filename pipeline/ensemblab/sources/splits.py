"""Seeded, stratified draws: the splits that a source lacks, and a trial's share of each."""

import numpy as np
from numpy.typing import NDArray

from ensemblab.config.specs import DataSpec
from ensemblab.data.store import SPLITS
from ensemblab.errors import UserError
from ensemblab.sources.listing import Indices, Listing

Labels = NDArray[np.int64]
Mask = NDArray[np.bool_]


def draw_splits(listing: Listing, spec: DataSpec) -> NDArray[np.str_]:
    """Each image's split. Test, then validation, comes out of train unless the source has its own."""
    splits = listing.splits.astype("U5")
    for split, share in (("test", spec.test), ("val", spec.validation)):
        if share and split not in splits:
            train = np.flatnonzero(splits == "train")
            labels, rng = listing.labels[train], _rng(spec, split)
            if listing.groups is None:
                held = _hold_out(labels, share, rng)
            else:
                held = _hold_out_groups(labels, listing.groups[train], share, rng)
            splits[train[held]] = split
    if "test" not in splits:
        unit = "a single image" if listing.groups is None else "a single group, or shares its groups with one that has"
        raise UserError(f"No image can be held out for testing: training needs every class, and each has {unit}.")
    return splits


def cap(labels: Labels, splits: NDArray[np.str_], spec: DataSpec) -> Mask:
    """Which images to keep: up to `spec.limit` of each split, with every class among them where there is room."""
    keep = np.ones(len(labels), bool)
    for split in SPLITS:
        members = np.flatnonzero(splits == split)
        if spec.limit and len(members) > spec.limit:
            rng, counts = _rng(spec, f"{split} limit"), np.bincount(labels[members])
            floor = np.minimum(counts, int(np.count_nonzero(counts) <= spec.limit))
            quotas = floor + _apportion(spec.limit - int(floor.sum()), counts - floor, counts - floor, rng)
            keep[members] = _draw(labels[members], quotas, rng)
    return keep


def _rng(spec: DataSpec, purpose: str) -> np.random.Generator:
    """A stream for each draw, so that changing `validation` leaves the test split as it was."""
    return np.random.default_rng([spec.split_seed, *purpose.encode()])


def _hold_out(labels: Labels, share: float, rng: np.random.Generator) -> Mask:
    """`share` of the images, and of each class to the nearest image. Every class keeps at least one."""
    counts = np.bincount(labels)
    spare = np.maximum(counts - 1, 0)
    return _draw(labels, _apportion(max(1, round(share * len(labels))), counts, spare, rng), rng)


def _apportion(total: int, weights: Labels, most: Labels, rng: np.random.Generator) -> Labels:
    """Divide `total` in proportion to `weights` by largest remainders, giving no class more than `most`."""
    exact = total * weights / weights.sum()
    quotas: Labels = np.minimum(exact.astype(np.int64), most)
    order = np.lexsort((rng.random(len(weights)), quotas - exact))
    quotas[order[(quotas < most)[order]][: total - quotas.sum()]] += 1
    return quotas


def _draw(labels: Labels, quotas: Labels, rng: np.random.Generator) -> Mask:
    """`quotas[c]` images of each class c, at random."""
    drawn = np.zeros(len(labels), bool)
    for label, members in zip(np.unique(labels), _members(labels), strict=True):
        drawn[rng.permutation(members)[: quotas[label]]] = True
    return drawn


def _members(keys: Labels) -> list[Indices]:
    """The positions of each distinct key, in the keys' order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _hold_out_groups(labels: Labels, groups: Labels, share: float, rng: np.random.Generator) -> Mask:
    """Whole groups, in random order, and never a class's last.

    A first pass takes those that bring both the total and their classes nearer to `share`. Where groups are too
    large for that to fill the split, a second goes by the total alone, and takes at least one.
    """
    left = np.bincount(labels)
    owed = share * left
    held = np.zeros(len(labels), bool)
    everyone = _members(groups)
    shuffled = [everyone[index] for index in rng.permutation(len(everyone))]
    for by_class in (True, False):
        for members in shuffled:
            classes, counts = np.unique(labels[members], return_counts=True)
            if held[members[0]] or (counts >= left[classes]).any():
                continue
            helps_total = len(members) < 2 * owed.sum()
            helps_classes = np.abs(owed[classes] - counts).sum() < np.abs(owed[classes]).sum()
            if (helps_total and helps_classes) if by_class else (helps_total or not held.any()):
                held[members] = True
                left[classes] -= counts
                owed[classes] -= counts
    return held
