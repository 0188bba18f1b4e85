"""Bring MLflow up to date from the run folders, the report and the sweeps."""

import hashlib
import os
from pathlib import Path

from ensemblab.runs.live import live_files
from ensemblab.study import Study
from ensemblab.tracking.experiment import Store
from ensemblab.tracking.mirror import RECORDS, mirror_folders, mirroring_live
from ensemblab.tracking.roles import assign_roles
from ensemblab.tracking.store import ARTIFACTS, DATABASE, server_address
from ensemblab.tracking.sweeps import mirror_sweeps

SOURCES, STORED = (*RECORDS, "plan/*.json", "reports/**/*.*"), (DATABASE, f"{ARTIFACTS}/*/*")


def sync(study: Study, store: Store, experiment: str | None = None, fetch: bool = True) -> int:
    """Returns the number of updates. `experiment` is the DVC experiment whose results the study's folder holds."""
    home, sources = Study.at(study.home), _fingerprint(study.root, SOURCES)
    with mirroring_live(study, store):
        mirror_folders(study, store, experiment)
        mirror_sweeps(home, store, fetch)
        assign_roles(home, store)
    # Only a sync that looked for the sweeps' runs in DVC knows that none is missing.
    if not server_address() and (fetch or not (home.reports / "sweeps").exists()):
        (study.state / "synced").write_bytes(sources + _fingerprint(study.home, STORED))
    updates, store.updates = store.updates, 0
    return updates


def sync_live(study: Study, store: Store) -> None:
    """Mirror only the jobs that are running, or have just ended."""
    if live_files(study):
        with mirroring_live(study, store):
            assign_roles(study, store)


def is_synced(study: Study) -> bool:
    """Whether neither the study's files nor its own store have changed since the last sync. It loads no MLflow."""
    if server_address() or live_files(study) or not (stamp := study.state / "synced").exists():
        return False
    return stamp.read_bytes() == _fingerprint(study.root, SOURCES) + _fingerprint(study.home, STORED)


def _fingerprint(folder: Path, patterns: tuple[str, ...]) -> bytes:
    files = {path: path.lstat() for pattern in patterns for path in sorted(folder.glob(pattern))}
    states = [(path, status.st_size, status.st_mtime_ns) for path, status in files.items()]
    return hashlib.sha256(ascii([states, os.environ.get("MLFLOW_EXPERIMENT_NAME")]).encode()).digest()
