"""A CSV's rows, and which of its columns hold the path, the label, the split and the group."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

from ensemblab.errors import UserError
from ensemblab.sources.listing import some

# A column goes by its own name, or else by one of these. Case, spaces, - and _ do not count.
ALIASES = {
    "path": {"file", "filename", "filepath", "image", "imagepath"},
    "label": {"labels", "class", "classname"},
    "split": {"subset"},
    "group": {"groupid"},
}
# Failing those, by one of these, which often name something else beside them.
LAST_RESORTS = {
    "path": [{"imageid", "imagename", "imagefile", "img", "imgid", "imgname", "imgpath", "fileid"}, {"id", "idcode"}],
    "label": [{"labelname", "category", "target"}, {"labelid", "classid", "categoryid"}],
}
ONE_HOT_TABLE = "_classes.csv"
DELIMITERS = ",;\t|"
HEADER_WITHIN = 20  # rows, to allow for a title above it

Rows = dict[int, list[str]]  # by line number


@dataclass(frozen=True)
class Columns:
    """`places` has each known column's position. Without a label among them, `one_hot` has the classes' positions."""

    header: list[str]
    places: dict[str, int]
    one_hot: list[int]
    guessed: bool = False  # that the label's column is one, for want of any other

    @property
    def unused(self) -> list[str]:
        used = {*self.places.values(), *self.one_hot}
        return [name for place, name in enumerate(self.header) if name and place not in used]

    def cells(self, row: list[str]) -> dict[str, str]:
        if any(row[len(self.header) :]):
            raise UserError("more cells than the header has. Put quotes round a cell that contains the separator")
        row = row + [""] * len(self.header)
        cells = {column: row[place] for column, place in self.places.items()}
        if self.one_hot:
            if odd := [row[place] for place in self.one_hot if _bit(row[place]) is None]:
                raise UserError(f"a class's column should hold 0 or 1, not `{odd[0]}`")
            if len(marked := [self.header[place] for place in self.one_hot if _bit(row[place])]) > 1:
                raise UserError(f"it is marked as {some(marked)}, and an image can have only one label")
            cells["label"] = "".join(marked)
        return cells


def read_rows(file: Path) -> tuple[Columns, Rows]:
    """The rows below the header that are not blank."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8. Save it again as “CSV UTF-8”.") from error
    for labelled, delimiter in product((True, False), DELIMITERS):
        top = [row for row in islice(_rows(text, delimiter, file, strict=False), 2 * HEADER_WITHIN) if any(row[1])]
        for number, (start, header) in enumerate(top[:HEADER_WITHIN]):
            sample = [cells for _, cells in top[number + 1 :]]
            if columns := _labelled(header, file) if labelled else _unlabelled(header, sample, file):
                rows = _rows(text, delimiter, file, strict=True)
                return columns, {line: cells for line, cells in rows if line > start and any(cells)}
    first = text.strip().partition("\n")[0][:200]
    raise UserError(f"{file} needs a header with the columns `path` and `label`. Its first line is {first!r}.")


def _rows(text: str, delimiter: str, file: Path, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row with its first line's number. Unless `strict`, an open quote swallows the rest of the file."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file}, line {line}: {error}. Is a quote left open?") from error


def _labelled(header: list[str], file: Path) -> Columns | None:
    if file.name == ONE_HOT_TABLE and len(header) > 2 and _places(header[:1], "path"):  # a class may be called `group`
        return Columns(header, {"path": 0}, [place for place, name in enumerate(header) if place and name])
    return Columns(header, _known(header, file), []) if _places(header, "path") and _places(header, "label") else None


def _unlabelled(header: list[str], sample: list[list[str]], file: Path) -> Columns | None:
    """With no column named as the label, it is the only other one, or there is a column of 0 and 1 for each class."""
    if not _places(header, "path"):
        return None
    places = _known(header, file)
    rest = [place for place, name in enumerate(header) if name and place not in places.values()]
    if len(rest) == 1:
        return Columns(header, places | {"label": rest[0]}, [], guessed=True)
    bits = {place: [_bit("".join(row[place : place + 1])) for row in sample] for place in rest}
    one_hot = [place for place in rest if 2 * bits[place].count(None) < len(sample)]  # a slip is told by its line
    return Columns(header, places, one_hot) if len(one_hot) > 1 else None


def _bit(cell: str) -> bool | None:
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    return {"": False, "false": False, "true": True}.get(cell.lower())


def _places(header: list[str], column: str) -> list[int]:
    keys = ["".join(filter(str.isalnum, name)).lower() for name in header]
    for names in ({column}, ALIASES[column], *LAST_RESORTS.get(column, ())):
        if places := [place for place, key in enumerate(keys) if key in names]:
            return places
    return []


def _known(header: list[str], file: Path) -> dict[str, int]:
    found = {column: places for column in ALIASES if (places := _places(header, column))}
    for column, places in found.items():
        if len(places) > 1:
            rivals = some([header[place] for place in places])
            raise UserError(f"{file}: the {column} could be in any of the columns {rivals}. Name just one `{column}`.")
    return {column: places[0] for column, places in found.items()}
