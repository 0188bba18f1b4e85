"""Keep a finished run safe until DVC has recorded it.

DVC deletes a stage's outputs before running it. Were it killed between a job's end and its own
bookkeeping, the next `dvc repro` would throw hours of finished work away.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from ensemblab.runs.files import atomic
from ensemblab.study import Study


class Receipt(BaseModel, extra="allow"):
    root: Path
    stage: str


def hold(study: Study, key: str, run: str, stage: str) -> None:
    """Keep links to the run's files under `key`, which names its spec, code and inputs."""
    held = study.state / "finished" / key
    shutil.rmtree(held, ignore_errors=True)
    shutil.copytree(study.run(run), held / "run", copy_function=_link_or_copy)
    with atomic(held / "receipt.json") as path:
        path.write_bytes(Receipt(root=study.root, stage=stage).model_dump_json().encode())


def keep(study: Study, key: str, run: str) -> None:
    """As `hold`, but until the same run is kept under another key."""
    for earlier in kept_folder(study, key).parent.glob(f"{key.rpartition('.')[0]}.*"):
        shutil.rmtree(earlier, ignore_errors=True)
    shutil.copytree(study.run(run), kept_folder(study, key), copy_function=_link_or_copy, dirs_exist_ok=True)


def kept_folder(study: Study, key: str) -> Path:
    """Where an upgrade leaves links to a run in DVC's cache, which DVC knows only by its earlier stage."""
    return study.state / "kept" / key


def reclaim(study: Study, key: str, run: str) -> bool:
    """Put back the run that is held or kept under `key`, if there is one."""
    held = study.state / "finished" / key
    source = held / "run" if (held / "receipt.json").exists() else kept_folder(study, key)
    if not (source / "run.json").exists() or not all(path.exists() for path in source.rglob("*")):
        return False
    shutil.rmtree(study.run(run), ignore_errors=True)
    shutil.copytree(source, study.run(run), copy_function=shutil.copyfile)
    return True


def release(study: Study, stage: str | None = None) -> None:
    """Drop what is held for a stage that DVC has recorded; with None, for all of the study's."""
    for path in study.state.glob("finished/*/receipt.json"):
        with suppress(FileNotFoundError):  # another process is doing the same
            receipt = Receipt.model_validate_json(path.read_bytes())
            if (receipt.root == study.root and stage in (None, receipt.stage)) or not receipt.root.exists():
                path.unlink()
                shutil.rmtree(path.parent, ignore_errors=True)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # runs/ may be on another disk
        shutil.copyfile(source, target)
