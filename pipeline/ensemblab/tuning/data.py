"""The images that a trial sees: never the test split."""

import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ensemblab.data.splits import generator, hold_out, sample
from ensemblab.data.store import Data, Split
from ensemblab.errors import UserError

HELD_OUT = 10  # one training image in so many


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
