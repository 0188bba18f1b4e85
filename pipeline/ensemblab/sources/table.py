"""A user's table of paths and labels, with optional splits and groups, as a spreadsheet may have saved it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from glob import iglob
from pathlib import Path

from ensemblab.errors import UserError, warn
from ensemblab.sources.columns import read_rows
from ensemblab.sources.decoding import Photo
from ensemblab.sources.images import is_clutter, is_image
from ensemblab.sources.layout import split_in
from ensemblab.sources.listing import some
from ensemblab.sources.names import SPLIT_NAMES, as_text

SHOWN = 20  # problems
DEPTH = 3  # of the folders below a table's own that are searched


class Lookup:
    """From a cell to its image, where the cell may lack the extension, the folder, or both.

    Other folders are searched only if none of `cells` leads to a file, so a deleted image gets no stand-in.
    """

    def __init__(self, table: Path, cells: Iterable[str]) -> None:
        self.folder, self.split, self.index = table.parent, split_in(table.stem)[0], cache(self._index)
        self.below = None if any(map(self._in_place, cells)) else self.index(Path(), DEPTH)
        folders = {path.parent for paths in (self.below or {}).values() for path in paths}
        self.splits = {each: next((s for part in each.parts if (s := split_in(part)[0])), None) for each in folders}
        self.split_folders = set(self.splits.values()) - {None}

    def find(self, cell: str, split: str | None) -> Path:
        """Relative to the table, unless `cell` is absolute. `split` is the row's own, if it has one."""
        if self.below is None:
            found = self._in_place(cell)
        else:
            *folders, name = Path(cell.replace("\\", "/")).parts or [""]
            found = [p for p in self.below.get(as_text(name), []) if [*p.parts[-1 - len(folders) : -1]] == folders]
            if (split := self.split or split) in self.split_folders:  # train.csv's image 7 is not test/7.jpg
                found = [path for path in found if self.splits[path.parent] in (split, None)]
        if not found:
            searched = "" if self.below is None else ", and no image of that name in the folders beside it"
            raise UserError(f"there is no file {self.folder / cell}{searched}")
        if len(found) > 1:
            raise UserError(f"{cell} could be any of {some(sorted(found), 4)}. Write its whole path")
        return found[0]

    def _in_place(self, cell: str) -> list[Path]:
        r"""A \ is part of a name if there is such a file, and otherwise Windows' separator."""
        for path in map(Path, (cell, cell.replace("\\", "/"))):
            if os.path.isfile(self.folder / path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
                return [path]
            if found := self.index(path.parent, 0).get(as_text(path.name)):
                return found
        return []

    def _index(self, folder: Path, depth: int) -> dict[str, list[Path]]:
        """The images in `folder` and down to `depth` below it, by name, with and without the extension."""
        index = defaultdict(list)
        for level in range(depth + 1):
            for path in map(Path, iglob("*/" * level + "*", root_dir=self.folder / folder)):  # noqa: PTH207
                if is_image(path) and not any(map(is_clutter, path.parts)):
                    for name in (path.name, path.stem):
                        index[as_text(name)].append(folder / path)
        return index


def read_table(file: Path, *, quiet: bool = False, split: str = "train") -> dict[int, Photo]:
    """The photos by line number, in the order of their paths, so that sorting the rows changes no split.

    `split` is theirs if the table has no such column.
    """
    columns, rows = read_rows(file)
    rows = [(line, cells + [""] * (len(columns.header) - len(cells))) for line, cells in rows]
    ids = columns.id_places
    used = sorted({*columns.places.values(), *columns.one_hot, *ids.values()})
    if not quiet and (unused := [name for place, name in enumerate(columns.header) if name and place not in used]):
        warn(f"{file}: these columns are not read: {some(unused)}")
    if not quiet and columns.guess:
        warn(f"{file}: {columns.guess}")
    lookup = Lookup(file, (row[columns.places["path"]] for _, row in rows))
    photos, problems, first_lines = {}, [], dict[str, int]()
    for line, row in rows:
        try:
            row_ids = {name: row[place] for name, place in ids.items()}
            photo = photos[line] = _photo(columns.cells(row), row_ids, lookup, split)
            if (earlier := first_lines.setdefault(os.path.normpath(photo.path), line)) != line:
                raise UserError(f"{photo.name} is already on line {earlier}. An image has one label and one split")
        except UserError as error:
            problems.append(f"line {line}: {error}")
    if problems:
        more = [f"and {len(problems) - SHOWN:,} more"] if len(problems) > SHOWN else []
        raise UserError("\n  ".join([f"{file} needs mending:", *problems[:SHOWN], *more]))
    if not photos:
        raise UserError(f"{file} lists no images.")
    return dict(sorted(photos.items(), key=lambda item: item[1].name))


def _photo(row: dict[str, str], ids: dict[str, str], lookup: Lookup, default: str) -> Photo:
    if empty := [column for column, cell in row.items() if not cell]:
        raise UserError(f"no {' and no '.join(empty)}")
    if re.fullmatch(r"#N/A|#[A-Z/0]+[!?]", row["label"]):
        raise UserError(f"the label is the spreadsheet's error {row['label']}")
    if (split := SPLIT_NAMES.get(row.get("split", default).lower())) is None:
        raise UserError(f"the split is `{row['split']}`, and should be train, val or test")
    path = lookup.find(row["path"], split if "split" in row else None)
    return Photo(lookup.folder / path, as_text(path.as_posix()), as_text(" ".join(row["label"].split())), split, ids)
