"""From a CSV's cell to its image, where the cell may lack the extension, the folder, or both."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ensemblab.errors import UserError
from ensemblab.sources.images import is_clutter, is_image
from ensemblab.sources.layout import split_in
from ensemblab.sources.listing import some
from ensemblab.sources.photos import as_text

DEPTH = 3  # of the folders below a CSV's own that are searched
Index = dict[str, list[Path]]


class Lookup:
    """Other folders are searched only if none of `cells` leads to a file, so a deleted image gets no stand-in."""

    def __init__(self, table: Path, cells: Iterable[str]) -> None:
        self.folder, self.split = table.parent, split_in(table.stem)[0]
        self.indices: dict[Path, Index] = {}
        self.searching = not any(map(self._in_place, cells))

    def find(self, cell: str, split: str | None) -> Path:
        """Relative to the CSV, unless `cell` is absolute. `split` is the row's own, if it has one."""
        found = self._elsewhere(cell, self.split or split) if self.searching else self._in_place(cell)
        if not found:
            missing = f"there is no file {self.folder / cell}"
            raise UserError(missing + ", and no image of that name in the folders beside it" * self.searching)
        if len(found) > 1:
            raise UserError(f"{cell} could be any of {some(sorted(found), 4)}. Write its whole path")
        return found[0]

    def _in_place(self, cell: str) -> list[Path]:
        path = Path(cell)
        if os.path.isfile(self.folder / path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
            return [path]
        if path.parent not in self.indices:
            self.indices[path.parent] = _index(self._images(path.parent, 0))
        return self.indices[path.parent].get(as_text(path.name), [])

    def _elsewhere(self, cell: str, split: str | None) -> list[Path]:
        """train.csv's image 7 is not test/7.jpg."""
        (index, splits), folders = self._below, Path(cell).parts[:-1]
        found = [
            path for path in index.get(as_text(Path(cell).name), []) if path.parts[-1 - len(folders) : -1] == folders
        ]
        if split and split in splits.values():
            return [path for path in found if splits[path.parent] in (split, None)]
        return found

    @cached_property
    def _below(self) -> tuple[Index, dict[Path, str | None]]:
        images = list(self._images(Path(), DEPTH))
        named = {folder: [split_in(part)[0] for part in folder.parts] for folder in {path.parent for path in images}}
        return _index(images), {folder: next(filter(None, splits), None) for folder, splits in named.items()}

    def _images(self, folder: Path, depth: int) -> Iterator[Path]:
        with suppress(OSError, ValueError), os.scandir(self.folder / folder) as entries:
            for entry in (entry for entry in entries if not is_clutter(entry.name)):
                if entry.is_dir() and depth:
                    yield from self._images(folder / entry.name, depth - 1)
                elif entry.is_file() and is_image(path := folder / entry.name):
                    yield path


def _index(images: Iterable[Path]) -> Index:
    index = defaultdict(list)
    for path in images:
        for name in (path.name, path.stem):
            index[as_text(name)].append(path)
    return index
