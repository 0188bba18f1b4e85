"""A user's image folder: a folder for each class, either directly or inside train/, val/ and test/."""

import re
from collections import Counter
from pathlib import Path

from ensemblab.errors import UserError, warn
from ensemblab.sources.images import find_files, is_image
from ensemblab.sources.listing import some
from ensemblab.sources.photos import SPLIT_NAMES, Photo, as_text

_NO_PICTURES = {".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".db", ".ini", ".log", ".dvc"}


def read_folder(root: Path) -> list[Photo]:
    files = find_files(root)
    found = {path: path.parts[len(root.parts) :] for path in files if is_image(path)}
    _warn_of_other_files(root, [path for path in files if path not in found])
    if not found:
        raise UserError(f"There are no images in {root}.")
    nested = {parts[0] for parts in found.values() if len(parts) > 2}
    entries = sorted({parts[0] for parts in found.values()})
    # Beside bus/ and car/, a train/ without sub-folders is a class.
    is_class = (
        not nested and [name.lower() for name in entries if name.lower() in SPLIT_NAMES] == ["train"] and entries[1:]
    )
    splits = {} if is_class else _split_folders(root, entries)
    if not splits:
        _refuse_renamed_splits(root, {parts[:2] for parts in found.values() if len(parts) > 2})
    depth = 1 if splits else 0  # of the class folders
    found = {path: parts for path, parts in found.items() if not splits or parts[0] in splits}
    if loose := ["/".join(parts) for parts in found.values() if len(parts) == depth + 1]:
        raise UserError(
            f"These images in {root} have no class: {some(loose, 5)}. Put each in a folder named after its class, "
            "move them out, or list the images and their labels in a CSV."
        )
    _warn_of_links(root, {parts[:-1] for parts in found.values()})
    photos = [
        Photo(path, as_text("/".join(parts)), as_text(parts[depth]), splits.get(parts[0], "train"))
        for path, parts in found.items()
    ]
    return sorted(photos, key=lambda photo: photo.name)


def _split_folders(root: Path, entries: list[str]) -> dict[str, str]:
    """The split of each of `entries` that is named after one; nothing for a plain folder of classes."""
    splits = {name: SPLIT_NAMES[name.lower()] for name in entries if name.lower() in SPLIT_NAMES}
    if splits and "train" not in splits.values():
        raise UserError(f"{root} has {some([f'{name}/' for name in splits])} but no train/ with images in it.")
    if len(set(splits.values())) < len(splits):
        raise UserError(f"{root} has two folders for one split, among {some(splits)}. Merge them, or move one out.")
    if splits and (others := [name for name in entries if name not in splits]):
        warn(f"{root}: only {some(splits)} are read, and the images in these are not: {some(others)}")
    return splits


def _warn_of_links(root: Path, folders: set[tuple[str, ...]]) -> None:
    every = {folder[:depth] for folder in folders for depth in range(1, len(folder) + 1)}
    if links := sorted("/".join(folder) for folder in every if root.joinpath(*folder).is_symlink()):
        warn(
            f"{root}: DVC does not look inside links to folders, so it will miss changes in {some(links, 5)}. "
            "Link the files instead, or list them in a CSV"
        )


def _refuse_renamed_splits(root: Path, folders: set[tuple[str, ...]]) -> None:
    """Read as classes, training_set/ and test_set/ would teach a network to tell the two apart."""
    named = [folder for folder in folders if SPLIT_NAMES.keys() & re.findall("[a-z]+", _spaced(folder[0]))]
    if any(count > 1 for count in Counter(inner for _, inner in named).values()):
        outer = sorted({f"{outer}/" for outer, _ in named})
        raise UserError(f"In {root}, {some(outer)} look like splits, not classes. Name them train/, val/ and test/.")


def _spaced(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _warn_of_other_files(root: Path, files: list[Path]) -> None:
    """They may be pictures in a format that is not read, and perhaps a whole class of them."""
    inside = [path for path in files if path.parent != root and path.suffix.lower() not in _NO_PICTURES]
    if others := [str(path.relative_to(root)) for path in inside]:
        warn(f"{root}: these have no known image extension, and are not read: {some(others, 3)}")
