"""Keep DVC's view of a data stage's inputs true: they lie outside its outputs, and it sees every change to them."""

import os
from collections.abc import Iterable
from pathlib import Path

from ensemblab.config.specs import DataSpec
from ensemblab.errors import UserError
from ensemblab.sources.columns import is_table
from ensemblab.sources.decoding import Photo
from ensemblab.sources.images import find_files, is_image
from ensemblab.sources.listing import some
from ensemblab.sources.own import kind_of
from ensemblab.sources.table import read_table
from ensemblab.study import MOVE_OUT, StageFolders, Study

NOTE = "Links to the images that a CSV lists, so that DVC notices when one changes. `dvc repro` makes them.\n"


class Watch:
    """Make it before reading the source, and `add` the files that the source turns out to list.

    DVC hashes a stage's dependencies when it ends, so it would record a change made meanwhile as if it had been read.
    """

    def __init__(self, spec: DataSpec, study: Study) -> None:
        self.source = study.root / spec.path if spec.path else None
        self.outputs = StageFolders(study)
        ours = [study.data_spec(spec.name), *Path(__file__).parent.glob("*.py")]
        self.stamps = {path: _stamp(path) for path in ours}
        self.add(self._files())

    def add(self, files: Iterable[Path]) -> None:
        new = {path: _stamp(path) for path in files if path not in self.stamps}
        self.stamps |= new
        for place, path in {path if path.is_symlink() else path.parent: path for path in new}.items():
            if self.source and (output := self.outputs.holding(place)):
                raise UserError(f"{path} is inside {output}, {MOVE_OUT}.")

    def require_unchanged(self) -> None:
        paths = dict.fromkeys([*self.stamps, *self._files()])
        if changed := [path for path in paths if _stamp(path) != self.stamps.get(path)]:
            raise UserError(
                f"{some(changed, 3)} changed while the stage ran, so its result was not kept. "
                "Run the same command again once the files are complete."
            )

    def _files(self) -> list[Path]:
        if self.source and self.source.is_dir():
            return [path for path in find_files(self.source) if is_image(path) or is_table(path)]
        return [self.source] if self.source else []


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """What DVC itself goes by, to tell whether a file needs hashing again."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def watch_source(spec: DataSpec, study: Study) -> tuple[Watch, dict[int, Photo]]:
    """With a table's images by line. Refuses any image that the study's stages would overwrite."""
    source, watch = study.root / str(spec.path), Watch(spec, study)
    photos = read_table(source, quiet=True) if kind_of(source) == "csv" else {}
    watch.add(photo.path for photo in photos.values())
    return watch, photos


def link_images(spec: DataSpec, study: Study) -> None:
    """Fill links/NAME, which DVC hashes by the files that its links lead to. dvc.yaml itself knows only the CSV."""
    (watch, photos), folder = watch_source(spec, study), study.root / "links" / spec.name
    folder.mkdir(parents=True, exist_ok=True)
    for link in filter(Path.is_symlink, list(folder.glob("CSV line *"))):  # only these: DVC is told to keep the rest
        link.unlink()
    (folder / "README").write_bytes(NOTE.encode())
    for line, photo in photos.items():
        target = photo.path.parent.resolve() / photo.path.name
        if not Path(str(spec.path), photo.name).is_absolute():  # such an image moves with the study
            target = Path(os.path.relpath(target, folder.resolve()))
        # When an image is deleted, DVC reports its link as missing, so the link's name says which row is meant.
        (folder / f"CSV line {line} lists {photo.path.name[-50:]}").symlink_to(target)
    watch.require_unchanged()
