"""Finished runs by key, so that none is trained twice. A study's experiments and sweeps share one store."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from ensemblab.config.format1 import CODE
from ensemblab.config.keys import full_key
from ensemblab.errors import UserError
from ensemblab.runs.cached import CachedRuns
from ensemblab.runs.files import file_digest, link_file
from ensemblab.runs.folder import CHECKSUMS, Run, read_run, write_checksums
from ensemblab.runs.record import Record
from ensemblab.study import Study


def run_key(record: Record) -> str:
    """A teacher that diverged has no weights, so its students go by its uid."""
    return full_key(record.job, record.inputs.data, record.inputs.teacher or record.teacher_uid)


def known_code(record: Record) -> bool:
    """Whether its revisions can be believed. Format 1 recorded none, and only its unedited code is revision 1."""
    return record.format > 1 or record.inputs.code in CODE


class Store:
    """Its files are hard links to those under runs/, so a run counts only while it matches its checksums."""

    def __init__(self, study: Study) -> None:
        self.study, self.folder = study, study.state / "store"
        self.cached = CachedRuns(study)
        self._digests: dict[tuple[int, int, int, int], str] = {}

    def lock(self, key: str) -> FileLock:
        """Held by the process that trains this key."""
        return FileLock(self.study.state / "locks" / key)

    def find(self, name: str, key: str) -> Run | None:
        """Changes nothing. The workspace's run comes before another of the same key, such as a colleague's."""
        return next(self._copies(name, key), None)

    def _copies(self, name: str, key: str) -> Iterator[Run]:
        near = (*self.study.trained.glob(f"*/{name}"), self.study.run(name), self.folder / key)
        for folders in (near, self.cached.folders(name)):
            yield from filter(None, (self.read(folder, key) for folder in folders))

    def read(self, folder: Path, key: str | None = None) -> Run | None:
        """None unless the folder has a whole run, of that key if one is given."""
        with suppress(UserError, FileNotFoundError, ValueError):
            run = read_run(folder)
            if key not in (None, run_key(run.record)) or self._discarded(run).exists() or not known_code(run.record):
                return None
            if (folder / CHECKSUMS).exists():
                listed = json.loads((folder / CHECKSUMS).read_bytes())
            else:  # formats 1 and 2 have digests of the weights alone
                listed = {f"weights/{name}.safetensors": digest for name, digest in run.outcome.weights.items()}
                run.history(), run.array("val_logits")
            return run if all(self._digest(folder / name) == digest for name, digest in listed.items()) else None
        return None

    def add(self, run: Run, replace: bool = True) -> Run:
        """Returns the stored run. With `replace`, it takes the place of another training of its key."""
        target = self.folder / run_key(run.record)
        with self.lock("store"):
            stored = self.read(target)
            if stored and (stored.record.uid == run.record.uid or not replace):
                return stored
            _link(run.folder, target)
            if not (target / CHECKSUMS).exists():
                write_checksums(target)
        return Run(target, run.record, run.outcome)

    def keep(self, folder: Path) -> None:
        """Before `folder` is overwritten or removed: store the run in it, if there is one."""
        if run := self.read(folder):
            self.add(run, replace=False)

    def place(self, run: Run, folder: Path) -> None:
        """Make `folder` a copy of a stored run."""
        there = self.read(folder) if (folder / CHECKSUMS).exists() else None
        if not there or there.record.uid != run.record.uid:
            self.keep(folder)
            with self.lock("store"):
                _link(run.folder, folder)

    def discard(self, names: Iterable[str]) -> None:
        """Have these runs trained again. DVC's cache keeps their files, so their uids are remembered."""
        for record in [read_run(self.study.run(name)).record for name in names]:
            name = record.job.name
            for run in self._copies(name, run_key(record)):
                self._discarded(run).parent.mkdir(parents=True, exist_ok=True)
                self._discarded(run).touch()
            for folder in (*self.study.trained.glob(f"*/{name}"), self.study.run(name)):
                shutil.rmtree(folder, ignore_errors=True)

    def _discarded(self, run: Run) -> Path:
        return self.study.state / "discarded" / run.record.uid

    def _digest(self, path: Path) -> str:
        """Links to one file are read once."""
        status = path.stat()
        if (file := (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)) not in self._digests:
            self._digests[file] = file_digest(path)
        return self._digests[file]


def _link(source: Path, target: Path) -> None:
    """run.json goes first and comes last, so that an interruption leaves no folder that passes for a run."""
    (target / "run.json").unlink(missing_ok=True)
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("run.json"), copy_function=link_file)
    link_file(source / "run.json", target / "run.json")
