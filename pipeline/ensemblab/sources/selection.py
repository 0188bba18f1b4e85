"""Which images of a source are stored, and in which split."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ensemblab.config.specs import DataSpec
from ensemblab.data.held_out import HELD_OUT
from ensemblab.data.store import SPLITS
from ensemblab.errors import UserError
from ensemblab.sources.listing import Indices, Listing, require_trained, some
from ensemblab.sources.names import as_text
from ensemblab.sources.splits import cap, draw_splits


def select(listing: Listing, spec: DataSpec) -> tuple[Listing, NDArray[np.str_], dict[str, Indices]]:
    """The listing with its final classes, each image's split, and the images to store in each split."""
    if spec.evaluation_only:
        splits = np.where((listing.splits == "test") | ("test" not in listing.splits), "test", "")
        if not len(splits):
            raise UserError("There are no images.")
    else:
        require_trained(listing.classes, listing.labels, listing.splits)
        splits = draw_splits(listing, spec)
    held = _held_out(listing, spec)
    unfamiliar = np.where(held[listing.labels] & (splits == "test"), "test", "")
    splits = np.where(held[listing.labels], "", splits)
    kept = cap(listing.labels, splits, spec)
    stored = {split: np.flatnonzero(kept & (splits == split)) for split in SPLITS}
    if not held.any():
        return listing, splits, stored
    stored[HELD_OUT] = np.flatnonzero(cap(listing.labels, unfamiliar, spec) & (unfamiliar == "test"))
    if not len(stored[HELD_OUT]) or not len(stored["test"]):
        raise UserError("`unfamiliar` must leave test images both among its classes and among the others.")
    order = np.argsort(held, kind="stable")  # the classes that are kept come first
    classes = [listing.classes[label] for label in order[: (~held).sum()]]
    return replace(listing, classes=classes, labels=np.argsort(order)[listing.labels]), splits, stored


def _held_out(listing: Listing, spec: DataSpec) -> NDArray[np.bool_]:
    """For each class."""
    names = set(map(as_text, spec.unfamiliar))
    if strange := sorted(names - set(listing.classes)):
        raise UserError(f"`unfamiliar` has {some(strange)}, and the classes are: {some(listing.classes, 20)}.")
    if names and len(listing.classes) - len(names) < 2:
        raise UserError("`unfamiliar` must leave at least 2 classes to train on.")
    return np.array([name in names for name in listing.classes])
