"""The built-in data sets, as torchvision reads them. Addresses, checksums and the cache's layout are its own too."""

import gzip
import socket
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from scipy.io.matlab import MatReadError
from torchvision import datasets
from torchvision.datasets import imagenet, mnist
from torchvision.datasets.utils import check_integrity, download_url

from ensemblab.config.catalog import SOURCES
from ensemblab.data.store import SPLITS
from ensemblab.errors import UserError
from ensemblab.sources.cache import ARCHIVE, build_once, cache_folder, unpack
from ensemblab.sources.decoding import Photo, Stack, list_arrays, list_photos
from ensemblab.sources.images import find_images
from ensemblab.sources.listing import Listing

AIRCRAFT_BANNER = 20  # rows of copyright notice under each photo, which the set's README says to remove
IMAGENET_VAL_IMAGES = 50_000
SILENCE_SECONDS = 60


class Download(NamedTuple):
    """`file` is its place in the cache, and `product` what it unpacks to there: itself, if it is no archive."""

    url: str
    file: Path
    md5: str | None
    product: Path


def list_builtin(source: str, size: int | None) -> Listing:
    """`source` is a key of the catalogue, other than the bundled sample."""
    known, (name, read) = SOURCES[source], _READERS[source]
    try:
        listing = read(cache_folder() / name, size or known.size)
    except (RuntimeError, FileNotFoundError, ValueError, LookupError, AssertionError, MatReadError) as error:
        cause = str(error).partition(". You can use")[0] or type(error).__name__
        raise UserError(f"The cached copy is damaged ({cause}). Delete or replace {cache_folder() / name}.") from error
    _require_count(f"{known.label}'s training set", int((listing.splits == "train").sum()), known.train_images)
    return listing


def _require_count(what: str, found: int, published: int) -> None:
    """torchvision takes any folder for the whole set, also one that somebody's own unpacking left half full."""
    if found != published:
        raise UserError(
            f"{what} has {published:,} images, and the copy in {cache_folder()} has {found:,}. "
            "Complete that copy, or delete it and run the same command again."
        )


def fetch(*downloads: Download) -> None:
    """Put every download's product in its place, from a file that the user put there or else from the network."""
    try:
        for download in downloads:
            build_once(download.product, partial(_obtain, download))
    except ConnectionError as error:
        lacking = [f"{url}\n    to {file}" for url, file, _, made in downloads if not (made.exists() or file.exists())]
        raise UserError("\n  ".join([f"{error}. Run the same command again, or fetch these:", *lacking])) from error


def _obtain(download: Download, scratch: Path) -> None:
    (url, file, md5, product), before = download, socket.getdefaulttimeout()
    if not (supplied := file.exists()):
        socket.setdefaulttimeout(SILENCE_SECONDS)  # torchvision sets none, and would wait for ever
        try:
            download_url(url, scratch, file.name, md5)
        except (OSError, HTTPException, RuntimeError) as error:
            raise ConnectionError(f"Could not download {file.name}: {error}") from error
        finally:
            socket.setdefaulttimeout(before)
        if file == product:
            return
        file = (scratch / file.name).rename(file) if md5 else scratch / file.name  # a whole one outlives a full disk
    elif not check_integrity(file, md5):
        raise UserError(f"{file} is cut short or is another file: its MD5 should be {md5}. Replace it with {url}")
    if ARCHIVE.search(file.name):
        unpack(file, scratch)
    else:
        (scratch / product.name).write_bytes(gzip.decompress(file.read_bytes()))
    if not supplied:
        file.unlink()


def _require_supplied(lacking: list[object], how: str) -> None:
    if lacking:
        raise UserError("\n  ".join([how, *map(str, lacking)]))


def _from_arrays(classes: list[str], splits: Mapping[str, tuple[Any, Any]], size: int) -> Listing:
    stacks = {split: Stack(np.asarray(labels, np.int64), images.__iter__) for split, (images, labels) in splits.items()}
    _, height, width, *channels = splits["train"][0].shape
    return list_arrays(classes, stacks, (height, width, *(channels or [1])), size)


def _from_files(kind: Any, folder: Path, size: int, splits: tuple[str, ...] = SPLITS, banner: int = 0) -> Listing:
    sets = {split: kind(folder.parent, split, loader=Path) for split in splits}  # an item is a path and a label
    classes = list(sets["train"].classes)
    photos = [Photo(path, path.name, classes[label], split) for split in splits for path, label in sets[split]]
    return list_photos(photos, size, classes, banner)


def _fashion_mnist(raw: Path, size: int) -> Listing:
    """The files are read directly, since the class would first unpickle any processed/*.pt beside them."""
    kind, splits = datasets.FashionMNIST, {}
    fetch(*(Download(kind.mirrors[0] + name, raw / name, md5, raw / Path(name).stem) for name, md5 in kind.resources))
    for split, prefix in (("train", "train"), ("test", "t10k")):
        images = mnist.read_image_file(raw / f"{prefix}-images-idx3-ubyte")
        splits[split] = images.numpy(), mnist.read_label_file(raw / f"{prefix}-labels-idx1-ubyte").numpy()
    return _from_arrays(list(kind.classes), splits, size)


def _cifar(kind: Any, folder: Path, size: int) -> Listing:
    fetch(Download(kind.url, folder.with_name(kind.filename), kind.tgz_md5, folder))
    train, test = kind(folder.parent), kind(folder.parent, train=False)  # it checks each pickle's MD5 before loading
    return _from_arrays(train.classes, {"train": (train.data, train.targets), "test": (test.data, test.targets)}, size)


def _svhn(pattern: Path, size: int) -> Listing:
    root, files = pattern.parent, {split: datasets.SVHN.split_list[split] for split in ("train", "test")}
    fetch(*(Download(url, root / name, md5, root / name) for url, name, md5 in files.values()))
    sets = [datasets.SVHN(root, split) for split in files]
    return _from_arrays(list("0123456789"), {s.split: (s.data.transpose(0, 2, 3, 1), s.labels) for s in sets}, size)


def _dtd(folder: Path, size: int) -> Listing:
    kind = datasets.DTD
    fetch(Download(kind._URL, folder / Path(kind._URL).name, kind._MD5, folder / "dtd"))
    return _from_files(kind, folder, size)  # its first partition


def _aircraft(folder: Path, size: int) -> Listing:
    kind = datasets.FGVCAircraft
    fetch(Download(kind._URL, folder.with_name(Path(kind._URL).name), None, folder))
    return _from_files(kind, folder, size, banner=AIRCRAFT_BANNER)


def _flowers(folder: Path, size: int) -> Listing:
    kind = datasets.Flowers102
    files = {"jpg" if part == "image" else name: (name, md5) for part, (name, md5) in kind._file_dict.items()}
    fetch(*(Download(kind._download_url_prefix + n, folder / n, md5, folder / to) for to, (n, md5) in files.items()))
    return _from_files(kind, folder, size)


def _cars(folder: Path, size: int) -> Listing:
    labels = ("cars_test_annos_withlabels.mat", "devkit/cars_meta.mat", "devkit/cars_train_annos.mat")
    _require_supplied(
        [folder / name for name in ("cars_train", "cars_test", *labels) if not (folder / name).exists()],
        "Stanford Cars has no download any more. Find a copy in its original layout (cars_train.tgz, "
        "cars_test.tgz, car_devkit.tgz and the test labels), and unpack it so that these exist:",
    )
    return _from_files(datasets.StanfordCars, folder, size, ("train", "test"))


def _imagenet(folder: Path, size: int) -> Listing:
    """Its val split is the test split, since the labels of its own were never published."""
    archives = {part: folder / name for part, (name, _) in imagenet.ARCHIVE_META.items()}
    _require_supplied(
        [archive for part, archive in archives.items() if not archive.exists() and not (folder / part).exists()],
        "Get these from https://image-net.org. A train/ or val/ with a folder for each synset can replace its archive:",
    )
    with TemporaryDirectory() as scratch:  # torchvision's class would unpickle whatever meta.bin it found
        imagenet.parse_devkit_archive(scratch, archives["devkit"])
        lemmas, val_synsets = imagenet.load_meta_file(scratch)
    build_once(folder / "train", lambda scratch: imagenet.parse_train_archive(scratch, archives["train"]))
    build_once(folder / "val", lambda scratch: imagenet.parse_val_archive(scratch, archives["val"], val_synsets))
    uses = Counter(words[0] for words in lemmas.values())  # there are two cranes and two maillots
    names = {synset: f"{word} ({synset})" if uses[word] > 1 else word for synset, (word, *_) in sorted(lemmas.items())}
    photos = [
        Photo(path, path.name, name, split)
        for split, part in (("train", "train"), ("test", "val"))
        for synset, name in names.items()
        for path in find_images(folder / part / synset)
    ]
    _require_count("ImageNet's val set", sum(photo.split == "test" for photo in photos), IMAGENET_VAL_IMAGES)
    return list_photos(photos, size, list(names.values()))


_READERS: dict[str, tuple[str, Callable[[Path, int], Listing]]] = {  # with each one's place in the cache
    "fashion-mnist": ("FashionMNIST/raw", _fashion_mnist),
    "cifar10": (datasets.CIFAR10.base_folder, partial(_cifar, datasets.CIFAR10)),
    "cifar100": (datasets.CIFAR100.base_folder, partial(_cifar, datasets.CIFAR100)),
    "svhn": ("*_32x32.mat", _svhn),
    "dtd": ("dtd", _dtd),
    "aircraft": ("fgvc-aircraft-2013b", _aircraft),
    "flowers102": ("flowers-102", _flowers),
    "cars": ("stanford_cars", _cars),
    "imagenet": ("imagenet", _imagenet),
}
