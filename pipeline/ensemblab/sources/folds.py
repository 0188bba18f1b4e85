"""Deal the images that are not for validation into folds, evenly by class, with groups and identical images whole."""

import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ensemblab.config.specs import DataSpec
from ensemblab.data.store import array_file, folds_file
from ensemblab.errors import UserError
from ensemblab.sources.listing import Indices, Listing, some

POOLED = ("train", "test")


@dataclass(frozen=True)
class Tested:
    """Fold by fold: each image's index in the listing, and its group."""

    indices: Indices
    groups: Indices


def write_folds(folder: Path, listing: Listing, stored: Mapping[str, Indices], spec: DataSpec) -> Tested:
    """`stored` has, for each split, the listing's index of each of its rows."""
    indices = np.concatenate([stored[split] for split in POOLED])
    images = (image for split in POOLED for image in np.load(array_file(folder, split, "images"), mmap_mode="r"))
    groups = _joined(indices if listing.groups is None else listing.groups[indices], [_digest(x) for x in images])
    folds = _deal(listing.labels[indices], groups, listing.classes, spec)
    np.save(folds_file(folder), folds)
    order = np.argsort(folds, kind="stable")
    return Tested(indices[order], groups[order])


def _digest(image: np.ndarray) -> str:
    return hashlib.sha256(image.data).hexdigest()


def _joined(groups: Indices, digests: list[str]) -> Indices:
    """Groups numbered from 0, of which any two that share an image have become one."""
    from scipy.cluster.hierarchy import DisjointSet  # only here, like scikit-learn: they take a second to import

    sets, first = DisjointSet(groups.tolist()), dict[str, int]()
    for group, digest in zip(groups.tolist(), digests, strict=True):
        sets.merge(group, first.setdefault(digest, group))
    return np.unique([sets[group] for group in groups.tolist()], return_inverse=True)[1]


def _deal(labels: Indices, groups: Indices, classes: list[str], spec: DataSpec) -> Indices:
    from sklearn.model_selection import StratifiedGroupKFold

    count, found = spec.folds or 0, int(groups.max()) + 1
    if count > (most := min(found, int(np.bincount(labels).max()))):
        limit = "groups" if most == found < len(labels) else "images of the commonest class"
        raise UserError(f"folds is {count}, but beside validation there are only {most} {limit}. Lower it.")
    shuffled = np.random.default_rng([spec.split_seed, *b"folds"]).permutation(found)[groups]
    folds = np.zeros(len(labels), np.int64)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that a rare class cannot be in every fold
        for fold, (_, tested) in enumerate(StratifiedGroupKFold(count).split(labels, labels, shuffled), 1):
            folds[tested] = fold
    if lone := [f"`{classes[c]}`" for c in np.unique(labels) if len(np.unique(folds[labels == c])) == 1]:
        raise UserError(
            f"One fold would have all images of these classes, and so could not train on them: {some(lone)}. "
            "Give each a second image in another group, or leave `folds` out."
        )
    if len(np.unique(folds)) < count:
        raise UserError(f"folds is {count}, but the {found} groups leave one of them empty. Lower it.")
    return folds
