"""A table's cells, from text or a workbook, and which columns hold the path, the label, the split and the groups."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

from ensemblab.errors import UserError
from ensemblab.sources.images import SUFFIXES, is_image
from ensemblab.sources.listing import some
from ensemblab.sources.names import ID, INVISIBLE, SPLIT_NAMES

# The first of a column's patterns that the header has finds it. Case, spaces, - and _ do not count.
NAMES = {
    "path": ["path", "file(name|path)?|image(path)?", "image(id|name|file)|img(id|name|path)?|fileid", "id|idcode"],
    "label": ["label", "labels|class|classname", "labelname|category|target", "(label|class|category)id"],
    "split": ["split", "subset"],
    "group": ["group", "groupid"],
}
_PEOPLE, _THINGS = "patient|subject|participant|donor", "case|lesion|slide|video|clip"
GROUP_NAMES = [  # the widest groups first
    f"(anon|id)?({_PEOPLE})s?{ID}?|(person|user|individual|animal|pat|pt|subj){ID}|pid|mrn",
    f"(id)?({_THINGS})s?{ID}?|(study|exam|series|scan|sample|specimen|wsi|session|recording|sequence|seq|track){ID}",
]
ONE_HOT_TABLE = "_classes.csv"
HEADER_WITHIN = 20  # rows, to allow for a title above it
TABLES = (".csv", ".tsv", ".xlsx", ".txt")
DELIMITERS = ",;\t| "
MAX_WORKBOOK_BYTES, MAX_CELLS = 200 * 10**6, 20 * 10**6  # unpacked; in a sheet
_PATH_AND_REST = re.compile(rf'"?(.+?(?:{"|".join(map(re.escape, SUFFIXES))}))"?\s+(.*)', re.IGNORECASE)

Row = tuple[int, list[str]]  # with its line's number


class NoLabelsError(UserError):
    """The file is no table of images and their labels."""


@dataclass(frozen=True)
class Columns:
    """`places` has each known column's position. Without a label among them, `one_hot` has the classes' positions."""

    header: list[str]
    places: dict[str, int]
    one_hot: tuple[int, ...] = ()
    guess: str = ""  # for a warning

    @property
    def id_places(self) -> dict[str, int]:
        """By name."""
        found = {"group": self.places["group"]} if "group" in self.places else {}
        for pattern in GROUP_NAMES:
            for place in sorted({*_matching(self.header, pattern)} - {*self.places.values(), *self.one_hot}):
                found[self.header[place].lower()] = place
        return found

    def cells(self, row: list[str]) -> dict[str, str]:
        """`row` is at least as long as the header."""
        if any(row[len(self.header) :]):
            raise UserError("more cells than the first row has. Put quotes round a cell that contains the separator")
        cells = {column: row[place] for column, place in self.places.items() if column != "group"}
        if self.one_hot:
            if odd := [row[place] for place in self.one_hot if _bit(row[place]) is None]:
                raise UserError(f"a class's column should hold 0 or 1, not `{odd[0]}`")
            if len(marked := [self.header[place] for place in self.one_hot if _bit(row[place])]) > 1:
                raise UserError(f"it is marked as {some(marked)}, and an image can have only one label")
            cells["label"] = "".join(marked)
        return cells


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLES


def read_rows(file: Path) -> tuple[Columns, list[Row]]:
    """The rows below the header."""
    if file.suffix.lower() == ".xlsx":
        book = _sheets(file)
        found = {name: each for name, rows in book.items() if (each := _find_header({name: rows}, file))}
        if len(found) > 1:
            raise UserError(f"{file} lists images on the sheets {some(found)}. Keep one, with a `split` column.")
        header = next(iter(found.values()), None)
    else:
        book = {each: list(islice(_text_rows(file, each, strict=False), 2 * HEADER_WITHIN)) for each in DELIMITERS}
        if header := _find_header(book, file):
            book[header[0]] = list(_text_rows(file, header[0], strict=True))
    if not header:
        raise NoLabelsError(f"{file} needs a header with the columns `path` and `label`, or rows like `a.png,cat`.")
    reading, start, columns = header
    return columns, [(line, cells) for line, cells in book[reading] if line >= start]


def require_same_label(test: Path, training: Path) -> None:
    """A test table is often the training table without its label, and what remains of it is no label."""
    ours = read_rows(test)[0]
    if ours.guess and (name := ours.header[ours.places["label"]]):
        theirs = read_rows(training)[0]
        if name in theirs.header and theirs.header.index(name) not in (theirs.places.get("label"), *theirs.one_hot):
            raise NoLabelsError(f"{test} has only `{name}`, which is not the label in {training.name}.")


def _text_rows(file: Path, delimiter: str, *, strict: bool) -> Iterator[Row]:
    """Those that are not blank. Unless `strict`, an open quote swallows the rest of the file."""
    line = 1
    try:
        content = file.read_bytes()
        text = io.StringIO(INVISIBLE.sub("", content.decode(json.detect_encoding(content))), newline=None)
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=strict)
        for cells in map(_split_after_path, text) if delimiter == " " else reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = (reader.line_num or line) + 1
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8. Save it again as “CSV UTF-8”.") from error
    except csv.Error as error:
        raise UserError(f"{file}, line {line}: {error}. Is a quote left open?") from error


def _split_after_path(line: str) -> list[str]:
    """Both a path and a class's name may have spaces. A later word with a digit, or a split, starts another cell."""
    if not (found := _PATH_AND_REST.fullmatch(line.strip())):
        return [line]
    return [found[1], *re.split(r"\s+(?=\S*\d|(?:train|val|test)$)", found[2])]


def _sheets(file: Path) -> dict[str, list[Row]]:
    """The visible ones. Formulas give their saved values, and a merged cell counts in each of its rows."""
    from openpyxl import load_workbook  # only here, since the import takes longer than most CSVs

    try:
        with zipfile.ZipFile(file) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_WORKBOOK_BYTES // 10**6} MB")
        found = {}
        for sheet in (each for each in load_workbook(file, data_only=True).worksheets if each.sheet_state == "visible"):
            if sheet.max_row * sheet.max_column > MAX_CELLS:
                raise ValueError(f"`{sheet.title}` spans more than the limit of {MAX_CELLS:,} cells")
            grid = [["" if value is None else str(value).strip() for value in row] for row in sheet.values]
            for left, top, _, bottom in (merged.bounds for merged in sheet.merged_cells.ranges):
                for cells in grid[top:bottom]:
                    cells[left - 1] = grid[top - 1][left - 1]
            found[sheet.title] = [(line, cells) for line, cells in enumerate(grid, 1) if any(cells)]
    except Exception as error:  # openpyxl fails on damaged files with many types of error
        raise UserError(f"{file} cannot be read as a workbook: {error}. Save it as CSV.") from error
    return found


def _find_header(readings: Mapping[str, list[Row]], file: Path) -> tuple[str, int, Columns] | None:
    """Which reading of the file has one, and the line at which the images start."""
    for find, (reading, rows) in product((_labelled, _unlabelled, _headerless), readings.items()):
        for number, (line, cells) in enumerate(rows[:HEADER_WITHIN]):
            lists_image = any(is_image(Path(cell)) for cell in cells)
            sample = [cells for _, cells in rows[number + (not lists_image) : 2 * HEADER_WITHIN]]
            if lists_image == (find is _headerless) and (columns := find(cells, sample, file)):
                return reading, line + (not lists_image), columns
            if lists_image or (find is _headerless and any(map(_PATH_AND_REST.fullmatch, cells))):
                break  # such a row is no title, so this separator is not the file's
    return None


def _labelled(header: list[str], sample: list[list[str]], file: Path) -> Columns | None:
    if file.name == ONE_HOT_TABLE and len(header) > 2 and _places(header[:1], "path"):  # a class may be called `group`
        return Columns(header, {"path": 0}, tuple(place for place, name in enumerate(header) if place and name))
    return Columns(header, _known(header, file)) if _places(header, "path") and _places(header, "label") else None


def _unlabelled(header: list[str], sample: list[list[str]], file: Path) -> Columns | None:
    """With no column named as the label, it is the only other one, or there is a column of 0 and 1 for each class."""
    if not _places(header, "path"):
        return None
    places, ids = _known(header, file), _matching(header, "|".join(GROUP_NAMES))
    rest = [place for place, name in enumerate(header) if name and place not in places.values()]
    bits = {place: [_bit("".join(row[place : place + 1])) for row in sample] for place in rest}
    one_hot = [place for place in rest if 2 * bits[place].count(None) < len(sample)]  # a slip is told by its line
    if len(one_hot := [place for place in one_hot if place not in {*ids} & {*_matching(header, f".+{ID}")}]) > 1:
        return Columns(header, places, tuple(one_hot))
    if rest and {*rest} <= {*ids}:
        raise NoLabelsError(
            f"{file} has no column of labels: `{header[rest[0]]}` is taken for groups of related images. "
            "If it holds the classes, rename it to `label`."
        )
    if len(rest := [place for place in rest if place not in ids]) != 1:
        return None
    return Columns(header, places | {"label": rest[0]}, guess=f"`{header[rest[0]]}` is taken for the label")


def _headerless(first: list[str], sample: list[list[str]], file: Path) -> Columns | None:
    """The path is the cell with an image's extension, and a column of nothing but splits is the split."""
    rest = [place for place, cell in enumerate(first) if cell]
    places = {"path": next(place for place in rest if is_image(Path(first[place])))}
    rest.remove(places["path"])
    splits = [place for place in rest if all("".join(row[place : place + 1]).lower() in SPLIT_NAMES for row in sample)]
    if not (rest := [place for place in rest if place not in splits[-1:]]):
        return None
    if len(rest) > 1:
        rivals = some([f"`{first[place]}`" for place in rest])
        raise UserError(f"{file} has no header, and any of {rivals} could be the label. Add a header that says which.")
    places |= {"label": rest[0]} | ({"split": splits[-1]} if splits else {})
    guess = f"it has no header, and is read from {first[places['path']]} on, whose label is `{first[rest[0]]}`"
    return Columns([""] * len(first), places, guess=guess)


def _bit(cell: str) -> bool | None:
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    return {"": False, "false": False, "true": True}.get(cell.lower())


def _matching(header: list[str], pattern: str) -> list[int]:
    return [place for place, name in enumerate(header) if re.fullmatch(pattern, re.sub(r"[\W_]", "", name).lower())]


def _places(header: list[str], column: str) -> list[int]:
    return next(filter(None, (_matching(header, pattern) for pattern in NAMES[column])), [])


def _known(header: list[str], file: Path) -> dict[str, int]:
    found = {column: places for column in NAMES if (places := _places(header, column))}
    for column, places in found.items():
        if len(places) > 1:
            rivals = some([header[place] for place in places])
            raise UserError(f"{file}: the {column} could be in any of the columns {rivals}. Name just one `{column}`.")
    return {column: places[0] for column, places in found.items()}
