"""splits/NAME.csv: where each image was put, so that adding images moves none. It is in git, and no stage's output."""

import csv
import hashlib
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ensemblab.commands import Git
from ensemblab.config.specs import DataSpec
from ensemblab.errors import UserError
from ensemblab.files import write_if_changed
from ensemblab.sources.listing import Indices, Listing, Pixels
from ensemblab.study import Study

Row = dict[str, str]  # `path`, `digest`, and a column for each way in which the splits have been drawn
UPGRADED = " upgraded"  # after a column's name: the images that an earlier version placed, whose leaks stand


def column_for(listing: Listing, spec: DataSpec) -> str:
    """Other settings draw anew in another column, so experiments share the file."""
    shares = {"test": spec.test, "val": spec.validation}
    drawn = (f"{split}={'given' if split in listing.splits else float(share)}" for split, share in shares.items())
    return " ".join([f"seed={spec.split_seed}", *drawn])


def identify(listing: Listing, indices: Indices, pixels: Sequence[Pixels]) -> list[Row]:
    """For each of the listing's images. A path starts with ./ so that no spreadsheet takes it for a formula."""
    rows = [{"path": f"./{listing.name(index)}", "digest": ""} for index in range(len(listing.labels))]
    for index, image in zip(indices, pixels, strict=True):
        content = listing.files[index].read_bytes() if listing.files else image.data
        rows[index]["digest"] = hashlib.sha256(content).hexdigest()[:16]
    return rows


@contextmanager
def remembered(rows: list[Row], study: Study, spec: DataSpec, named: bool) -> Iterator[None]:
    """Add to `rows` what the file has, and afterwards store them. An image is known by its content, or else its path.

    A queued experiment reads and writes the study's own file, since its copy of the study is older and temporary.
    """
    name = Path("splits", f"{spec.name}.csv")
    study.state.mkdir(parents=True, exist_ok=True)
    with FileLock(study.state / "splits.lock"):
        left = _read(study.home / name)
        named = named or not {row["digest"] for row in rows} & {row["digest"] for row in left}  # else positions shift
        unknown = rows
        for keys in (("path", "digest"), ("digest",), ("path",))[: 2 + named]:
            waiting: dict[tuple[str, ...], list[Row]] = {}
            for row in reversed(left):
                waiting.setdefault(tuple(map(row.__getitem__, keys)), []).append(row)
            sought, unknown = unknown, []
            for row in sought:
                if same := waiting.get(tuple(map(row.__getitem__, keys))):
                    row.update(same.pop() | {key: cell for key, cell in row.items() if cell})
                else:
                    unknown.append(row)
            left = [row for same in waiting.values() for row in same]
        yield
        if not spec.limit:  # a trial sees only some of the images
            _write([row for row in (*rows, *left) if len(row) > 2], {study.home, study.root}, name)


def _read(path: Path) -> list[Row]:
    if not path.exists():
        return []
    with suppress(UnicodeError, csv.Error), path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
        if rows and all(row.get("path") and row.get("digest") and None not in (*row, *row.values()) for row in rows):
            return [{column: cell for column, cell in row.items() if cell} for row in rows]
    raise UserError(f"{path} is damaged, or has a merge conflict. Mend it, or get it back with `git restore`.")


def _write(rows: list[Row], roots: set[Path], name: Path) -> None:
    drawn = sorted({column for row in rows for column in row} - {"path", "digest"})
    writer = csv.DictWriter(text := io.StringIO(), ["path", "digest", *drawn], lineterminator="\n")
    writer.writeheader()
    writer.writerows(sorted(rows, key=lambda row: (row["path"], row["digest"])))
    for root in roots:
        write_if_changed(root / name, text.getvalue().encode())
        with suppress(UserError, FileNotFoundError):  # a study may have come without git
            Git(root, {})("add", "--", str(name))
