"""A prepared data set on disk. Training reads data/NAME/arrays, and data/NAME/about describes it for people."""

import csv
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ensemblab.config.settings import Fit, Window
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.errors import UserError, damaged
from ensemblab.files import file_digest

SPLITS = ("train", "val", "test")
HELD_OUT = "unfamiliar"  # stored beside the splits: the test images of the classes that training never sees
CALIBRATION = "calibration"  # likewise: images that neither train nor choose a model, on which a decision is set


class DataInfo(BaseModel, frozen=True):
    """`shape` is (height, width, channels). `mean` and `std` are the training split's, for pixels in [0, 1]."""

    format: Literal[1] = 1
    classes: list[str]
    shape: tuple[int, int, int]
    counts: dict[str, int]
    mean: list[float]
    std: list[float]
    fingerprint: str
    fit: Fit = "crop"
    intensity: Window = None

    def preprocessing(self, resize: int | None = None, crop: int | None = None) -> Preprocessing:
        stored = self.model_dump(include={"shape", "mean", "std", "fit", "intensity"})
        return Preprocessing(resize=resize, crop=crop, **stored)


@dataclass(frozen=True)
class Split:
    images: NDArray[Any]  # (n, height, width, channels), memory-mapped and read-only. Or features, (n, 1, 1, width)
    labels: NDArray[np.int64]  # (n,)
    groups: NDArray[np.int64] | None = None  # (n,), alike for related images, if there are any

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Data:
    """`val` may be empty, and so may `train` in a data set that is only evaluated on."""

    info: DataInfo
    train: Split
    val: Split
    test: Split
    calibration: Split | None = None

    @property
    def splits(self) -> dict[str, Split]:
        """Those that have images."""
        return {name: split for name in (*SPLITS, CALIBRATION) if (split := getattr(self, name))}


def blank_data(preprocessing: Preprocessing, classes: list[str]) -> Data:
    """Two black images for each split: enough to set a method up, where the data it trained on is not at hand."""
    split = Split(np.zeros((2, *preprocessing.shape), np.uint8), np.zeros(2, np.int64))
    stored = preprocessing.model_dump(include=set(DataInfo.model_fields))
    return Data(DataInfo(classes=classes, counts=dict.fromkeys(SPLITS, 2), fingerprint="blank", **stored), *[split] * 3)


def array_file(folder: Path, split: str, part: Literal["images", "labels", "groups"]) -> Path:
    return folder / "arrays" / f"{split}_{part}.npy"


def read_array(path: Path) -> NDArray[Any]:
    with whole(path):
        return np.asarray(np.load(path, mmap_mode="r"))  # Linux refuses a copy-on-write map larger than its memory


def read_info(folder: Path) -> DataInfo:
    path = folder / "arrays" / "info.json"
    if not path.is_file():
        raise UserError(f"The data set {folder.name} is not prepared. Run `dvc repro`, or `dvc pull`.")
    with whole(path):
        if json.loads(text := path.read_bytes())["format"] > 1:
            raise UserError(f"The data set {folder.name} was prepared by a later ensemblab. Upgrade this one.")
        return DataInfo.model_validate_json(text)


def read_data(folder: Path) -> Data:
    stored = [*SPLITS, *[CALIBRATION] * array_file(folder, CALIBRATION, "labels").exists()]
    data = Data(read_info(folder), *(_read_split(folder, split) for split in stored))
    for name in SPLITS:
        split, count = getattr(data, name), data.info.counts[name]
        if split.images.shape != (count, *data.info.shape):
            raise damaged(array_file(folder, name, "images"))
        if split.labels.shape != (count,):
            raise damaged(array_file(folder, name, "labels"))
    return data


@contextmanager
def whole(path: Path) -> Iterator[None]:
    """Around the reading of a file that preparation wrote."""
    try:
        yield
    except (FileNotFoundError, EOFError, ValueError, LookupError, TypeError) as error:
        raise damaged(path) from error


def create_split(folder: Path, split: str, labels: NDArray[np.int64], shape: tuple[int, int, int]) -> NDArray[np.uint8]:
    """Save a split's labels, and return its memory-mapped images for the caller to fill."""
    (folder / "arrays").mkdir(parents=True, exist_ok=True)
    np.save(array_file(folder, split, "labels"), labels.astype(np.int64))
    return np.lib.format.open_memmap(array_file(folder, split, "images"), "w+", np.uint8, (len(labels), *shape))


def seal(folder: Path, classes: list[str], fit: Fit = "crop", intensity: Window = None) -> DataInfo:
    """Describe the three filled splits. info.json comes last: without it a folder is not a data set."""
    splits = {split: _read_split(folder, split) for split in SPLITS}
    digest = hashlib.sha256(repr(classes).encode())
    for path in sorted((folder / "arrays").glob("*.npy")):
        digest.update(bytes.fromhex(file_digest(path)))
    if fit != "crop" or intensity:  # an export follows these, even where they left the stored pixels as they were
        digest.update(repr((fit, intensity)).encode())
    _, height, width, channels = splits["train"].images.shape
    mean, std = channel_statistics((splits["train"] or splits["test"]).images)
    info = DataInfo(
        classes=classes,
        shape=(height, width, channels),
        counts={name: len(split) for name, split in splits.items()},
        mean=mean,
        std=std,
        fingerprint=digest.hexdigest(),
        fit=fit,
        intensity=intensity,
    )
    (folder / "arrays" / "info.json").write_bytes(info.model_dump_json(indent=1).encode())
    return info


def _read_split(folder: Path, split: str) -> Split:
    images, labels = read_array(array_file(folder, split, "images")), read_array(array_file(folder, split, "labels"))
    groups = array_file(folder, split, "groups")
    return Split(images, labels.copy(), read_array(groups) if groups.exists() else None)


def channel_statistics(images: NDArray[np.uint8]) -> tuple[list[float], list[float]]:
    """From histograms: exact, and in constant memory. A constant channel gets a deviation of 1."""
    pixels = images.reshape(-1, images.shape[-1])
    counts = np.zeros((pixels.shape[1], 256))
    for start in range(0, len(pixels), 1 << 20):
        counts += [np.bincount(channel, minlength=256) for channel in pixels[start : start + (1 << 20)].T]
    levels = np.arange(256) / 255
    mean = (counts * levels).sum(axis=1) / len(pixels)
    std = np.sqrt((counts * (levels - mean[:, None]) ** 2).sum(axis=1) / len(pixels))
    return mean.round(6).tolist(), np.where(std < 1e-6, 1.0, std.round(6)).tolist()


class About(BaseModel, frozen=True):
    """`class_counts` has, for each split, a count for each class.

    `test_names` names the test images in their stored order; it is empty where they have no names.
    `test_groups` numbers their groups, such as patients, in the same order; it is empty where there are none.
    With folds, both are of all folds' test images, fold by fold.
    `leaks` pairs a training image with a related test image, by name or as "train #12", in splits that had to stand.
    `val_in_train` and `val_in_test` do the same for a validation image, which comes second.
    `skipped` lists the unreadable files that `skip_unreadable` left out, and `left_out` says why any others are.
    `blank` lists the images that are stored as nearly one colour, `cut` those that lost much to the centre cut, and
    `stacks` the TIFFs of which only the first page was read.
    """

    class_counts: dict[str, list[int]]
    test_names: list[str]
    test_groups: list[int] = []
    leaks: list[tuple[str, str]]
    val_in_train: list[tuple[str, str]] = []
    val_in_test: list[tuple[str, str]] = []
    skipped: list[str]
    left_out: dict[str, str] = {}
    blank: list[str] = []
    cut: list[str] = []
    stacks: list[str] = []


def about_file(folder: Path) -> Path:
    return folder / "about" / "about.json"


def contact_sheet_file(folder: Path) -> Path:
    return folder / "about" / "contact_sheet.png"


def splits_file(folder: Path) -> Path:
    return folder / "about" / "splits.csv"


def read_names(folder: Path) -> dict[str, list[str]]:
    """Each split's images, in their stored order. Formats 1 and 2 have no such list."""
    names: dict[str, list[str]] = {}
    with suppress(FileNotFoundError), splits_file(folder).open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            names.setdefault(row["split"], []).append(row["path"])
    return names


def read_about(folder: Path) -> About:
    with whole(about_file(folder)):
        return About.model_validate_json(about_file(folder).read_bytes())
