"""A user's CSV of paths and labels, with optional splits and groups, as a spreadsheet may have saved it."""

import csv
import io
import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ensemblab.errors import UserError, warn
from ensemblab.sources.listing import some
from ensemblab.sources.photos import SPLIT_NAMES, Photo, as_text

# A column goes by its own name, or else by one of these. Case, spaces, - and _ do not count.
ALIASES = {
    "path": {"file", "filename", "filepath", "image", "imagepath"},
    "label": {"labels", "class", "classname"},
    "split": {"subset"},
    "group": {"groupid"},
}
DELIMITERS = ",;\t|"
HEADER_WITHIN = 20  # rows, to allow for a title above it
SHOWN = 20  # problems


def read_table(file: Path, *, quiet: bool = False) -> dict[int, Photo]:
    """The photos by line number, in the order of their paths, so that sorting the rows changes no split."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8. Save it again as “CSV UTF-8”.") from error
    delimiter, header_line, header = _find_header(text, file)
    columns = _columns(header, file)
    if not quiet and (unused := [name for place, name in enumerate(header) if name and place not in columns.values()]):
        warn(f"{file}: only the columns {some(ALIASES)} are read, and these are not: {some(unused)}")
    photos, problems = {}, []
    for line, cells in _rows(text, delimiter, file, strict=True):
        try:
            if line > header_line and any(cells):
                photos[line] = _photo(cells, columns, len(header), file.parent)
        except UserError as error:
            problems.append(f"line {line}: {error}")
    if problems := [*problems, *_repeats(photos), *_straddling(photos)]:
        more = [f"and {len(problems) - SHOWN:,} more"] if len(problems) > SHOWN else []
        raise UserError("\n  ".join([f"{file} needs mending:", *problems[:SHOWN], *more]))
    if not photos:
        raise UserError(f"{file} lists no images.")
    return dict(sorted(photos.items(), key=lambda item: item[1].name))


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


def _find_header(text: str, file: Path) -> tuple[str, int, list[str]]:
    """The delimiter that makes a header appear, the header's line number, and its cells."""
    for delimiter in DELIMITERS:
        for line, cells in islice(_rows(text, delimiter, file, strict=False), HEADER_WITHIN):
            if _places(cells, "path") and _places(cells, "label"):
                return delimiter, line, cells
    first = text.strip().partition("\n")[0][:200]
    raise UserError(f"{file} needs a header with the columns `path` and `label`. Its first line is {first!r}.")


def _places(header: list[str], column: str) -> list[int]:
    keys = ["".join(filter(str.isalnum, name)).lower() for name in header]
    names = {column} if column in keys else ALIASES[column]
    return [place for place, key in enumerate(keys) if key in names]


def _columns(header: list[str], file: Path) -> dict[str, int]:
    found = {column: places for column in ALIASES if (places := _places(header, column))}
    for column, places in found.items():
        if len(places) > 1:
            rivals = some([header[place] for place in places])
            raise UserError(f"{file}: the {column} could be in any of the columns {rivals}. Name just one `{column}`.")
    return {column: places[0] for column, places in found.items()}


def _photo(cells: list[str], columns: dict[str, int], width: int, folder: Path) -> Photo:
    if any(cells[width:]):
        raise UserError("more cells than the header has. Put quotes round a cell that contains the separator")
    row = {column: cells[place] if place < len(cells) else "" for column, place in columns.items()}
    if empty := [column for column, cell in row.items() if not cell and column != "group"]:
        raise UserError(f"no {' and no '.join(empty)}")
    split = SPLIT_NAMES.get(row.get("split", "train").lower())
    if split is None:
        raise UserError(f"the split is `{row['split']}`, and should be train, val or test")
    written = row["path"].replace("\\", "/")
    path = folder / written
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        raise UserError(f"there is no file {path}")
    # Doubled and no-break spaces cannot be seen in a spreadsheet, so they make no other class or group.
    label, group = (as_text(" ".join(row.get(column, "").split())) for column in ("label", "group"))
    return Photo(path, as_text(Path(written).as_posix()), label, split, group.casefold())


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
