"""A user's CSV of paths and labels, with optional splits and groups, as a spreadsheet may have saved it."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ensemblab.errors import UserError, warn
from ensemblab.sources.columns import ALIASES as ALIASES
from ensemblab.sources.columns import read_rows
from ensemblab.sources.listing import some
from ensemblab.sources.lookup import Lookup
from ensemblab.sources.photos import SPLIT_NAMES, Photo, as_text

SHOWN = 20  # problems


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def read_table(file: Path, *, quiet: bool = False, split: str = "train") -> dict[int, Photo]:
    """The photos by line number, in the order of their paths, so that sorting the rows changes no split.

    `split` is theirs if the table has no such column.
    """
    columns, rows = read_rows(file)
    if not quiet and columns.unused:
        read = [columns.header[place] for place in (*columns.places.values(), *columns.one_hot)]
        warn(f"{file}: only the columns {some(read)} are read, and these are not: {some(columns.unused)}")
    if not quiet and columns.guessed:
        warn(f"{file}: no column is called `label`, so `{columns.header[columns.places['label']]}` is taken for it")
    place = columns.places["path"]
    lookup = Lookup(file, (row[place].replace("\\", "/") for row in rows.values() if row[place:]))
    photos, problems = {}, []
    for line, row in rows.items():
        try:
            photos[line] = _photo(columns.cells(row), lookup, split)
        except UserError as error:
            problems.append(f"line {line}: {error}")
    if problems := [*problems, *_repeats(photos), *_straddling(photos)]:
        more = [f"and {len(problems) - SHOWN:,} more"] if len(problems) > SHOWN else []
        raise UserError("\n  ".join([f"{file} needs mending:", *problems[:SHOWN], *more]))
    if not photos:
        raise UserError(f"{file} lists no images.")
    return dict(sorted(photos.items(), key=lambda item: item[1].name))


def _photo(row: dict[str, str], lookup: Lookup, default: str) -> Photo:
    if empty := [column for column, cell in row.items() if not cell and column != "group"]:
        raise UserError(f"no {' and no '.join(empty)}")
    split = SPLIT_NAMES.get(row.get("split", default).lower())
    if split is None:
        raise UserError(f"the split is `{row['split']}`, and should be train, val or test")
    path = lookup.find(row["path"].replace("\\", "/"), split if "split" in row else None)
    # Doubled and no-break spaces cannot be seen in a spreadsheet, so they make no other class or group.
    label, group = (as_text(" ".join(row.get(column, "").split())) for column in ("label", "group"))
    return Photo(lookup.folder / path, as_text(path.as_posix()), label, split, group.casefold())


def _repeats(photos: dict[int, Photo]) -> Iterator[str]:
    first: dict[str, int] = {}
    for line, photo in photos.items():
        if (earlier := first.setdefault(os.path.normpath(photo.path), line)) != line:
            yield f"line {line}: {photo.name} is already on line {earlier}. An image has one label and one split"


def _straddling(photos: dict[int, Photo]) -> Iterator[str]:
    lines: dict[str, dict[str, int]] = defaultdict(dict)
    for line, photo in photos.items():
        if photo.group:
            lines[photo.group].setdefault(photo.split, line)
    for group, splits in lines.items():
        if len(splits) > 1:
            where = " and ".join(f"{split} (line {line})" for split, line in splits.items())
            yield f"the group `{group}` is in {where}. Keep it in one split, or drop the split column"
