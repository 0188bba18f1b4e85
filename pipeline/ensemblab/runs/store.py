"""Finished runs by key, so that none is trained twice. A study's experiments and sweeps share one store."""

import json
import shutil
from collections.abc import Iterable, Iterator
from configparser import ConfigParser
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from filelock import FileLock
from platformdirs import site_config_path, user_config_path
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ensemblab.config.format1 import CODE
from ensemblab.config.keys import full_key
from ensemblab.errors import UserError
from ensemblab.files import file_digest, link_file
from ensemblab.runs.folder import CHECKSUMS, Record, Run, read_run, write_checksums
from ensemblab.study import Study


class CachedRuns:
    """The runs in DVC's cache, which `dvc pull --run-cache` fills with a colleague's.

    DVC restores only a whole stage, and deletes a stage's output before running it. So single runs are read from the
    cache's files, whose layout is in DVC's manual under "Internal files".
    """

    def __init__(self, study: Study) -> None:
        self._study = study

    def folders(self, name: str) -> Iterator[Path]:
        """For each cached run of that name, a folder of links to its files. They last as long as this object."""
        for files in self._index.get(name, {}).values():
            folder = Path(mkdtemp(dir=self._scratch.name))
            for relative, md5 in files.items():
                (folder / relative).parent.mkdir(exist_ok=True)
                (folder / relative).symlink_to(self._file(md5))
            yield folder

    @cached_property
    def _scratch(self) -> "TemporaryDirectory[str]":
        return TemporaryDirectory()

    @cached_property
    def _cache(self) -> Path:
        cache = (dvc := self._study.home / ".dvc") / "cache"
        shared = (folder("dvc", "iterative") / "config" for folder in (site_config_path, user_config_path))
        for file in (*shared, dvc / "config", dvc / "config.local"):
            (config := ConfigParser(interpolation=None, strict=False)).read(file, encoding="utf-8")
            if folder := config.get("cache", "dir", fallback=""):
                cache = file.parent / Path(folder.strip("'\"")).expanduser()
        return cache

    def _file(self, md5: str) -> Path:
        return self._cache / "files" / "md5" / md5[:2] / md5[2:]

    @cached_property
    def _index(self) -> dict[str, dict[str, dict[str, str]]]:
        """By a run's name, and the hash of its run.json: the hash of each of its files."""
        outputs: dict[str, str] = {}
        locks = dict.fromkeys(root / "dvc.lock" for root in (self._study.root, self._study.home))
        for file in (*locks, *self._cache.glob("runs/*/*/*")):
            with suppress(FileNotFoundError, YAMLError, AttributeError, KeyError):  # a kill may have cut it short
                content = YAML(typ="safe").load(file)
                for stage in content.get("stages", {"": content}).values():
                    outputs |= {out["md5"]: out["path"] for out in stage.get("outs", ())}
        index: dict[str, dict[str, dict[str, str]]] = {}
        for md5, path in outputs.items():
            top, *parts = path.split("/")
            if top in ("trained", "runs", "tuning") and md5.endswith(".dir") and self._file(md5).exists():
                runs: dict[str, dict[str, str]] = {}
                for entry in json.loads(self._file(md5).read_bytes()):
                    inside = [*parts, *entry["relpath"].split("/")][top == "trained" :]
                    runs.setdefault("/".join(inside[:4]), {})["/".join(inside[4:])] = entry["md5"]
                for name, files in runs.items():
                    if "run.json" in files:
                        index.setdefault(name, {}).setdefault(files["run.json"], files)
        return index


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
