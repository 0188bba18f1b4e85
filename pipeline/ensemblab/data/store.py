"""A prepared data set on disk: data/NAME/arrays, the only part of the data that training reads."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ensemblab.errors import UserError

SPLITS = ("train", "val", "test")


class DataInfo(BaseModel, frozen=True):
    """`shape` is (height, width, channels). `mean` and `std` are the training split's, for pixels in [0, 1]."""

    format: Literal[1] = 1
    classes: list[str]
    shape: tuple[int, int, int]
    counts: dict[str, int]
    mean: list[float]
    std: list[float]
    fingerprint: str


@dataclass(frozen=True)
class Split:
    images: NDArray[np.uint8]  # (n, height, width, channels), memory-mapped
    labels: NDArray[np.int64]  # (n,)

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Data:
    """`val` may be empty."""

    info: DataInfo
    train: Split
    val: Split
    test: Split


def array_file(folder: Path, split: str, part: Literal["images", "labels"]) -> Path:
    return folder / "arrays" / f"{split}_{part}.npy"


def read_info(folder: Path) -> DataInfo:
    path = folder / "arrays" / "info.json"
    if not path.is_file():
        raise UserError(f"The data set {folder.name} is not prepared. Run `dvc repro`, or `dvc pull`.")
    return DataInfo.model_validate_json(path.read_bytes())


def read_data(folder: Path) -> Data:
    return Data(read_info(folder), *(_read_split(folder, split) for split in SPLITS))


def create_split(folder: Path, split: str, labels: NDArray[np.int64], shape: tuple[int, int, int]) -> NDArray[np.uint8]:
    """Save a split's labels, and return its memory-mapped images for the caller to fill."""
    (folder / "arrays").mkdir(parents=True, exist_ok=True)
    np.save(array_file(folder, split, "labels"), labels.astype(np.int64))
    return np.lib.format.open_memmap(array_file(folder, split, "images"), "w+", np.uint8, (len(labels), *shape))


def seal(folder: Path, classes: list[str]) -> DataInfo:
    """Describe the three filled splits. info.json comes last: without it a folder is not a data set."""
    splits = {split: _read_split(folder, split) for split in SPLITS}
    digest = hashlib.sha256(repr(classes).encode())
    for path in sorted((folder / "arrays").glob("*.npy")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    _, height, width, channels = splits["train"].images.shape
    mean, std = _channel_statistics(splits["train"].images)
    info = DataInfo(
        classes=classes,
        shape=(height, width, channels),
        counts={name: len(split) for name, split in splits.items()},
        mean=mean,
        std=std,
        fingerprint=digest.hexdigest(),
    )
    (folder / "arrays" / "info.json").write_bytes(info.model_dump_json(indent=1).encode())
    return info


def _read_split(folder: Path, split: str) -> Split:
    # Copy-on-write, because torch will not wrap a read-only array. Nothing writes to it.
    images = np.load(array_file(folder, split, "images"), mmap_mode="c")
    return Split(images, np.load(array_file(folder, split, "labels")))


def _channel_statistics(images: NDArray[np.uint8]) -> tuple[list[float], list[float]]:
    """From histograms: exact, and in constant memory. A constant channel gets a deviation of 1."""
    pixels = images.reshape(-1, images.shape[-1])
    counts = np.zeros((pixels.shape[1], 256))
    for start in range(0, len(pixels), 1 << 20):
        counts += [np.bincount(channel, minlength=256) for channel in pixels[start : start + (1 << 20)].T]
    levels = np.arange(256) / 255
    mean = (counts * levels).sum(axis=1) / len(pixels)
    std = np.sqrt((counts * (levels - mean[:, None]) ** 2).sum(axis=1) / len(pixels))
    return mean.round(6).tolist(), np.where(std < 1e-6, 1.0, std.round(6)).tolist()
