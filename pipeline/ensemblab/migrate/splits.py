"""Before 0.3 nothing remembered a study's splits. An upgrade notes them in splits/NAME.csv, leaks and all."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from ensemblab.config.specs import DataSpec
from ensemblab.data.store import SPLITS, about_file, read_about, read_array, read_data
from ensemblab.data.subsets import folds_file
from ensemblab.files import write_if_changed
from ensemblab.sources.assignments import UPGRADED, Row, column_for, identify, remembered
from ensemblab.sources.describe import leaks, write_splits
from ensemblab.sources.listing import Indices, Listing, Pixels
from ensemblab.sources.own import kind_of, read_photos
from ensemblab.sources.prepare import decode, list_source
from ensemblab.sources.related import Relations
from ensemblab.sources.selection import Selection, Splits, capped, draw_splits, select
from ensemblab.study import Study


@dataclass(frozen=True)
class KeptSplits:
    spec: DataSpec
    listing: Listing
    rows: list[Row]
    chosen: Selection

    def describe(self) -> str:
        found, name = leaks(self.listing, self.chosen), self.spec.name
        if not (pairs := [pair for each in found.values() for pair in each]):
            return f"keeps the splits of {name}"
        return (
            f"keeps the splits of {name}, WHICH LEAK: {len(found['leaks']):,} test and "
            f"{len(pairs) - len(found['leaks']):,} validation images have a copy or relative in another split, such as "
            f"{' = '.join(pairs[0])}, so its scores are too high. For splits without leaks, change "
            f"own_datasets.{name}.split_seed, which trains its runs again"
        )

    def write(self, study: Study) -> None:
        """The report reads of the leaks in about.json."""
        folder = study.data(self.spec.name)
        with remembered(self.rows, study, self.spec, self.listing.named):
            if about_file(folder).exists():
                about = read_about(folder).model_copy(update=leaks(self.listing, self.chosen))
                write_if_changed(about_file(folder), about.model_dump_json(indent=1).encode())
                write_splits(folder, self.listing, self.chosen)


def kept_splits(study: Study, specs: list[DataSpec]) -> list[KeptSplits]:
    """Of the user's own data sets that have been prepared in full, here or in the study that this is a clone of."""
    lock = path.read_text(encoding="utf-8") if (path := study.root / "dvc.lock").exists() else ""
    found = []
    for spec in specs:
        if (written := study.data_spec(spec.name)).exists():  # params.yaml may have changed since
            spec = DataSpec.model_validate_json(written.read_bytes()).model_copy(update={"path": spec.path})
        prepared = f" ingest@{spec.name}:" in lock or about_file(study.data(spec.name)).exists()
        if spec.path and prepared and not spec.limit and not spec.evaluation_only:
            found.append(_keep(study, spec))
    return found


def _keep(study: Study, spec: DataSpec) -> KeptSplits:
    listing = list_source(spec, study)
    drawn, everything = _drawn_then(study, spec, listing), np.arange(len(listing.labels))
    listing.calibrate(np.flatnonzero(drawn == "train"))
    images, unreadable = decode(study.root, listing, everything)
    readable = np.setdiff1d(everything, list(unreadable))
    usable, pixels, column = np.isin(everything, readable), [images[i] for i in readable], column_for(listing, spec)
    rows = identify(listing, readable, pixels)
    splits, folds = _as_stored(study, spec, listing, np.where(usable, drawn, ""), images)
    for index in np.flatnonzero(splits):
        rows[index] |= {column: str(splits[index]), column + UPGRADED: "yes"}
        rows[index] |= {f"{column} folds={spec.folds}": str(folds[index])} if folds[index] else {}
    return KeptSplits(spec, listing, rows, select(listing, spec, Relations(listing, readable, pixels), usable, rows))


def _drawn_then(study: Study, spec: DataSpec, listing: Listing) -> Splits:
    """Then, each spelling of a label was a class, and only a column called `group` made groups, `NA` among them."""
    if kind_of(path := study.root / str(spec.path)) != "npz":
        photos, first = read_photos(path), dict[str | int, int]()
        classes = sorted({photo.label for photo in photos})
        classes = sorted(classes, key=int) if all(map(str.isdecimal, classes)) else classes
        numbers = {name: label for label, name in enumerate(classes)}
        names = [" ".join(photo.ids.get("group", "").split()).casefold() for photo in photos]
        groups = np.array([first.setdefault(name or n, n) for n, name in enumerate(names)]) if any(names) else None
        listing = replace(listing, classes=classes, labels=np.array([numbers[p.label] for p in photos]), groups=groups)
    return draw_splits(listing, spec)


def _as_stored(study: Study, spec: DataSpec, listing: Listing, drawn: Splits, images: Pixels) -> tuple[Splits, Indices]:
    """The splits and folds. If the source has changed since it was prepared, the stored pixels say what was where."""
    folder, folds = study.data(spec.name), np.zeros(len(drawn), np.int64)
    if not about_file(folder).exists():
        return drawn, folds
    data, stored, tested = read_data(folder), capped(listing, drawn, spec), set(read_about(folder).test_names)
    pool = np.concatenate([stored["train"], stored["test"]])
    dealt = read_array(folds_file(folder)) if spec.folds else np.zeros(len(data.train) + len(data.test), np.int64)
    same_names = tested <= set(map(listing.name, pool if spec.folds else stored["test"]))
    if same_names and all(len(stored[split]) == data.info.counts[split] for split in SPLITS):
        folds[pool] = dealt
        return drawn, folds
    order = [(split, image) for split in ("train", "test", "val") for image in getattr(data, split).images]
    places = zip(order, np.pad(dealt, (0, len(data.val))), strict=True)
    known = {hashlib.sha256(image.data).digest(): (split, fold) for (split, image), fold in places}
    found = [known.get(hashlib.sha256(image.data).digest(), ("", 0)) for image in images]
    return np.array([split for split, _ in found]), np.array([fold for _, fold in found])
