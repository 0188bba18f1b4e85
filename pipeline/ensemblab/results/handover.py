"""Keep a finished run safe until DVC has recorded it.

DVC deletes a stage's outputs before running it. Were it killed between a job's end and its own
bookkeeping, the next `dvc repro` would throw hours of finished work away.
"""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from ensemblab.results.files import atomic
from ensemblab.study import Study


class Receipt(BaseModel):
    """`locked` is what dvc.lock said of the run's folder at the time. Recording the new run changes it."""

    root: Path
    stage: str
    run: str
    locked: str | None


def hold(study: Study, key: str, run: str, stage: str) -> None:
    """Keep links to the run's files under `key`, which names its spec, code and inputs."""
    held = study.state / "finished" / key
    shutil.rmtree(held, ignore_errors=True)
    shutil.copytree(study.run(run), held / "run", copy_function=_link_or_copy)
    receipt = Receipt(root=study.root, stage=stage, run=run, locked=_locked(study.root, run))
    with atomic(held / "receipt.json") as path:
        path.write_bytes(receipt.model_dump_json().encode())


def reclaim(study: Study, key: str, run: str) -> bool:
    """Put back the run that is held under `key`, if DVC has yet to record it."""
    release(study)
    held = study.state / "finished" / key
    if not (held / "receipt.json").exists():
        return False
    shutil.rmtree(study.run(run), ignore_errors=True)
    shutil.copytree(held / "run", study.run(run))
    return True


def release(study: Study, stage: str | None = None) -> None:
    """Drop the runs that dvc.lock now records, and that of `stage`, which the caller has just dealt with."""
    for path in study.state.glob("finished/*/receipt.json"):
        with suppress(FileNotFoundError):  # another job is doing the same
            receipt = Receipt.model_validate_json(path.read_bytes())
            if (
                (receipt.root, receipt.stage) == (study.root, stage)
                or not receipt.root.exists()
                or _locked(receipt.root, receipt.run) not in (receipt.locked, None)
            ):
                path.unlink()
                shutil.rmtree(path.parent, ignore_errors=True)


def _locked(root: Path, run: str) -> str | None:
    """By pattern, because parsing a large study's dvc.lock takes seconds."""
    lock = root / "dvc.lock"
    text = lock.read_text(encoding="utf-8") if lock.exists() else ""
    found = re.search(rf"path:\s+runs/{re.escape(run)}\s+hash: md5\s+md5: (\S+)", text)
    return found[1] if found else None


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # runs/ may be on another disk
        shutil.copyfile(source, target)
