"""The built-in data sets, as torchvision reads them. Addresses and checksums are torchvision's too."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.io.matlab import MatReadError
from torchvision import datasets
from torchvision.datasets import imagenet, mnist

from ensemblab.config.catalog import SOURCES
from ensemblab.data.store import SPLITS
from ensemblab.errors import UserError
from ensemblab.sources.arrays import Stack, list_arrays
from ensemblab.sources.downloads import Download, build_once, cache_folder, fetch
from ensemblab.sources.images import find_images
from ensemblab.sources.listing import Listing
from ensemblab.sources.photos import Photo, list_photos

AIRCRAFT_BANNER = 20  # rows of copyright notice under each photo, which the set's README says to remove
IMAGENET_VAL_IMAGES = 50_000
CARS_FILES = (
    "cars_train",
    "cars_test",
    "cars_test_annos_withlabels.mat",
    "devkit/cars_meta.mat",
    "devkit/cars_train_annos.mat",
)


def list_builtin(source: str, size: int | None) -> Listing:
    """`source` is a key of the catalogue, other than the bundled sample."""
    known = SOURCES[source]
    listing = _READERS[source](cache_folder(), size or known.size)
    _require_count(f"{known.label}'s training set", int((listing.splits == "train").sum()), known.train_images)
    return listing


def _require_count(what: str, found: int, published: int) -> None:
    """torchvision takes any folder for the whole set, also one that somebody's own unpacking left half full."""
    if found != published:
        raise UserError(
            f"{what} has {published:,} images, and the copy in {cache_folder()} has {found:,}. "
            "Complete that copy, or delete it and run the same command again."
        )


@contextmanager
def _reading(*places: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, FileNotFoundError, ValueError, LookupError, AssertionError, MatReadError) as error:
        cause = str(error).partition(". You can use")[0] or type(error).__name__
        raise UserError(
            f"The cached copy is incomplete or damaged ({cause}). "
            f"Delete or replace {' and '.join(map(str, places))}, and run the same command again."
        ) from error


def _from_arrays(classes: list[str], splits: Mapping[str, tuple[Any, Any]], size: int) -> Listing:
    stacks = {split: Stack(np.asarray(labels, np.int64), images.__iter__) for split, (images, labels) in splits.items()}
    _, height, width, *channels = splits["train"][0].shape
    return list_arrays(classes, stacks, (height, width, *(channels or [1])), size)


def _from_files(sets: Mapping[str, Any], size: int, banner: int = 0) -> Listing:
    """`sets` are torchvision's, made with `loader=Path` so that an item is a path and a label."""
    classes = list(sets["train"].classes)
    photos = [
        Photo(path, path.name, classes[label], split)
        for split, items in sets.items()
        for path, label in map(items.__getitem__, range(len(items)))
    ]
    return list_photos(photos, size, classes, banner)


def _fashion_mnist(root: Path, size: int) -> Listing:
    # The files are read directly, since the class would first unpickle any processed/*.pt beside them.
    kind, raw = datasets.FashionMNIST, root / "FashionMNIST" / "raw"
    fetch([Download(kind.mirrors[0] + name, raw / name, md5, Path(name).stem) for name, md5 in kind.resources])
    with _reading(raw):
        splits = {
            split: (
                mnist.read_image_file(raw / f"{prefix}-images-idx3-ubyte").numpy(),
                mnist.read_label_file(raw / f"{prefix}-labels-idx1-ubyte").numpy(),
            )
            for split, prefix in (("train", "train"), ("test", "t10k"))
        }
    return _from_arrays(list(kind.classes), splits, size)


def _cifar(kind: Any, root: Path, size: int) -> Listing:
    fetch([Download(kind.url, root / kind.filename, kind.tgz_md5, kind.base_folder)])
    with _reading(root / kind.base_folder):  # torchvision checks each pickle's MD5 before it loads it
        train, test = kind(root, train=True), kind(root, train=False)
    return _from_arrays(train.classes, {"train": (train.data, train.targets), "test": (test.data, test.targets)}, size)


def _svhn(root: Path, size: int) -> Listing:
    splits = {}
    for split in ("train", "test"):
        url, name, md5 = datasets.SVHN.split_list[split]
        splits[split] = Download(url, root / name, md5)
    fetch(list(splits.values()))
    arrays = {}
    for split, download in splits.items():
        with _reading(download.file):
            digits = datasets.SVHN(root, split)
        arrays[split] = (digits.data.transpose(0, 2, 3, 1), digits.labels)
    return _from_arrays(list("0123456789"), arrays, size)


def _dtd(root: Path, size: int) -> Listing:
    kind = datasets.DTD
    archive = Download(kind._URL, root / "dtd" / Path(kind._URL).name, kind._MD5, "dtd")
    fetch([archive])
    with _reading(archive.product):
        return _from_files({split: kind(root, split, partition=1, loader=Path) for split in SPLITS}, size)


def _aircraft(root: Path, size: int) -> Listing:
    kind = datasets.FGVCAircraft
    archive = Download(kind._URL, root / Path(kind._URL).name, None, "fgvc-aircraft-2013b")
    fetch([archive])
    with _reading(archive.product):
        return _from_files({split: kind(root, split, loader=Path) for split in SPLITS}, size, AIRCRAFT_BANNER)


def _flowers(root: Path, size: int) -> Listing:
    kind, folder = datasets.Flowers102, root / "flowers-102"
    fetch(
        [
            Download(kind._download_url_prefix + name, folder / name, md5, "jpg" if part == "image" else None)
            for part, (name, md5) in kind._file_dict.items()
        ]
    )
    with _reading(folder):
        return _from_files({split: kind(root, split, loader=Path) for split in SPLITS}, size)


def _cars(root: Path, size: int) -> Listing:
    folder = root / "stanford_cars"
    if lacking := [folder / name for name in CARS_FILES if not (folder / name).exists()]:
        raise UserError(
            "Stanford Cars has no download any more. Find a copy in its original layout (cars_train.tgz, "
            "cars_test.tgz, car_devkit.tgz and the test labels), and unpack it so that these exist:"
            + "".join(f"\n  {path}" for path in lacking)
        )
    with _reading(folder):
        sets = {split: datasets.StanfordCars(root, split, loader=Path) for split in ("train", "test")}
        return _from_files(sets, size)


def _imagenet(root: Path, size: int) -> Listing:
    """Its val split is the test split, since the labels of its own were never published."""
    folder = root / "imagenet"
    archives = {part: folder / name for part, (name, _) in imagenet.ARCHIVE_META.items()}
    lacking = [
        f"\n  {archive}" + (f" (or {folder / part}, with a folder for each synset)" if part != "devkit" else "")
        for part, archive in archives.items()
        if not archive.exists() and (part == "devkit" or not (folder / part).exists())
    ]
    if lacking:
        raise UserError(f"ImageNet has no open download. Get these from https://image-net.org:{''.join(lacking)}")
    # torchvision's class would unpickle whatever meta.bin it found. This one is made anew from the checked devkit.
    with _reading(archives["devkit"]), TemporaryDirectory() as scratch:
        imagenet.parse_devkit_archive(scratch, archives["devkit"])
        lemmas, val_synsets = imagenet.load_meta_file(scratch)
    with _reading(archives["train"]):
        build_once(folder / "train", lambda scratch: imagenet.parse_train_archive(scratch, archives["train"]))
    with _reading(archives["val"]):
        build_once(folder / "val", lambda scratch: imagenet.parse_val_archive(scratch, archives["val"], val_synsets))
    uses = Counter(words[0] for words in lemmas.values())  # there are two cranes and two maillots
    names = {synset: f"{word} ({synset})" if uses[word] > 1 else word for synset, (word, *_) in sorted(lemmas.items())}
    with _reading(folder / "train", folder / "val"):
        photos = [
            Photo(path, path.name, name, split)
            for split, part in (("train", "train"), ("test", "val"))
            for synset, name in names.items()
            for path in find_images(folder / part / synset)
        ]
    _require_count("ImageNet's val set", sum(photo.split == "test" for photo in photos), IMAGENET_VAL_IMAGES)
    return list_photos(photos, size, list(names.values()))


_READERS: dict[str, Callable[[Path, int], Listing]] = {
    "fashion-mnist": _fashion_mnist,
    "cifar10": partial(_cifar, datasets.CIFAR10),
    "cifar100": partial(_cifar, datasets.CIFAR100),
    "svhn": _svhn,
    "dtd": _dtd,
    "aircraft": _aircraft,
    "flowers102": _flowers,
    "cars": _cars,
    "imagenet": _imagenet,
}
