"""Seeded, stratified draws: the images to hold out, and a sample of a split."""

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.int64]
Mask = NDArray[np.bool_]


def generator(seed: int, purpose: str) -> np.random.Generator:
    """A stream for each draw, so that changing `validation` leaves the test split as it was."""
    return np.random.default_rng([seed, *purpose.encode()])


def hold_out(
    labels: Labels, groups: Labels | None, share: float, rng: np.random.Generator, held: Mask, free: Mask
) -> Mask:
    """`share` of the images, and of each class as nearly as the groups allow. Every class keeps at least one.

    Those that are `held` already count towards it, and only the `free` ones are added.
    """
    if groups is None and free.all():
        counts = np.bincount(labels)
        return _draw(labels, _apportion(max(1, round(share * len(labels))), counts, (counts - 1).clip(0), rng), rng)
    return _hold_out_groups(labels, np.arange(len(labels)) if groups is None else groups, share, rng, held.copy(), free)


def sample(labels: Labels, size: int, rng: np.random.Generator) -> Mask:
    """`size` of the images, with every class among them where there is room."""
    if size >= len(labels):
        return np.ones(len(labels), bool)
    counts = np.bincount(labels)
    floor = np.minimum(counts, int(np.count_nonzero(counts) <= size))
    return _draw(labels, floor + _apportion(size - int(floor.sum()), counts - floor, counts - floor, rng), rng)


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
    for label, members in zip(np.unique(labels), members_of(labels), strict=True):
        drawn[rng.permutation(members)[: quotas[label]]] = True
    return drawn


def members_of(keys: Labels) -> list[Labels]:
    """The positions of each distinct key, in the keys' order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _hold_out_groups(
    labels: Labels, groups: Labels, share: float, rng: np.random.Generator, held: Mask, free: Mask
) -> Mask:
    """Whole groups, in random order, and never a class's last.

    A first pass takes those that bring both the total and their classes nearer to `share`. Where groups are too
    large for that to fill the split, a second goes by the total alone, and takes at least one.
    """
    total = np.bincount(labels)
    left = np.bincount(labels[~held], minlength=len(total))
    owed, adding = share * total - (total - left), held.any()
    everyone = [members for members in members_of(groups) if free[members].all()]
    shuffled = [everyone[index] for index in rng.permutation(len(everyone))]
    for by_class in (True, False):
        for members in shuffled:
            classes, counts = np.unique(labels[members], return_counts=True)
            if held[members[0]] or (counts >= left[classes]).any():
                continue
            helps_total = len(members) < 2 * owed.sum()
            helps_classes = np.abs(owed[classes] - counts).sum() < np.abs(owed[classes]).sum()
            if (helps_classes and (helps_total or adding)) if by_class else (helps_total or not held.any()):
                held[members] = True
                left[classes] -= counts
                owed[classes] -= counts
    return held
