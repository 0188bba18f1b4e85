"""What the names of a user's folders say: which are splits, which are classes, and which only wrap others."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from ensemblab.errors import UserError, warn
from ensemblab.sources.listing import some
from ensemblab.sources.names import SPLIT_NAMES, name_key

Parts = tuple[str, ...]  # the folders from some root down to an image
_FILLER = {"set", "sets", "data", "dataset", "split", "image", "images", "img", "imgs", "photos", "files", "folder"}
_UNSORTED = {*_FILLER, "unknown", "unlabeled", "unlabelled", "unsorted"}
_JOINED = re.compile(f"({'|'.join(SPLIT_NAMES)})({'|'.join(sorted(_FILLER))})")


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
