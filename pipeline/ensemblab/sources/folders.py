"""A user's image folder: class folders or tables of labels, either directly or inside train/, val/ and test/."""

import os
from dataclasses import replace
from pathlib import Path

from ensemblab.errors import UserError, warn
from ensemblab.sources.columns import ONE_HOT_TABLE, TABLES, NoLabelsError, is_table, require_same_label
from ensemblab.sources.decoding import Photo
from ensemblab.sources.images import find_files, is_image
from ensemblab.sources.layout import Parts, below, class_folders, find_splits, is_unsorted, split_in, wrappers
from ensemblab.sources.listing import some
from ensemblab.sources.names import SPLIT_NAMES, as_text, name_key
from ensemblab.sources.table import read_table

_NO_PICTURES = {*TABLES, ".md", ".json", ".xml", ".yaml", ".yml", ".db", ".ini", ".log", ".dvc"}
_WELL_KNOWN = ("metadata.csv", ONE_HOT_TABLE)  # as Hugging Face and Roboflow name their tables


def read_folder(root: Path) -> list[Photo]:
    files = find_files(root)
    images, tables = list(filter(is_image, files)), list(filter(_may_label, files))
    others = [path for path in files if not is_image(path) and path.suffix.lower() not in _NO_PICTURES]
    if unknown := [_name(root, path) for path in others if path.parent != root]:  # perhaps a whole class of pictures
        warn(f"{root}: these have no known image extension, and are not read: {some(unknown, 3)}")
    if not images:
        raise UserError(f"There are no images in {root}.")
    top = root
    while wrappers(outer := _folders(top, images)) and not _is_split(top, outer, tables):
        top /= wrappers(outer)[0]
    splits = find_splits(top, outer)
    lists = {t: split for t in tables if t.parent in (top, *top.parents) and (split := split_in(t.stem)[0])}
    train = next((top / name for name, split in splits.items() if split == "train"), top)
    folders = _folders(train, _inside(train, images))
    if "train" in lists.values() and len(class_folders(folders)) < 2 and not _table_in(train, folders, tables):
        photos = _read_listed(root, lists, images)  # such as train.txt and test.txt
    else:
        photos = _read_splits(root, top, splits, images, tables)
        if len(lists) > 1:
            warn(f"{root}: {some([table.name for table in lists])} are not read, since the folders name the classes")
    every = {each[:depth] for each in _folders(root, [p.path for p in photos]) for depth in range(1, len(each) + 1)}
    if links := sorted("/".join(folder) for folder in every if root.joinpath(*folder).is_symlink()):
        warn(
            f"{root}: DVC does not look inside links to folders, so it will miss changes in {some(links, 5)}. "
            "Link the files instead, or list them in a CSV"
        )
    return sorted(photos, key=lambda photo: photo.name)


def read_test_folder(root: Path) -> list[Photo]:
    """For evaluation alone: its test split if it has one, where the images need no classes."""
    tests = [path for path in root.iterdir() if path.is_dir() and SPLIT_NAMES.get(path.name.lower()) == "test"]
    files = find_files(root := tests[0] if tests else root)
    images = list(filter(is_image, files))
    if len({path.parent for path in images}) == 1 and not any(path.suffix.lower() in TABLES[:2] for path in files):
        return [Photo(path, _name(root, path), as_text(path.parent.name), "test") for path in images]
    return read_folder(root)


def _may_label(path: Path) -> bool:
    """Neither README.txt does, nor Kaggle's sample_submission.csv."""
    named = path.suffix.lower() != ".txt" or split_in(path.stem)[0] or "label" in path.stem.lower()
    return bool(named) and is_table(path) and "submission" not in path.stem.lower()


def _folders(root: Path, images: list[Path]) -> set[Parts]:
    return {path.parts[len(root.parts) : -1] for path in images}


def _inside(folder: Path, images: list[Path]) -> list[Path]:
    return [path for path in images if path.parts[: len(folder.parts)] == folder.parts]


def _name(root: Path, path: Path) -> str:
    return as_text("/".join(path.parts[len(root.parts) :]))


def _is_split(top: Path, folders: set[Parts], tables: list[Path]) -> bool:
    """Whether the one folder in `top` is more than a wrapper: a lone test/, or what a table in `top` describes."""
    [name] = below(folders)
    split, rest = split_in(name)
    return bool(split and not rest) or any(top / table in tables for table in _WELL_KNOWN)


def _read_splits(root: Path, top: Path, splits: dict[str, str], images: list[Path], tables: list[Path]) -> list[Photo]:
    if splits and (others := sorted({path.parts[len(top.parts)] for path in images} - splits.keys())):
        warn(f"{top}: only {some(splits)} are read, and the images in these are not: {some(others)}")
    if not splits and top != root:  # it could also be the only class
        warn(f"{root} holds only {_name(root, top)}/, so the folders in that are taken for the classes")
    photos: list[Photo] = []
    for name, split in sorted(splits.items(), key=lambda item: item[1] != "train") or [("", "train")]:
        known = set(map(name_key, {photo.label for photo in photos}))
        photos += _read_split(root, top / name, split, _inside(top / name, images), tables, known)
    return photos


def _read_split(
    root: Path, folder: Path, split: str, images: list[Path], tables: list[Path], known: set[str]
) -> list[Photo]:
    """Class folders give the labels where there are any. `known` has the keys of the classes found before."""
    folders = _folders(folder, images)
    wrapped = wrappers(folders, known)
    classes = {name_key(name) for parts in folders for name in parts[len(wrapped) :][:1]}
    if known and wrapped and not classes & known:  # a class that training lacks, with sub-folders
        wrapped = ()
    depth = len(folder.parts) + len(wrapped)
    loose = [_name(root, path) for path in images if len(path.parts) == depth + 1]
    if table := _table_in(folder, folders, tables):
        if loose or not (classes & known if known else len(classes) > 1):
            try:
                return _read_listed(root, {table: split}, images)
            except UserError as error:
                unsorted = some(loose or [_name(root, path) for path in images], 3)
                raise UserError(f"No class folders label {unsorted}, so a table must. But {error}") from error
        if table.name in _WELL_KNOWN:
            warn(f"{table} is not read, since the folders beside it name the classes. To use it, make it the `path`")
    if split == "test" and is_unsorted(folders, known):
        warn(f"{folder} is set aside, since its {len(images):,} images have no labels. `ensemblab predict` labels them")
        return []
    if loose:
        raise UserError(
            f"These images in {root} have no class: {some(loose, 5)}. Put each in a folder named after its class, "
            "move them out, or list the images and their labels in a table."
            + (f" If {some(tables, 3)} does, make that the data set's path." if tables else "")
        )
    return [Photo(path, _name(root, path), as_text(path.parts[depth]), split) for path in images]


def _table_in(folder: Path, folders: set[Parts], tables: list[Path]) -> Path | None:
    """In `folder`, or in the folders that are all it holds: a table of a well-known name, or else the only one."""
    chain = os.path.commonprefix(list(folders))  # noqa: RUF071
    for depth in range(len(chain) + 1):
        here = [table for table in tables if table.parent == folder.joinpath(*chain[:depth])]
        csvs = [table for table in here if table.suffix.lower() in TABLES[:2]]
        if len(found := [table for table in here if table.name in _WELL_KNOWN] or csvs or here) == 1:
            return found[0]
    return None


def _read_listed(root: Path, tables: dict[Path, str], images: list[Path]) -> list[Photo]:
    """`tables` has each one's split."""
    found, photos = {os.path.normpath(path): path for path in images}, []
    for table, split in tables.items():
        try:
            for training in (other for other in tables if split == "test" and tables[other] == "train"):
                require_same_label(table, training)
            listed = read_table(table, split=split)
        except NoLabelsError as error:
            if split != "test":
                raise
            warn(f"the test images are set aside, since they have no labels: {error}")
            continue
        for line, photo in listed.items():
            if not (path := found.pop(os.path.normpath(photo.path), None)):  # DVC would not be watching one outside
                where = f"is not among the images in {table.parent}, or another table lists it too"
                raise UserError(f"{table}, line {line}: {photo.name} {where}.")
            photos.append(replace(photo, path=path, name=_name(root, path)))
    if found:
        unlisted = some([_name(root, path) for path in found.values()], 3)
        warn(f"{some(tables)} does not list these, which are not read: {unlisted}")
    return photos
