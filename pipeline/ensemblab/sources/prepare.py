"""From a data set's spec to data/NAME: list the source, split it, decode it once, and describe it."""

import shutil
from pathlib import Path

import numpy as np

from ensemblab.config.outputs import DATA_OUTPUTS
from ensemblab.config.specs import DataSpec
from ensemblab.data.about import About
from ensemblab.data.store import DataInfo, read_data, seal
from ensemblab.errors import UserError, warn
from ensemblab.sources.decoding import MUCH_CUT
from ensemblab.sources.describe import describe
from ensemblab.sources.folds import write_folds
from ensemblab.sources.listing import Listing, require_trained, some
from ensemblab.sources.npz import list_npz
from ensemblab.sources.own import list_own
from ensemblab.sources.selection import select
from ensemblab.sources.watch import Watch
from ensemblab.sources.writing import drop_rows, write_images
from ensemblab.study import Study

SAMPLE = Path(__file__).parent / "fashion_sample" / "fashion-sample.npz"


def prepare(spec: DataSpec, study: Study) -> None:
    """The same spec and source give the same bytes. A failure leaves nothing half-written."""
    folder = study.data(spec.name)
    try:
        watch = Watch(spec, study)
        listing = _list(spec, study)
        watch.add(listing.files)
        _clear(folder)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            info, about = _store(listing, spec, folder)
            watch.require_unchanged()
        except BaseException:
            _clear(folder)
            raise
    except UserError as error:
        raise UserError(f"data set {spec.name}: {error}") from error
    _summarise(spec, info, about)
    if spec.path:
        _warn_of_flaws(spec, info, about)


def _list(spec: DataSpec, study: Study) -> Listing:
    if spec.path:
        return list_own(study.root / spec.path, spec.size, spec.fit, spec.intensity, spec.evaluation_only)
    if spec.source == "fashion-sample":
        return list_npz(SAMPLE, spec.size)
    from ensemblab.sources.builtin import list_builtin  # only here, since importing torchvision takes seconds

    return list_builtin(str(spec.source), spec.size)


def _clear(folder: Path) -> None:
    """Only the stage's own outputs: a user may keep files beside them."""
    for output in DATA_OUTPUTS:
        shutil.rmtree(folder / output, ignore_errors=True)


def _store(listing: Listing, spec: DataSpec, folder: Path) -> tuple[DataInfo, About]:
    listing, splits, stored = select(listing, spec)
    intensity = listing.calibrate(stored["test" if spec.evaluation_only else "train"])
    unreadable = write_images(folder, listing, stored)
    if unreadable:
        lines = "".join(f"\n  {error}" for error in unreadable.values())
        found = f"{len(unreadable):,} of {sum(map(len, stored.values())):,} images cannot be read:{lines}"
        if not spec.skip_unreadable:
            raise UserError(f"{found}\nMend or remove them, or set own_datasets.{spec.name}.skip_unreadable: true")
        warn(f"{spec.name}: {found}\nThey are left out.")
        readable = np.ones(len(splits), bool)
        readable[list(unreadable)] = False
        if not spec.evaluation_only:
            require_trained(listing.classes, listing.labels[readable], splits[readable])
        for split, indices in stored.items():
            stored[split] = indices[readable[indices]]
            if split != "val" and len(indices) and not len(stored[split]):
                raise UserError(f"None of the {split} images can be read.")
            if len(stored[split]) < len(indices):
                drop_rows(folder, split, readable[indices])
    tested = write_folds(folder, listing, stored, spec) if spec.folds else None
    info = seal(folder, listing.classes, spec.fit, intensity)
    skipped = [listing.name(index) for index in unreadable]
    return info, describe(folder, read_data(folder), listing, stored, skipped, tested)


def _summarise(spec: DataSpec, info: DataInfo, about: About) -> None:
    counts, per_class = info.counts, about.class_counts["train"]
    if spec.evaluation_only:
        print(f"{spec.name}: {counts['test']:,} images of {'x'.join(map(str, info.shape))}, for evaluation alone")
        return
    print(
        f"{spec.name}: {counts['train']:,} training, {counts['val']:,} validation and {counts['test']:,} test images "
        f"of {'x'.join(map(str, info.shape))}; {len(info.classes):,} classes of {min(per_class):,} to "
        f"{max(per_class):,} training images"
        + (f"; values from {info.intensity[0]:g} (black) to {info.intensity[1]:g} (white)" if info.intensity else "")
    )
    if spec.folds:
        print(f"{spec.name}: the {counts['train'] + counts['test']:,} training and test images make {spec.folds} folds")
    untested = [name for name, count in zip(info.classes, about.class_counts["test"], strict=True) if not count]
    if untested and not spec.limit and not spec.folds:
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


def _warn_of_flaws(spec: DataSpec, info: DataInfo, about: About) -> None:
    key = f"own_datasets.{spec.name}"
    total = sum(info.counts.values())
    for names, flaw, remedy in (
        (about.blank, "are blank or nearly so as stored", f"If they have over 8 bits, check {key}.intensity"),
        (
            about.cut,
            f"lose over {MUCH_CUT:.0%} to the centre cut",
            f"To keep it, set {key}.fit: pad or squash",
        ),
        (about.stacks, "are TIFFs of several pages, and only the first is read", "Save the one you mean by itself"),
    ):
        if names:
            warn(f"{spec.name}: {len(names):,} of {total:,} images {flaw}: {some(names, 3)}. {remedy}")
    if spec.intensity and not info.intensity:
        warn(f"{key}.intensity changes nothing, since no training image has more than 8 bits")
