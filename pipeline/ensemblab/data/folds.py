"""A cross-validated data set: its stored training and test images together, of which each fold tests its own part."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ensemblab.data.store import Data, Split, channel_statistics, folds_file, read_data, whole


def read_fold(folder: Path, fold: int | None) -> Data:
    """What one fold trains and tests on, in memory; with None, the splits as stored. All folds share `val`."""
    data = read_data(folder)
    if fold is None:
        return data
    folds = _read_folds(folder)
    train, test = _chosen(data, folds != fold), _chosen(data, folds == fold)
    mean, std = channel_statistics(train.images)
    counts = data.info.counts | {"train": len(train), "test": len(test)}
    return Data(data.info.model_copy(update={"counts": counts, "mean": mean, "std": std}), train, data.val, test)


def tested_images(folder: Path) -> NDArray[np.uint8]:
    """In the order of a result's predictions, which under cross-validation is fold by fold."""
    data = read_data(folder)
    if not folds_file(folder).exists():
        return data.test.images
    return np.concatenate([data.train.images, data.test.images])[np.argsort(_read_folds(folder), kind="stable")]


def _read_folds(folder: Path) -> NDArray[np.int64]:
    with whole(path := folds_file(folder)):
        return np.asarray(np.load(path))


def _chosen(data: Data, kept: NDArray[np.bool_]) -> Split:
    first, second = np.split(kept, [len(data.train)])
    return Split(
        np.concatenate([data.train.images[first], data.test.images[second]]),
        np.concatenate([data.train.labels[first], data.test.labels[second]]),
    )
