"""A user's .npz. Its headers are checked before any array is read, and nothing in it is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from ensemblab.config.settings import Fit
from ensemblab.data.store import SPLITS
from ensemblab.errors import UserError, warn
from ensemblab.sources.decoding import Stack, list_arrays
from ensemblab.sources.images import MAX_PIXELS
from ensemblab.sources.listing import Listing, Pixels, Shape, some
from ensemblab.sources.names import one_spelling

MAX_IMAGES = 20_000_000
MAX_IMAGE_BYTES = 256 * 10**9  # of one array of images, which is read a piece at a time
MAX_WHOLE_BYTES = 2 * 10**9  # of an array that has to be read whole
KEYS = [*(f"{split}_{part}" for split in SPLITS for part in ("images", "labels")), "classes"]
NAME_KEYS = ("classes", "classnames", "classlabels", "labelnames", "targetnames", "categories")  # case and _ aside


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


def list_npz(path: Path, size: int | None, fit: Fit = "crop", evaluation_only: bool = False) -> Listing:
    with _archive(path) as archive:
        present = archive.files
        named = [key for known in NAME_KEYS for key in sorted(present) if key.lower().replace("_", "") == known][:1]
        headers = _headers(archive, present, named, evaluation_only)
        splits = [split for split in SPLITS if f"{split}_images" in headers]
        shapes = {split: _image_shape(f"{split}_images", headers[f"{split}_images"]) for split in splits}
        if len(set(shapes.values())) > 1:
            raise UserError(f"the splits' images differ in shape: {some([f'{k} {v}' for k, v in shapes.items()])}.")
        values = {split: _labels(archive, split, headers) for split in splits}
        names = _text(archive[named[0]]).reshape(-1).tolist() if named else None
        if names is not None and (len(headers[named[0]].shape) != 1 or len(set(names)) < len(names)):
            raise UserError(f"{named[0]} should be a flat list of names, each one different.")
        classes, labels = _number(values, names)
    if unread := [key for key in present if key not in headers]:
        warn(f"{path}: these arrays are not read: {some(unread)}. Class names go in one called `classes`")
    stacks = {split: Stack(labels[split], partial(_stream, path, f"{split}_images")) for split in splits}
    return list_arrays(classes, stacks, shapes[splits[0]], size, fit)


@contextmanager
def _archive(path: Path) -> Iterator[Any]:
    try:
        with NpzFile(path.open("rb"), own_fid=True) as archive:
            yield archive
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise UserError(f"{path} is damaged, or was not saved by numpy.savez: {error}") from error


def _read_header(file: IO[bytes]) -> Header:
    return Header(*(read_array_header_1_0 if read_magic(file) == (1, 0) else read_array_header_2_0)(file))


def _headers(archive: Any, present: list[str], named: list[str], evaluation_only: bool) -> dict[str, Header]:
    needed = {key.split("_")[0] for key in present if key in KEYS[:-1]}
    needed = (needed or {"test"}) if evaluation_only else {"train", *needed}
    optional = ["test_labels"] * (evaluation_only and needed == {"test"})
    if missing := [key for key in KEYS if key.split("_")[0] in needed and key not in (*present, *optional)]:
        raise UserError(f"it lacks {some(missing)}. Its arrays are: {some(present) or 'none'}.")
    # Passing over `valid_images` or `x_test` would put a random split in the place of the user's own.
    for split in ("val", "test"):
        if split not in needed and (stray := [key for key in present if split in key.lower()]):
            raise UserError(f"it has {some(stray)}. Name that split's arrays {split}_images and {split}_labels.")
    headers = {}
    for key in (key for key in (*KEYS[:-1], *named) if key in present):
        with archive.zip.open(f"{key}.npy") as file:
            header = headers[key] = _read_header(file)
        if header.dtype.hasobject:
            raise UserError(
                f"{key} is an array of Python objects, which only unpickling could read. Save images as one uint8 "
                "array (or, if their sizes differ, as files in folders), and names with .astype(str)."
            )
        limit = MAX_IMAGE_BYTES if key.endswith("images") and not header.fortran_order else MAX_WHOLE_BYTES
        if math.prod(header.shape) * header.dtype.itemsize > limit or math.prod(header.shape[:1]) > MAX_IMAGES:
            raise UserError(
                f"{key}, of shape {header.shape}, is over the limit of {limit // 10**9} GB and {MAX_IMAGES:,} rows."
            )
    return headers


def _image_shape(key: str, header: Header) -> Shape:
    if header.dtype != np.uint8:
        raise UserError(
            f"{key} is {header.dtype}, whose range could be anything. Scale it to 0-255 and save it as uint8: "
            "for floats from 0 to 1, (images * 255).round().astype('uint8')."
        )
    match header.shape:
        case (_, height, width) | (_, height, width, 1 | 3) if min(height, width) > 3:
            if height * width > MAX_PIXELS:
                raise UserError(f"the images in {key} are larger than the limit of {MAX_PIXELS:,} pixels.")
            return height, width, math.prod(header.shape[3:])
        case (_, 1 | 3, _, _):
            hint = " Its channels seem to come first: save images.transpose(0, 2, 3, 1)."
        case (_, _, _, 4):
            hint = " If the fourth channel is alpha, save images[..., :3]."
        case _:
            hint = ""
    raise UserError(
        f"{key} has the shape {header.shape}. It should be (n, height, width) or (n, height, width, 1 or 3), "
        f"with sides of at least 4.{hint}"
    )


def _labels(archive: Any, split: str, headers: dict[str, Header]) -> NDArray[Any]:
    """A split's labels, as (n,) integers or text."""
    key, count = f"{split}_labels", headers[f"{split}_images"].shape[0]
    if key not in headers:
        return np.full(count, "unlabelled")
    shape = headers[key].shape
    if shape[:1] != (count,):
        raise UserError(f"{split}_images has {count:,} images, but {key} has the shape {shape}.")
    if shape[1:] not in ((), (1,)):
        raise UserError(
            f"{key} has the shape {shape}, and an image can have only one label: multi-label data is not supported. "
            "If the rows are one-hot, save labels.argmax(1)."
        )
    values = archive[key].reshape(count)
    if values.dtype.kind in "SU":
        return _text(values)
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all() or (values % 1).any():
        raise UserError(f"{key} should hold whole numbers or class names, and its {values.dtype} values are neither.")
    return np.asarray(values, np.int64)


def _text(values: NDArray[Any]) -> NDArray[np.str_]:
    return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)


def _number(values: dict[str, NDArray[Any]], names: list[str] | None) -> tuple[list[str], dict[str, NDArray[np.int64]]]:
    """The class names, and each split's labels as positions among them."""
    if len({labels.dtype.kind for labels in values.values() if len(labels)}) > 1:
        raise UserError("some splits' labels are numbers and others' are text.")
    used = np.unique(np.concatenate([labels for labels in values.values() if len(labels)] or list(values.values())))
    if used.dtype.kind == "i" and len(used) and used[0] < 0:
        raise UserError(f"it has the label {used[0]}. Take unlabelled images out, and count classes from 0.")
    if names is None:
        spelling = one_spelling(np.concatenate(list(values.values())).tolist() if used.dtype.kind == "U" else ())
        spelt = [spelling.get(name, name) for name in map(str, used)]
        numbers = {name: number for number, name in enumerate(dict.fromkeys(spelt))}
        names, positions = list(numbers), np.array([numbers[name] for name in spelt])
    elif used.dtype.kind == "U":
        if unknown := sorted(set(used.tolist()) - set(names)):
            raise UserError(f"these labels are not in classes: {some(unknown)}.")
        positions = np.array([names.index(name) for name in used])
    elif len(used) == len(names):  # one name for each label, in order, wherever the labels start
        positions = np.arange(len(used))
    elif len(used) and (used[0] != 0 or used[-1] >= len(names)):
        raise UserError(
            f"classes has {len(names)} names for {len(used)} different labels from {used[0]} to {used[-1]}, so it is "
            "unclear which is whose. Give one name for each label, or count the labels from 0."
        )
    else:
        positions = used
    return names, {split: positions[np.searchsorted(used, labels)].astype(np.int64) for split, labels in values.items()}


def _stream(path: Path, key: str) -> Iterator[Pixels]:
    with _archive(path) as archive, archive.zip.open(f"{key}.npy") as file:
        (count, *shape), fortran_order, _ = _read_header(file)
        if fortran_order:  # every image is spread over the whole file
            yield from archive[key]
        else:
            yield from (np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape) for _ in range(count))
