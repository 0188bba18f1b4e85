"""A user's image folder: which of its folders are splits, classes or mere wrappers, and which tables label it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from ensemblab.errors import UserError, warn
from ensemblab.sources.columns import ONE_HOT_TABLE, TABLES, NoLabelsError, is_table, require_same_label
from ensemblab.sources.decoding import Photo
from ensemblab.sources.images import find_files, is_image
from ensemblab.sources.listing import some
from ensemblab.sources.names import SPLIT_NAMES, as_text, name_key
from ensemblab.sources.table import read_table

_NO_PICTURES = {*TABLES, ".md", ".json", ".xml", ".yaml", ".yml", ".db", ".ini", ".log", ".dvc"}
_WELL_KNOWN = ("metadata.csv", ONE_HOT_TABLE)  # as Hugging Face and Roboflow name their tables
Parts = tuple[str, ...]  # the folders from some root down to an image
_FILLER = {"set", "sets", "data", "dataset", "split", "image", "images", "img", "imgs", "photos", "files", "folder"}
_UNSORTED = {*_FILLER, "unknown", "unlabeled", "unlabelled", "unsorted"}
_JOINED = re.compile(f"({'|'.join(SPLIT_NAMES)})({'|'.join(sorted(_FILLER))})")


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


def split_in(name: str) -> tuple[str | None, Parts]:
    """The one split that a name such as seg_train or TestSet mentions, and its other words."""
    spaced = _JOINED.sub(r"\1 \2 ", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = re.findall(r"[^\W\d_]+|\d+", spaced)
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None, tuple(word for word in words if word not in SPLIT_NAMES)


def below(folders: Iterable[Parts]) -> dict[str, set[Parts]]:
    """For each top folder, the folders with images in it. () stands for itself."""
    tops = defaultdict(set)
    for folder in filter(None, folders):
        tops[folder[0]].add(folder[1:])
    return dict(sorted(tops.items()))


def wrappers(folders: Collection[Parts], classes: Collection[str] = ()) -> Parts:
    """The folders, as unpacking leaves them, that hold nothing but one folder of folders. None of `classes` is one."""
    tops = below(folders)
    if len(tops) != 1 or min(map(len, folders)) < 2:
        return ()
    [(name, inner)] = tops.items()
    return () if name_key(name) in classes else (name, *wrappers(inner, classes))


def class_folders(folders: Collection[Parts]) -> set[str]:
    depth = len(wrappers(folders))
    return {name_key(folder[depth]) for folder in folders if folder[depth:]}


def is_unsorted(folders: Collection[Parts], classes: Collection[str]) -> bool:
    """Whether a split's images lie loose, or only in folders such as images/ or unknown/, which are no `classes`."""
    words = {name_key(name): split_in(name) for folder in folders for name in folder}
    return all(key not in classes and (split or _UNSORTED.issuperset(rest)) for key, (split, rest) in words.items())


def find_splits(root: Path, folders: Collection[Parts]) -> dict[str, str]:
    """The split of each top folder that is one; nothing for a plain folder of classes."""
    tops = below(folders)
    splits = _named_splits(tops)
    others = [name for name in tops if name not in splits]
    if others and len(splits) == 1 and _is_class(next(iter(splits)), tops):
        splits = {}
    if not splits:
        _refuse_splits_as_classes(root, tops)
        _question_classes(root, tops)
    elif "train" not in splits.values():
        raise UserError(
            f"{root} has {some([f'{name}/' for name in splits])} but no train/ with images in it. "
            "If it is a class, put all the classes in a train/."
        )
    elif len(set(splits.values())) < len(splits):
        raise UserError(f"{root} has two folders for one split, among {some(splits)}. Merge them, or move one out.")
    else:
        train = next(name for name, split in splits.items() if split == "train")
        wrapped = wrappers(tops[train])
        classes = below(folder[len(wrapped) :] for folder in tops[train])
        if all(split_in(name)[0] for name in classes):
            _refuse_splits_as_classes(root.joinpath(train, *wrapped), classes)
        _question_classes(root.joinpath(train, *wrapped), classes)
    return splits


def _named_splits(tops: dict[str, set[Parts]]) -> dict[str, str]:
    """Folders with a split's very name, and for the splits that those leave, folders such as test_set or seg_test."""
    exact = {name: SPLIT_NAMES[name.lower()] for name in tops if name.lower() in SPLIT_NAMES}
    words = {name: split_in(name) for name in tops}
    splits_with = Counter(rest for split, rest in set(words.values()) if split)
    loose = {
        name: split
        for name, (split, rest) in words.items()
        if split and split not in exact.values() and (_FILLER.issuperset(rest) or splits_with[rest] > 1)
    }
    train = next((tops[name] for name, split in exact.items() if split == "train"), None)
    if train and (classes := class_folders(train)):  # test_images/ beside it may well have no labels
        loose = {name: split for name, split in loose.items() if classes & {*map(name_key, sum(tops[name], ()))}}
    elif not exact and "train" not in loose.values():
        loose = {name: split for name, split in loose.items() if _FILLER.issuperset(words[name][1])}
    return exact | loose


def _is_class(name: str, tops: dict[str, set[Parts]]) -> bool:
    """Such as train/ beside bus/, valid/ beside invalid/, and test/ beside control/."""
    others = [other.lower() for other in tops if other != name]
    if "valid" in re.findall("[a-z]+", name.lower()):
        return tops[name] == {()} or any("valid" in other for other in others)
    if split_in(name)[0] == "train":
        return tops[name] == {()} and not any(split_in(other)[0] for other in tops if other != name)
    return any("control" in other for other in others)


def _refuse_splits_as_classes(root: Path, tops: dict[str, set[Parts]]) -> None:
    """Read as classes, my_train/ and final_test/ would teach a network to tell the two apart."""
    named = {name: class_folders(inner) for name, inner in tops.items() if split_in(name)[0]}
    repeated = any(count > 1 for count in Counter(inner for each in named.values() for inner in each).values())
    if repeated and not all("valid" in re.findall("[a-z]+", name.lower()) for name in named):
        outer = [f"{name}/" for name in named]
        raise UserError(f"In {root}, {some(outer)} look like splits, not classes. Name them train/, val/ and test/.")


def _question_classes(root: Path, tops: dict[str, set[Parts]]) -> None:
    """robin/2024 beside wren/2024 cannot be told from fold1/cat beside fold2/cat, so this only warns."""
    inside = [class_folders(inner) for inner in tops.values() if () not in inner]
    shared = sorted(set.intersection(*inside)) if len(inside) > 1 else []
    if len(shared) > 1 and all(split_in(name)[0] for name in shared):
        warn(
            f"{root}: {some(shared)} inside a class are not read as splits, which are drawn anew. "
            "To keep yours, lay them out as train/CLASS and test/CLASS"
        )
    elif len(shared) > 1:
        warn(
            f"{root}: the classes are taken to be {some(tops, 5)}. If they are {some(shared, 5)}, "
            "merge the outer folders, or name them train/, val/ and test/"
        )
