"""Make an MLflow run say what a job's record says. Doing so again adds nothing."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from ensemblab.config.format1 import SECTIONS
from ensemblab.runs.live import live_files, read_live, unowned
from ensemblab.runs.record import Progress, Record
from ensemblab.study import Study
from ensemblab.tracking.store import Store
from ensemblab.tracking.tags import NAME, ROLE, TUNING, UID

if TYPE_CHECKING:
    from mlflow.entities import Run

EPOCHS_LOGGED = "ensemblab.epochs_logged"


def mirror(store: Store, progress: Progress) -> bool:
    """Returns whether anything was missing."""
    from mlflow.entities import Metric

    record, history = progress.record, progress.history
    with store.lock:
        experiment = record.environment.dvc_experiment
        run = store.find(record.uid) or create(store, record.uid, record.job.name, record.started, experiment)
        if run.info.lifecycle_stage != "active" or (run.info.status == "FINISHED" and record.status != "finished"):
            return False
        logged = int(run.data.tags.get(EPOCHS_LOGGED, 0))
        # A point's timestamp comes from the record, because MLflow drops a repeated point only if that is equal too.
        curves = [
            Metric(key, value, int(1000 * (record.started + row["seconds"])), int(row["epoch"]))
            for row in history[logged:]
            for key, value in row.items()
            if key != "epoch"
        ]
        if curves:
            store.client.log_batch(run.info.run_id, metrics=curves)
        tags = {**_tags(store, record, run), EPOCHS_LOGGED: str(max(logged, len(history)))}
        outcome, status = record.outcome, record.status.upper()
        if status == "DIVERGED":
            status, tags["diverged"] = "FAILED", "true"
        ended = outcome.finished if outcome else None
        return update(store, run, tags, params_of(record), outcome.metrics if outcome else {}, status, ended)


def params_of(record: Record) -> dict[str, str]:
    settings = {**record.job.model_dump(), "data": record.data.model_dump(exclude={"name"})}
    # The papers' methods' settings also keep the names that they have in params.yaml, such as `ine.heads`.
    settings |= {name: dict(section) for name in SECTIONS if (section := getattr(record.job, name))}
    return {key: str(value) for key, value in flatten(settings, ".") if value is not None}


def create(store: Store, uid: str, name: str, started: float | None = None, experiment: str | None = None) -> "Run":
    """Until `arrange` gives it its place, it has a name that no other run has, which names its DVC experiment."""
    title = f"{name} ({experiment}, {uid[:8]})" if experiment else name
    quoted = f'"{name}"' if "'" in name else f"'{name}'"
    if not experiment and store.client.search_runs([store.experiment_id], f"run_name = {quoted}", max_results=1):
        title = f"{name} ({uid[:8]})"
    tags = {UID: uid, NAME: name} | ({"dvc_experiment": experiment} if experiment else {})
    return store.client.create_run(store.experiment_id, int(1000 * (started or time.time())), tags, title)


def update(
    store: Store,
    run: "Run",
    tags: Mapping[str, str],
    params: Mapping[str, str],
    metrics: Mapping[str, float],
    status: str = "FINISHED",
    ended: float | None = None,
) -> bool:
    """Log what the run lacks, and its status last. Returns whether there was anything."""
    from mlflow.entities import Metric, Param, RunTag

    now, data, run_id = int(1000 * time.time()), run.data, run.info.run_id
    finite = {key: value for key, value in metrics.items() if math.isfinite(value)}
    new_metrics = [Metric(key, value, now, 0) for key, value in finite.items() if data.metrics.get(key) != value]
    new_params = [Param(key, value) for key, value in params.items() if key not in data.params]
    new_tags = [RunTag(key, value) for key, value in tags.items() if data.tags.get(key) != value]
    if new_metrics or new_params or new_tags:
        store.client.log_batch(run_id, new_metrics, new_params, new_tags)
    if run.info.status != status and status == "RUNNING":
        store.client.update_run(run_id, status)
    elif run.info.status != status:
        store.client.set_terminated(run_id, status, int(1000 * ended) if ended else now)
    return bool(new_metrics or new_params or new_tags) or run.info.status != status


def artifacts(store: Store, run: "Run", folder: str | None = None) -> set[str]:
    """The paths of all the files that the run has."""
    found = store.client.list_artifacts(run.info.run_id, folder)
    return {path for file in found for path in (artifacts(store, run, file.path) if file.is_dir else [file.path])}


def log_files(store: Store, run: "Run", files: Mapping[str, Path]) -> None:
    for name, file in files.items():
        folder = PurePosixPath(name).parent
        store.client.log_artifact(run.info.run_id, str(file), str(folder) if folder.name else None)


def mirror_live(study: Study, store: Store, seen: dict[str, tuple[int, bool]]) -> int:
    """Mirror the live files, and remove those whose job has ended. Returns how many had news.

    `seen` carries from call to call which version of each file was mirrored, and whether its job had ended.
    """
    changed = 0
    for path in live_files(study):
        try:
            with unowned(path) as ended:
                version = (path.stat().st_mtime_ns, ended)
                if seen.get(path.name) == version and not ended:
                    continue
                published = progress = read_live(path)
        except FileNotFoundError:  # another mirror has dealt with it
            continue
        except ValueError:  # from another version of ensemblab; `sync` reads its run folder instead
            path.unlink(missing_ok=True)
            continue
        if ended and progress.record.status == "running":
            progress = progress.model_copy(update={"record": progress.record.model_copy(update={"status": "killed"})})
        changed += mirror(store, progress)
        seen[path.name] = version
        if ended:
            with unowned(path) as still_ended, suppress(FileNotFoundError):
                if still_ended and read_live(path) == published:
                    path.unlink()
                    path.with_suffix(".lock").unlink()
    return changed


def flatten(tree: Mapping[str, Any], separator: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from ((f"{key}{separator}{inner}", leaf) for inner, leaf in flatten(value, separator))
        else:
            yield key, value


def _tags(store: Store, record: Record, run: "Run") -> dict[str, str]:
    job, environment = record.job, record.environment
    teacher = store.find(record.teacher_uid) if record.teacher_uid and "teacher_run_id" not in run.data.tags else None
    tags = {
        NAME: job.name,
        "method": job.method,
        "variant": job.variant,
        "dataset": job.dataset,
        "model": job.model,
        "seed": str(job.seed),
        "git_commit": environment.git_commit,
        "mlflow.source.git.commit": environment.git_commit,
        "dvc_experiment": environment.dvc_experiment,
        "teacher_run": job.teacher and job.teacher.run,
        "teacher_run_id": teacher and teacher.info.run_id,
        "device": environment.device,
        "precision": environment.precision,
        "heldout": record.heldout,
        ROLE: job.trial_name and TUNING,
    }
    return {key: str(value) for key, value in tags.items() if value}
