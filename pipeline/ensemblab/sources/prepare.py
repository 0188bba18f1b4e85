"""From a data set's spec to data/NAME: list the source, split it, decode it once, and describe it."""

import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from rich.console import Console
from rich.progress import track

from ensemblab.config.settings import Window
from ensemblab.config.specs import DataSpec
from ensemblab.data.splits import generator, sample
from ensemblab.data.store import CALIBRATION, About, DataInfo, array_file, create_split, read_array, seal
from ensemblab.data.subsets import folds_file
from ensemblab.errors import UserError, warn
from ensemblab.sources.assignments import identify, remembered
from ensemblab.sources.decoding import MUCH_CUT
from ensemblab.sources.describe import UNREADABLE, describe
from ensemblab.sources.listing import Indices, Listing, Pixels, require_trained, some
from ensemblab.sources.npz import list_npz
from ensemblab.sources.own import list_own
from ensemblab.sources.related import Relations, first_alike
from ensemblab.sources.selection import Selection, capped, draw_splits, for_calibration, select, unfamiliar, with_folds
from ensemblab.sources.watch import Watch
from ensemblab.study import DATA_OUTPUTS, Study

Reader = Callable[[Indices], Iterator[Pixels | UserError]]
TRIAL_POOL = 10  # a trial chooses among this many times the images that it keeps
SAMPLE = Path(__file__).parent / "fashion_sample" / "fashion-sample.npz"
HEADROOM = 16 * 2**20  # for the labels' and the description's files


def prepare(spec: DataSpec, study: Study) -> None:
    """The same spec, source and splits/NAME.csv give the same bytes. A failure leaves nothing half-written."""
    folder = study.data(spec.name)
    try:
        watch = Watch(spec, study)
        listing = list_source(spec, study)
        watch.add(listing.files)
        _clear(folder)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            info, about = _store(listing, spec, study)
            watch.require_unchanged()
        except BaseException:
            _clear(folder)
            raise
    except UserError as error:
        raise UserError(f"data set {spec.name}: {error}") from error
    _summarise(spec, info, about, folder)
    if spec.path:
        _warn_of_flaws(spec, info, about)


def list_source(spec: DataSpec, study: Study) -> Listing:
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


def _store(listing: Listing, spec: DataSpec, study: Study) -> tuple[DataInfo, About]:
    folder, count = study.data(spec.name), len(listing.labels)
    if spec.evaluation_only:
        if not count:
            raise UserError("There are no images.")
        tested = (listing.splits == "test") | ("test" not in listing.splits)
        listing = replace(listing, splits=np.where(tested, "test", ""))
    else:
        require_trained(listing.classes, listing.labels, listing.splits)
    if spec.path:
        chosen, intensity, read = _select_own(listing, spec, study)
    else:  # a benchmark keeps its official splits
        splits = listing.splits if spec.evaluation_only else draw_splits(listing, spec)
        chosen = Selection(capped(listing, splits, spec), np.arange(count), np.zeros(count, np.int64))
        chosen.stored.update(for_calibration(listing, spec, chosen.stored, chosen.groups, [{} for _ in range(count)]))
        intensity, read = None, listing.read
    held, stored = unfamiliar(listing, spec), chosen.stored
    if most := spec.train_images:  # last, so that it moves no held-out image
        if most < (classes := (~held).sum()):
            raise UserError(f"`train_images` is {most}, which cannot hold all {classes:,} classes. Raise it.")
        kept = sample(listing.labels[stored["train"]], most, generator(spec.split_seed, "train images"))
        stored["train"] = stored["train"][kept]
    renumbered = np.argsort(np.argsort(held, kind="stable"))[listing.labels]  # the classes that are kept come first
    rng, train = generator(spec.split_seed, "label noise"), stored["train"]
    noisy = rng.permutation(train)[: round(spec.label_noise * len(train))]
    renumbered[noisy] = rng.integers((~held).sum(), size=len(noisy))
    write_images(folder, replace(listing, labels=renumbered, read=read), stored)
    if not spec.path:
        indices = np.concatenate([stored[split] for split in ("train", "test", "val")])
        images = (x for split in ("train", "test", "val") for x in read_array(array_file(folder, split, "images")))
        chosen.groups[indices] = indices[first_alike(images)]
        with_folds(listing, spec, stored, chosen.groups, chosen.folds)
    elif not len(stored["val"]) and not chosen.upgraded:
        _save_groups(folder, chosen)
    if spec.folds:
        np.save(folds_file(folder), chosen.folds[np.concatenate([stored["train"], stored["test"]])])
    info = seal(folder, [listing.classes[label] for label in np.flatnonzero(~held)], spec.fit, intensity)
    if spec.path and len(stored["val"]):  # no held-out image depends on them, so they stay out of the fingerprint
        _save_groups(folder, chosen)
    return info, describe(folder, listing, chosen, grouped=bool(spec.path or spec.folds))


def _save_groups(folder: Path, chosen: Selection) -> None:
    groups = np.unique(chosen.groups, return_inverse=True)[1]
    for split in ("train", "test") if np.bincount(groups).max() > 1 else ():
        np.save(array_file(folder, split, "groups"), groups[chosen.stored[split]])


def _select_own(listing: Listing, spec: DataSpec, study: Study) -> tuple[Selection, Window, Reader]:
    """The images are decoded first, since their content decides their splits."""
    sampled = spec.model_copy(update={"limit": spec.limit and TRIAL_POOL * spec.limit, "unfamiliar": []})
    count, pool = len(listing.labels), capped(listing, listing.splits, sampled)
    intensity = listing.calibrate(pool["test" if spec.evaluation_only else "train"])
    wanted = np.sort(np.concatenate(list(pool.values())))
    images, unreadable = decode(study.data(spec.name), listing, wanted)
    if unreadable:
        lines = "".join(f"\n  {error}" for error in unreadable.values())
        found = f"{len(unreadable):,} of {len(wanted):,} images cannot be read:{lines}"
        if not spec.skip_unreadable:
            raise UserError(f"{found}\nMend or remove them, or set own_datasets.{spec.name}.skip_unreadable: true")
        warn(f"{spec.name}: {found}\nThey are left out.")
    usable = np.isin(np.arange(count), np.setdiff1d(wanted, list(unreadable)))
    if "test" in listing.splits and not usable[listing.splits == "test"].any():
        raise UserError("None of the test images can be read.")

    def read(indices: Indices) -> Iterator[Pixels]:
        return (images[row] for row in np.searchsorted(wanted, indices))

    if spec.evaluation_only:
        stored = capped(listing, np.where(usable, listing.splits, ""), spec)
        chosen = Selection(stored, np.arange(count) if listing.groups is None else listing.groups, np.zeros(count, int))
    else:
        pixels = list(read(readable := np.flatnonzero(usable)))
        relations, rows = Relations(listing, readable, pixels), identify(listing, readable, pixels)
        with remembered(rows, study, spec, listing.named):
            chosen = select(listing, spec, relations, usable, rows)
    chosen.left_out.update(dict.fromkeys(unreadable, UNREADABLE))
    if not spec.evaluation_only and (final := listing.calibrate(chosen.stored["train"])) != intensity:
        return chosen, final, listing.read  # held-out images have no say in the scaling
    return chosen, intensity, read


def _summarise(spec: DataSpec, info: DataInfo, about: About, folder: Path) -> None:
    counts, per_class, listed = info.counts, about.class_counts["train"], f"data/{spec.name}/about/about.json"
    if spec.evaluation_only:
        print(f"{spec.name}: {counts['test']:,} images of {'x'.join(map(str, info.shape))}, for evaluation alone")
        return
    print(
        f"{spec.name}: {counts['train']:,} training, {counts['val']:,} validation and {counts['test']:,} test images "
        f"of {'x'.join(map(str, info.shape))}; {len(info.classes):,} classes of {min(per_class):,} to "
        f"{max(per_class):,} training images"
        + (f"; values from {info.intensity[0]:g} (black) to {info.intensity[1]:g} (white)" if info.intensity else "")
    )
    if spec.calibration:
        count = len(read_array(array_file(folder, CALIBRATION, "labels")))
        print(f"{spec.name}: {count:,} further images are set aside for the decision, and train and choose nothing")
    if spec.folds:
        print(f"{spec.name}: the {counts['train'] + counts['test']:,} training and test images make {spec.folds} folds")
    untested = [name for name, count in zip(info.classes, about.class_counts["test"], strict=True) if not count]
    if untested and not spec.limit and not spec.folds:
        warn(f"{spec.name}: these classes have no test images: {some(untested)}")
    if spec.validation and not counts["val"]:
        warn(f"{spec.name}: there is no validation split, since training cannot spare an image of any class")
    if about.left_out:
        examples = "".join(f"\n  {name} {why}" for name, why in list(about.left_out.items())[:5])
        warn(f"{spec.name}: {len(about.left_out):,} images are left out, and listed in {listed}:{examples}")
    for pairs, these, those in (
        (about.leaks, "test", "training"),
        (about.val_in_train, "validation", "training"),
        (about.val_in_test, "validation", "test"),
    ):
        if pairs:
            warn(
                f"{spec.name}: {len(pairs):,} of the {these} images have a copy or relative in {those}, such as "
                f"{' = '.join(pairs[0])}. {listed} lists them"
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


def decode(folder: Path, listing: Listing, indices: Indices) -> tuple[Pixels, dict[int, UserError]]:
    """The images at `indices`, in a temporary file, and why any of them are unreadable."""
    _require_space(folder, len(indices), listing)
    unreadable = {}
    with tempfile.TemporaryFile(dir=folder) as file:
        images = np.asarray(np.memmap(file, np.uint8, "w+", shape=(len(indices), *listing.shape)))
        _reserve(file)
    for row, (index, pixels) in enumerate(_read(listing, indices, f"Reading {folder.name}")):
        if isinstance(pixels, UserError):
            unreadable[index] = pixels
        else:
            images[row] = pixels
    return images, unreadable


def write_images(folder: Path, listing: Listing, stored: Mapping[str, Indices]) -> None:
    """`stored` has each split's ascending indices."""
    wanted = np.sort(np.concatenate(list(stored.values())))
    _require_space(folder, len(wanted), listing)
    images, places = [], np.zeros((len(listing.labels), 2), np.int64)  # an image's split, and its row there
    for number, (split, indices) in enumerate(stored.items()):
        images.append(np.asarray(create_split(folder, split, listing.labels[indices], listing.shape)))
        places[indices, 0], places[indices, 1] = number, np.arange(len(indices))
        with array_file(folder, split, "images").open("rb+") as file:
            _reserve(file)
    for index, pixels in _read(listing, wanted, f"Storing {folder.name}"):
        if isinstance(pixels, UserError):
            raise pixels
        images[places[index, 0]][places[index, 1]] = pixels


def _read(listing: Listing, indices: Indices, title: str) -> Iterable[tuple[int, Pixels | UserError]]:
    console, pairs = Console(stderr=True), zip(indices.tolist(), listing.read(indices), strict=True)
    return track(pairs, title, len(indices), console=console, transient=True) if console.is_terminal else pairs


def _require_space(folder: Path, count: int, listing: Listing) -> None:
    needed, free = count * (math.prod(listing.shape) + 8) + HEADROOM, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"{count:,} images of {listing.shape[0]} × {listing.shape[1]} need {needed / 1e9:,.2f} GB in {folder}, "
            f"and the disk has {free / 1e9:,.2f} GB free. Free some space, or set a smaller `size`."
        )


def _reserve(file: IO[bytes]) -> None:
    """Claim the blocks now. If the disk filled up under a memory map, the process would die of SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, os.fstat(file.fileno()).st_size)
