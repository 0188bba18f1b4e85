"""The part of a prepared data set that one job sees: a fold of cross-validation, or a trial's images."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ensemblab.data.splits import Labels, Mask, generator, hold_out, members_of, sample
from ensemblab.data.store import Data, Split, channel_statistics, read_array, read_data
from ensemblab.errors import UserError

HELD_OUT = 10  # one training image in so many


def folds_file(folder: Path) -> Path:
    """The fold, from 1, of each stored training image and then of each stored test image."""
    return folder / "arrays" / "folds.npy"


def deal_folds(labels: Labels, groups: Labels, folds: Labels, classes: list[str], count: int, seed: int) -> Labels:
    """Give a fold, from 1, to each image that has 0 in `folds`: evenly by class, with groups whole."""
    from sklearn.model_selection import StratifiedGroupKFold  # only here: it takes a second to import

    groups, folds, rng = np.unique(groups, return_inverse=True)[1], folds.copy(), generator(seed, "folds")
    found, free = int(groups.max()) + 1, folds == 0
    if count > (most := min(found, int(np.bincount(labels).max()))):
        limit = "groups" if most == found < len(labels) else "images of the commonest class"
        raise UserError(f"folds is {count}, but beside validation there are only {most} {limit}. Lower it.")
    if free.all():
        dealt = StratifiedGroupKFold(count).split(labels, labels, rng.permutation(found)[groups])
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that a rare class is not in every fold
            for fold, (_, tested) in enumerate(dealt, 1):
                folds[tested] = fold
    sizes = np.zeros((count + 1, len(classes)), np.int64)
    np.add.at(sizes, (folds, labels), 1)
    movable = [members for members in members_of(groups) if free[members].all()]
    for index in np.concatenate([rng.permutation(len(movable)) for _ in range(3)]):
        members = movable[index]
        own, fold = np.bincount(labels[members], minlength=len(classes)), folds[members[0]]
        if not fold or (sizes[fold] == sizes.sum(axis=0))[own > 0].any():  # new, or with all of a class
            sizes[fold] -= own
            lone = (sizes[1:] == sizes.sum(axis=0))[:, own > 0].sum(axis=1)
            folds[members] = 1 + np.lexsort((sizes[1:].sum(axis=1), sizes[1:] @ own, lone))[0]
            sizes[folds[members[0]]] += own
    if names := [f"`{classes[label]}`" for label in np.flatnonzero((sizes > 0).sum(axis=0) == 1)]:
        raise UserError(
            f"One fold would have all images of these classes, and could not train on them: {', '.join(names[:10])}. "
            "Add images of them that are related to no other, or leave `folds` out."
        )
    if len(np.unique(folds)) < count:
        raise UserError(f"folds is {count}, but the {found} groups leave one of them empty. Lower it.")
    return folds


def read_fold(folder: Path, fold: int | None) -> Data:
    """What one fold trains and tests on, in memory; with None, the splits as stored. All folds share `val`."""
    data = read_data(folder)
    if fold is None:
        return data
    folds = read_array(folds_file(folder))
    train, test = _chosen(data, folds != fold), _chosen(data, folds == fold)
    mean, std = channel_statistics(train.images)
    counts = data.info.counts | {"train": len(train), "test": len(test)}
    return Data(data.info.model_copy(update={"counts": counts, "mean": mean, "std": std}), train, data.val, test)


def tested_images(folder: Path) -> NDArray[np.uint8]:
    """In the order of a result's predictions, which under cross-validation is fold by fold."""
    data = read_data(folder)
    if not folds_file(folder).exists():
        return data.test.images
    order = np.argsort(read_array(folds_file(folder)), kind="stable")
    return np.concatenate([data.train.images, data.test.images])[order]


def _chosen(data: Data, kept: Mask) -> Split:
    first, second = np.split(kept, [len(data.train)])
    both = zip(vars(data.train).values(), vars(data.test).values(), strict=True)
    images, labels, *groups = (np.concatenate([one[first], other[second]]) for one, other in both if one is not None)
    return Split(images, labels, *groups)


def without_test(data: Data, scratch: Path, most: int | None = None) -> Data:
    """Where there is no validation split, a tenth of each class stands in for it, and every class keeps an image.

    With `most`, it has only so many training images, and half as many for validation.
    """
    train, val = data.train, data.val
    if not len(val):
        rng, held = np.random.default_rng(0), np.zeros(len(train), bool)
        if train.groups is None:
            shuffled = rng.permutation(len(train))
            held[shuffled[np.argsort(train.labels[shuffled], kind="stable")][HELD_OUT - 1 :: HELD_OUT]] = True
            held &= np.bincount(train.labels)[train.labels] > 1
        else:
            held = hold_out(train.labels, train.groups, 1 / HELD_OUT, rng, held, ~held)
        if not held.any():
            raise UserError(f"Tuning needs validation images, and {len(train)} training images leave none to hold out.")
        train, val = _part(train, ~held, scratch), _part(train, held, scratch)
    if most:
        train, val = (
            _part(split, sample(split.labels, count, generator(0, "sample")), scratch)
            for split, count in ((train, most), (val, most // 2))
        )
    info = data.info.model_copy(update={"counts": {"train": len(train), "val": len(val), "test": 0}})
    return Data(info, train, val, Split(val.images[:0], val.labels[:0]))


def _part(split: Split, mask: NDArray[np.bool_], scratch: Path) -> Split:
    """On disk, since the split may be larger than memory."""
    rows = np.flatnonzero(mask)
    with tempfile.TemporaryFile(dir=scratch) as file:
        images = np.memmap(file, np.uint8, "w+", shape=(len(rows), *split.images.shape[1:]))
    np.take(split.images, rows, axis=0, out=images, mode="clip")  # the default mode goes through a copy in memory
    return Split(images, split.labels[rows], None if split.groups is None else split.groups[rows])
