"""Bring MLflow up to date from the run folders and the report."""

import csv
import hashlib
import json
import os
from pathlib import Path

from ensemblab.config.plan import read_plan
from ensemblab.errors import UserError
from ensemblab.results.folder import read_run
from ensemblab.results.record import Progress
from ensemblab.study import Study
from ensemblab.tracking.mirror import create, flatten, mirror, mirror_live, update
from ensemblab.tracking.store import Store, forgiving, open_store

IDENTITY = ("method", "variant", "dataset", "model", "seed")
TEXT = (*IDENTITY, "run", "uid", "sources", "precision")


def sync(study: Study, store: Store) -> int:
    """Returns how many times a run had to be added to or created."""
    changed = mirror_live(study, store, {})
    try:
        plan = read_plan(study)
    except UserError:
        return changed
    for folder in (study.run(job.name) for job in plan.jobs):
        if (folder / "run.json").exists():
            run = read_run(folder)
            changed += mirror(store, Progress(record=run.record, history=run.history()))
    # A clone has the tables but not index.html, which is there only once the runs behind them are.
    if (study.reports / "index.html").exists() and (study.reports / "runs.csv").exists():
        with (study.reports / "runs.csv").open(newline="", encoding="utf-8-sig") as file:
            changed += sum(_mirror_row(store, row) for row in csv.DictReader(file))
        changed += _mirror_report(store, study.reports, plan.title)
    return changed


def sync_quietly(study: Study) -> None:
    with forgiving():
        sync(study, open_store(study))


def metric_name(column: str) -> str:
    """What a column of runs.csv is called in MLflow."""
    if column in ("epochs", "seconds"):
        return f"total_{column}"
    return column if column.startswith(("val_", "parameters_", "networks")) else f"test_{column}"


def _mirror_row(store: Store, row: dict[str, str]) -> bool:
    """Add the report's metrics to a trained run. A result derived from other runs gets a run of its own."""
    metrics = {metric_name(key): float(value) for key, value in row.items() if value and key not in TEXT}
    tags = {key: row[key] for key in (*IDENTITY, "sources") if row[key]}
    with store.lock:
        run = store.find(row["uid"]) or (create(store, row["uid"], row["run"]) if row["sources"] else None)
        return run is not None and run.info.lifecycle_stage == "active" and update(store, run, tags, {}, metrics)


def _mirror_report(store: Store, reports: Path, title: str) -> bool:
    """One run for each different report, with its files as artifacts and its summary as metrics."""
    files = [reports / name for name in ("index.html", "runs.csv", "summary.json")]
    files += sorted(path for folder in ("tables", "figures") for path in (reports / folder).iterdir())
    uid = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:32]
    with store.lock:
        run = store.find(uid) or create(store, uid, "report")
        if run.info.status == "FINISHED" or run.info.lifecycle_stage != "active":
            return False
        for path in files:
            store.client.log_artifact(run.info.run_id, str(path), None if path.parent == reports else path.parent.name)
        tags = {"method": "report", "title": title, "dvc_experiment": os.environ.get("DVC_EXP_NAME", "")}
        summary = dict(flatten(json.loads((reports / "summary.json").read_bytes()), "/"))
        return update(store, run, {key: value for key, value in tags.items() if value}, {}, summary)
