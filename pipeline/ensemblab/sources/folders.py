"""A user's image folder: class folders or a CSV of labels, either directly or inside train/, val/ and test/."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from ensemblab.errors import UserError, warn
from ensemblab.sources.columns import ONE_HOT_TABLE
from ensemblab.sources.images import find_files, is_image
from ensemblab.sources.layout import Parts, below, find_splits, split_in, wrappers
from ensemblab.sources.listing import some
from ensemblab.sources.photos import SPLIT_NAMES, Photo, as_text
from ensemblab.sources.table import is_table, read_table

_NO_PICTURES = {".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".db", ".ini", ".log", ".dvc"}
_TABLES = ("metadata.csv", ONE_HOT_TABLE)  # as Hugging Face and Roboflow name theirs


def read_folder(root: Path) -> list[Photo]:
    files = find_files(root)
    images, tables = list(filter(is_image, files)), list(filter(is_table, files))
    _warn_of_other_files(root, [path for path in files if not is_image(path)])
    if not images:
        raise UserError(f"There are no images in {root}.")
    top = root
    while wrappers(outer := _folders(top, images)) and not _is_split(top, outer, tables):
        top /= wrappers(outer)[0]
    splits = find_splits(top, outer)
    if splits and (others := sorted({path.parts[len(top.parts)] for path in images} - splits.keys())):
        warn(f"{top}: only {some(splits)} are read, and the images in these are not: {some(others)}")
    if not splits and top != root:  # it could also be the only class
        warn(f"{root} holds only {_name(root, top)}/, so the folders in that are taken for the classes")
    photos: list[Photo] = []
    for name, split in sorted(splits.items(), key=lambda item: item[1] != "train") or [("", "train")]:
        inside = [path for path in images if not name or path.parts[len(top.parts)] == name]
        photos += _read_split(root, top / name, split, inside, tables, {photo.label for photo in photos})
    _require_whole_groups(root, photos)
    _warn_of_links(root, _folders(root, [photo.path for photo in photos]))
    return sorted(photos, key=lambda photo: photo.name)


def read_test_folder(root: Path) -> list[Photo]:
    """For evaluation alone: its test split if it has one, where the images need no classes."""
    tests = [path for path in root.iterdir() if path.is_dir() and SPLIT_NAMES.get(path.name.lower()) == "test"]
    files = find_files(root := tests[0] if tests else root)
    images = list(filter(is_image, files))
    if len({path.parent for path in images}) == 1 and not any(map(is_table, files)):
        return [Photo(path, _name(root, path), as_text(path.parent.name), "test") for path in images]
    return read_folder(root)


def _folders(root: Path, images: list[Path]) -> set[Parts]:
    return {path.parts[len(root.parts) : -1] for path in images}


def _is_split(top: Path, folders: set[Parts], tables: list[Path]) -> bool:
    """Whether the one folder in `top` is more than a wrapper: a lone test/, or what a table in `top` describes."""
    [name] = below(folders)
    split, rest = split_in(name)
    return bool(split and not rest) or any(top / table in tables for table in _TABLES)


def _read_split(
    root: Path, folder: Path, split: str, images: list[Path], tables: list[Path], known: set[str]
) -> list[Photo]:
    """Class folders give the labels where there are any. `known` are the classes of the splits read before."""
    folders = _folders(folder, images)
    wrapped = wrappers(folders, known)
    classes = {as_text(name) for parts in folders for name in parts[len(wrapped) :][:1]}
    if known and wrapped and not classes & known:  # a class that training lacks, with sub-folders
        wrapped = ()
    loose = [path for path in images if len(path.parts) == len(folder.parts) + len(wrapped) + 1]
    if table := _table_in(folder, folders, tables):
        if loose or not (classes & known if known else len(classes) > 1):
            try:
                return _read_listed(root, table, split, images)
            except UserError as error:
                unsorted = some([_name(root, path) for path in loose or images], 3)
                raise UserError(f"No class folders label {unsorted}, so a CSV must. But {error}") from error
        if table.name in _TABLES:
            warn(f"{table} is not read, since the folders beside it name the classes. To use it, make it the `path`")
    if loose:
        raise UserError(
            f"These images in {root} have no class: {some([_name(root, path) for path in loose], 5)}. Put each in a "
            "folder named after its class, move them out, or list the images and their labels in a CSV."
            + (f" If {some(tables, 3)} does, make that the data set's path." if tables else "")
        )
    depth = len(folder.parts) + len(wrapped)
    return [Photo(path, _name(root, path), as_text(path.parts[depth]), split) for path in images]


def _table_in(folder: Path, folders: set[Parts], tables: list[Path]) -> Path | None:
    """In `folder`, or in the folders that are all it holds: a table of a well-known name, or else the only one."""
    chain = os.path.commonprefix(list(folders))  # noqa: RUF071
    for depth in range(len(chain) + 1):
        here = [table for table in tables if table.parent == folder.joinpath(*chain[:depth])]
        if len(found := [table for table in here if table.name in _TABLES] or here) == 1:
            return found[0]
    return None


def _read_listed(root: Path, table: Path, split: str, images: list[Path]) -> list[Photo]:
    found = {os.path.normpath(path): path for path in images}
    photos = []
    for line, photo in read_table(table, split=split).items():
        if not (path := found.pop(os.path.normpath(photo.path), None)):  # DVC would not be watching it
            raise UserError(f"{table}, line {line}: {photo.name} is not among the images in {table.parent}.")
        photos.append(replace(photo, path=path, name=_name(root, path)))
    if found:
        warn(f"{table} does not list these, which are not read: {some([_name(root, p) for p in found.values()], 3)}")
    return photos


def _name(root: Path, path: Path) -> str:
    return as_text("/".join(path.parts[len(root.parts) :]))


def _require_whole_groups(root: Path, photos: list[Photo]) -> None:
    splits = defaultdict(set)
    for photo in photos:
        splits[photo.group].add(photo.split)
    if parted := [f"`{group}`" for group, among in splits.items() if group and len(among) > 1]:
        raise UserError(f"In {root}, these groups are in more than one split: {some(parted)}. Keep each in one.")


def _warn_of_links(root: Path, folders: set[Parts]) -> None:
    every = {folder[:depth] for folder in folders for depth in range(1, len(folder) + 1)}
    if links := sorted("/".join(folder) for folder in every if root.joinpath(*folder).is_symlink()):
        warn(
            f"{root}: DVC does not look inside links to folders, so it will miss changes in {some(links, 5)}. "
            "Link the files instead, or list them in a CSV"
        )


def _warn_of_other_files(root: Path, files: list[Path]) -> None:
    """They may be pictures in a format that is not read, and perhaps a whole class of them."""
    inside = [path for path in files if path.parent != root and path.suffix.lower() not in _NO_PICTURES]
    if others := [str(path.relative_to(root)) for path in inside]:
        warn(f"{root}: these have no known image extension, and are not read: {some(others, 3)}")
