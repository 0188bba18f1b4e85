"""A report in MLflow: its rows as metrics of the runs, and a run of its own with its files."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from ensemblab.tracking import frame
from ensemblab.tracking.mirror import artifacts, create, flatten, log_files, update
from ensemblab.tracking.store import Store
from ensemblab.tracking.tags import EXPERIMENTS, NAME, PAGE, REPORT, SOURCES, UID
from ensemblab.tracking.workspace import digest, report_files, report_rows

if TYPE_CHECKING:
    from mlflow.entities import Run

IDENTITY = ("method", "variant", "dataset", "model", "seed")
TEXT = (*IDENTITY, "arm", "run", "uid", "sources", "precision", "status")


def metric_name(column: str) -> str:
    """What a column of runs.csv is called in MLflow."""
    if column in ("epochs", "seconds"):
        return f"total_{column}"
    if column == "lr":  # `lr` is the curve
        return "lr_used"
    as_they_are = ("val_", "parameters_", "networks", "flops_", "latency_", "shift", "ood_")
    return column if column.startswith(as_they_are) else f"test_{column}"


def mirror_report(store: Store, reports: Path, title: str, experiment: str | None) -> int:
    """One run for each different report. `experiment` is the DVC experiment that gave it. Returns the updates."""
    if not (files := report_files(reports)):
        return 0
    with store.lock:
        changed, ids = _mirror_rows(store, reports, experiment)
        run = store.find(uid := digest(files)) or create(store, uid, REPORT, None, experiment)
        if run.info.lifecycle_stage != "active":
            return changed
        experiments = dict.fromkeys([*run.data.tags.get(EXPERIMENTS, "").split(), *filter(None, [experiment])])
        tags = {NAME: REPORT, "method": REPORT, "title": title, EXPERIMENTS: " ".join(experiments)}
        tags[PAGE], logged = _log_files(store, run, reports, ids)
        summary = flatten(json.loads((reports / "summary.json").read_bytes()), "/")
        metrics = {key: value for key, value in summary if isinstance(value, int | float)}
        updated = update(store, run, {key: value for key, value in tags.items() if value}, {}, metrics)
        return changed + (updated or logged)


def renew_reports(store: Store) -> int:
    """Bring up to date, from their own artifacts, the reports that an earlier release logged."""
    changed = 0
    for run in store.client.search_runs([store.experiment_id], f"tags.method = '{REPORT}'"):
        if PAGE in run.data.tags or UID not in run.data.tags:
            continue
        if not (names := artifacts(store, run)) >= {"index.html", "runs.csv", "summary.json"}:
            continue
        with TemporaryDirectory() as folder, store.lock:
            for name in names:
                store.client.download_artifacts(run.info.run_id, name, folder)
            rows, ids = _mirror_rows(store, Path(folder), run.data.tags.get("dvc_experiment"))
            page, _ = _log_files(store, run, Path(folder), ids)
            changed += rows + update(store, run, {NAME: REPORT, PAGE: page}, {}, {})
    return changed


def _mirror_rows(store: Store, reports: Path, experiment: str | None) -> tuple[int, dict[str, str]]:
    """Add the report's metrics to the trained runs. A result derived from other runs gets a run of its own.

    Returns the number of updates, and the id of each row's run.
    """
    rows = report_rows(reports)
    uids, changed, ids = {row["run"]: row["uid"] for row in rows}, 0, {}
    for row in rows:
        sources = row["sources"].split()
        run = store.find(row["uid"]) or (create(store, row["uid"], row["run"], None, experiment) if sources else None)
        if run is None or run.info.lifecycle_stage != "active":
            continue
        metrics = {}
        for key in row.keys() - TEXT:
            with suppress(ValueError):
                metrics[metric_name(key)] = float(row[key])
        tags = {key: row.get(key) for key in (*IDENTITY, "arm", "sources")}
        tags |= {NAME: row["run"], SOURCES: " ".join(uids[name] for name in sources if name in uids)}
        status = "FINISHED" if sources else run.info.status
        changed += update(store, run, {key: value for key, value in tags.items() if value}, {}, metrics, status)
        ids[row["run"]] = run.info.run_id
    return changed, ids


def _log_files(store: Store, run: "Run", reports: Path, ids: dict[str, str]) -> tuple[str, bool]:
    """Log what the run lacks. Returns the digest of what the page was given, and whether anything was logged."""
    page = frame.without_script((reports / "index.html").read_text(encoding="utf-8"))
    files = {path.relative_to(reports).as_posix(): path for path in report_files(reports)}
    files |= frame.linked_files(page, reports)
    script = frame.script(store, run.info.run_id, ids, frame.linked_files(page, reports))
    version = hashlib.sha256(script.encode()).hexdigest()[:16]
    present = artifacts(store, run) - ({"index.html"} if run.data.tags.get(PAGE) != version else set())
    with TemporaryDirectory() as folder:
        files["index.html"] = Path(folder, "index.html")
        files["index.html"].write_bytes((page + script).encode())
        log_files(store, run, {name: file for name, file in files.items() if name not in present})
    return version, not present.issuperset(files)
