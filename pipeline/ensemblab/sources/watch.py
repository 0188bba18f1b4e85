"""Keep a data stage honest about its inputs: they must lie outside the outputs, and stay as they are while it runs.

DVC hashes a stage's dependencies when it ends, so it would record a change made meanwhile as if it had been read.
"""

from collections.abc import Iterable
from pathlib import Path

from ensemblab.config.outputs import MOVE_OUT, StageFolders
from ensemblab.config.specs import DataSpec
from ensemblab.errors import UserError
from ensemblab.sources.columns import is_table
from ensemblab.sources.images import find_files, is_image
from ensemblab.sources.listing import some
from ensemblab.study import Study


class Watch:
    """Make it before reading the source, and `add` the files that the source turns out to list."""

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
