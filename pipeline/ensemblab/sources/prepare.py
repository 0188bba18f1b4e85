"""From a data set's spec to data/NAME: list the source, split it, decode it once, and describe it."""

import shutil
from pathlib import Path

import numpy as np

from ensemblab.config.specs import DataSpec
from ensemblab.data.about import About
from ensemblab.data.store import SPLITS, DataInfo, read_data, seal
from ensemblab.errors import UserError, warn
from ensemblab.sources.describe import describe
from ensemblab.sources.listing import Listing, require_trained, some
from ensemblab.sources.npz import list_npz
from ensemblab.sources.own import list_own
from ensemblab.sources.splits import cap, draw_splits
from ensemblab.sources.writing import drop_rows, write_images
from ensemblab.study import Study

SAMPLE = Path(__file__).parent / "fashion_sample" / "fashion-sample.npz"


def prepare(spec: DataSpec, study: Study) -> None:
    """The same spec and source give the same bytes. A failure leaves nothing half-written."""
    folder = study.data(spec.name)
    try:
        listing = _list(spec, study)
        _clear(folder)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            info, about = _store(listing, spec, folder)
        except BaseException:
            _clear(folder)
            raise
    except UserError as error:
        raise UserError(f"data set {spec.name}: {error}") from error
    _summarise(spec, info, about)


def _list(spec: DataSpec, study: Study) -> Listing:
    if spec.path:
        return list_own(study.root / spec.path, spec.size)
    if spec.source == "fashion-sample":
        return list_npz(SAMPLE, spec.size)
    from ensemblab.sources.builtin import list_builtin  # only here, since importing torchvision takes seconds

    return list_builtin(str(spec.source), spec.size)


def _clear(folder: Path) -> None:
    """Only the stage's own outputs: a user may keep files beside them."""
    for output in ("arrays", "about"):
        shutil.rmtree(folder / output, ignore_errors=True)


def _store(listing: Listing, spec: DataSpec, folder: Path) -> tuple[DataInfo, About]:
    require_trained(listing.classes, listing.labels, listing.splits)
    splits = draw_splits(listing, spec)
    kept = cap(listing.labels, splits, spec)
    stored = {split: np.flatnonzero(kept & (splits == split)) for split in SPLITS}
    unreadable = write_images(folder, listing, stored)
    if unreadable:
        lines = "".join(f"\n  {error}" for error in unreadable.values())
        found = f"{len(unreadable):,} of {kept.sum():,} images cannot be read:{lines}"
        if not spec.skip_unreadable:
            raise UserError(f"{found}\nMend or remove them, or set own_datasets.{spec.name}.skip_unreadable: true")
        warn(f"{spec.name}: {found}\nThey are left out.")
        readable = np.ones(len(splits), bool)
        readable[list(unreadable)] = False
        require_trained(listing.classes, listing.labels[readable], splits[readable])
        for split, indices in stored.items():
            stored[split] = indices[readable[indices]]
            if split != "val" and not len(stored[split]):
                raise UserError(f"None of the {split} images can be read.")
            if len(stored[split]) < len(indices):
                drop_rows(folder, split, readable[indices])
    info = seal(folder, listing.classes)
    return info, describe(folder, read_data(folder), listing, stored, [listing.name(index) for index in unreadable])


def _summarise(spec: DataSpec, info: DataInfo, about: About) -> None:
    counts, per_class = info.counts, about.class_counts["train"]
    print(
        f"{spec.name}: {counts['train']:,} training, {counts['val']:,} validation and {counts['test']:,} test images "
        f"of {'x'.join(map(str, info.shape))}; {len(info.classes):,} classes of {min(per_class):,} to "
        f"{max(per_class):,} training images"
    )
    untested = [name for name, count in zip(info.classes, about.class_counts["test"], strict=True) if not count]
    if untested and not spec.limit:
        warn(f"{spec.name}: these classes have no test images: {some(untested)}")
    if spec.validation and not counts["val"]:
        warn(f"{spec.name}: there is no validation split, since training cannot spare an image of any class")
    for pairs, these, those in (
        (about.leaks, "test", "training"),
        (about.val_in_train, "validation", "training"),
        (about.val_in_test, "validation", "test"),
    ):
        if pairs:
            warn(
                f"{spec.name}: {len(pairs):,} of the {these} images also occur in {those}, such as "
                f"{' = '.join(pairs[0])}. data/{spec.name}/about/about.json lists them"
            )
