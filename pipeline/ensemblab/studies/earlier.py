"""What an earlier version left outside the workspace: runs in DVC's cache, and checkpoints."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML

from ensemblab.config.keys import full_key
from ensemblab.runner.dvc_commands import dvc
from ensemblab.runs.handover import kept_folder
from ensemblab.runs.record import Record
from ensemblab.study import Study

# The digests of the files that format 1 copied into a study, and of the source of each of its training stages.
FORMAT_1 = json.loads(Path(__file__).with_name("format1.json").read_bytes())


@dataclass(frozen=True)
class CachedRun:
    record: Record
    files: dict[str, Path]


def is_sound(record: Record) -> bool:
    """Whether its revisions can be believed. Format 1 recorded none, and only its unedited code is revision 1."""
    return record.format > 1 or record.inputs.code in FORMAT_1["code"]


def _key(record: Record) -> str:
    return full_key(record.job, record.inputs.data, record.inputs.teacher)


def cached_runs(study: Study) -> dict[str, CachedRun]:
    """By key, each run that the run cache or dvc.lock names: those of sweeps and of earlier settings too."""
    cache, yaml = study.root / dvc(study, "cache", "dir").strip(), YAML(typ="safe")
    stages = [yaml.load(path) for path in sorted(cache.glob("runs/*/*/*"), key=lambda path: path.stat().st_mtime)]
    stages += yaml.load(lock)["stages"].values() if (lock := study.root / "dvc.lock").exists() else ()
    found = {}
    for out in (out for stage in stages for out in (stage or {}).get("outs", ()) if out["path"].startswith("runs/")):
        with suppress(OSError, KeyError, ValueError):  # collected as garbage, or no run
            listing = json.loads(_in_cache(cache, out["md5"]).read_bytes())
            files = {entry["relpath"]: _in_cache(cache, entry["md5"]) for entry in listing}
            record = Record.model_validate_json(files["run.json"].read_bytes())
            if is_sound(record) and all(path.is_file() for path in files.values()):
                found[_key(record)] = CachedRun(record, files)
    return found


def _in_cache(cache: Path, md5: str) -> Path:
    return cache / "files" / "md5" / md5[:2] / md5[2:]


def adopt_earlier_work(study: Study) -> None:
    """File it all under today's keys, where a job looks before it trains."""
    for key, run in cached_runs(study).items():
        shutil.rmtree(kept_folder(study, key), ignore_errors=True)
        for name in sorted(run.files, key="run.json".__eq__):  # it comes last, as in any run
            link = kept_folder(study, key) / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(run.files[name].resolve(), link.parent.resolve()))
    for place, file in (("work", "attempt.json"), ("finished", "run/run.json")):
        for folder in list((study.state / place).glob("*")):
            with suppress(FileNotFoundError, ValueError):
                record = Record.model_validate_json((folder / file).read_bytes())
                if is_sound(record) and not folder.with_name(_key(record)).exists():
                    folder.rename(folder.with_name(_key(record)))
