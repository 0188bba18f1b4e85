"""The runs in DVC's cache, which `dvc pull --run-cache` fills with a colleague's.

DVC restores only a whole stage, and deletes a stage's output before running it. So single runs are read from the
cache's files, whose layout is in DVC's manual under "Internal files".
"""

import json
from collections.abc import Iterator
from configparser import ConfigParser
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from platformdirs import site_config_path, user_config_path
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ensemblab.study import Study


class CachedRuns:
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
