"""Mirror a study's results into MLflow: its run folders, its running jobs, tuning's searches and its report."""

import csv
import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from ensemblab.config.format1 import SECTIONS
from ensemblab.config.plan import read_choices, read_plan
from ensemblab.config.specs import OWN
from ensemblab.errors import UserError
from ensemblab.runs.folder import Record, Row, read_run
from ensemblab.runs.live import live_files, read_live, unowned
from ensemblab.study import Study
from ensemblab.tracking.experiment import EXPERIMENTS, NAME, PARENT, SOURCES, TEACHER, Run, Store, valid_key

EPOCHS_LOGGED, UPLOADED = "ensemblab.epochs_logged", "ensemblab.page"
RECORDS = ("runs/*/*/*/*/run.json", "tuning/*/*/*/*/run.json")
IDENTITY = ("method", "variant", "dataset", "model", "seed", "arm", "sources")
TEXT = (*IDENTITY, "run", "uid", "precision", "status")  # the columns of runs.csv that are no metrics
# The names of final scores. MLflow's table shows a metric's highest step, so a curve of such a name would hide one.
FINAL = r"(test|total|parameters|flops|latency|shift|ood)_|val_(balanced_accuracy|accuracy|nll)|lr_used|networks"


def curve_name(column: str) -> str:
    """What a column of history.csv is called in MLflow."""
    return valid_key(f"{column}_by_epoch" if re.match(FINAL, column) else column)


def metric_name(column: str) -> str:
    """What a column of runs.csv is called in MLflow."""
    renamed = {"epochs": "total_epochs", "seconds": "total_seconds", "lr": "lr_used"}
    as_they_are = ("val_", "parameters_", "networks", "flops_", "latency_", "shift", "ood_")
    return renamed.get(column) or (column if column.startswith(as_they_are) else f"test_{column}")


def stored_records(study: Study) -> dict[Path, Record]:
    records = {}
    for path in sorted(path for pattern in RECORDS for path in study.root.glob(pattern)):
        with suppress(UserError, FileNotFoundError):  # a stage may be replacing it
            records[path.parent] = read_run(path.parent).record
    return records


def mirror_folders(study: Study, store: Store, experiment: str | None) -> None:
    """`experiment` is the DVC experiment whose results these are."""
    records = stored_records(study)
    for folder, record in records.items():
        run, ended = store.known.get(record.uid), record.outcome and int(1000 * record.outcome.finished)
        if not run or (run.active and (run.ended != ended or NAME not in run.tags)):  # the end time is logged last
            mirror_run(store, record, read_run(folder).history())
    with suppress(UserError):  # there may be no plan
        _mirror_searches(study, store, [record for record in records.values() if record.job.trial_name], experiment)
    if uid := report_uid(study.reports):
        _mirror_report(store, study.reports, uid, experiment)


@contextmanager
def mirroring_live(study: Study, store: Store) -> Iterator[None]:
    """`store.writing`, with the running jobs. A live file is removed once its job has ended and MLflow has it all."""
    done: dict[Path, Any] = {}
    with store.writing():
        for path in live_files(study):
            try:
                with unowned(path) as ended:
                    progress = read_live(path)
            except (FileNotFoundError, ValueError):  # of another version of ensemblab; its run folder is read instead
                path.unlink(missing_ok=True)
                continue
            killed = {"status": "killed"} if ended and progress.record.status == "running" else {}
            mirror_run(store, progress.record.model_copy(update=killed), progress.history)
            done |= {path: progress} if ended else {}
        yield
    for path, progress in done.items():
        with unowned(path) as ended, suppress(FileNotFoundError):
            if ended and read_live(path) == progress:
                path.unlink()
                path.with_suffix(".lock").unlink()


def mirror_run(store: Store, record: Record, history: list[Row]) -> None:
    job, environment, outcome = record.job, record.environment, record.outcome
    run = store.ensure(record.uid, job.name, environment.dvc_experiment, record.started)
    if not run.active or (run.status == "FINISHED" and not outcome):
        return
    logged = int(run.tags.get(EPOCHS_LOGGED, 0))
    # A point's timestamp comes from the record, because MLflow drops a repeated point only if that is equal too.
    run.log_points(
        (curve_name(key), value, int(1000 * (record.started + row["seconds"])), int(row["epoch"]))
        for row in history[logged:]
        for key, value in row.items()
        if key != "epoch"
    )
    tags = {
        **job.model_dump(include={"method", "variant", "dataset", "model", "seed"}),
        **environment.model_dump(include={"git_commit", "dvc_experiment", "device", "precision"}),
        NAME: job.name,
        EPOCHS_LOGGED: max(logged, len(history)),
        "mlflow.source.git.commit": environment.git_commit,
        "teacher_run": " ".join(job.taught_by),
        TEACHER: record.teacher_uid,
        "heldout": record.heldout,
        "diverged": "true" if record.status == "diverged" else None,
    }
    settings = {**job.model_dump(), "data": record.data.model_dump(exclude={"name"})}
    # The papers' methods' settings also keep the names that they have in params.yaml, such as `ine.heads`.
    for section, names in SECTIONS.items():
        if section in job.code.lower() and not job.code.startswith(OWN):
            settings[section] = {name: job.settings.get(setting) for name, setting in names.items()}
    run.update(_as_text(tags), _as_text(dict(_flatten(settings, "."))), outcome.metrics if outcome else {})
    run.set_status(record.status.replace("diverged", "failed").upper(), outcome.finished if outcome else None)


def _mirror_searches(study: Study, store: Store, trials: list[Record], experiment: str | None) -> None:
    """A run for each arm's search, with the winner's settings and scores, and with the trials nested under it."""
    choices = read_choices(plan := read_plan(study), study)
    searches = {(run.id, run.tags.get("chosen")): run for run in store.known.values()}
    for search in (search for search in plan.searches if search.arm in choices):
        index, tried = choices[search.arm].winner, [each for each in trials if plan.search_for(each.job) is search]
        for winner in (each for each in tried if each.job.name == f"{search.arm}/trial{index + 1}"):
            run = searches.get((store.known[winner.uid].tags.get(PARENT, ""), winner.job.name))
            run = run or store.ensure(f"{winner.uid}-chosen", f"{search.arm}/tuning", experiment)
            scores = winner.outcome.metrics if winner.outcome else {}
            run.update({"method": "tuning", "chosen": winner.job.name}, _as_text(search.points[index]), scores)
            run.set_status("FINISHED")
            for trial in tried:
                store.known[trial.uid].update({PARENT: run.id})


def report_rows(reports: Path) -> list[dict[str, str]]:
    path = reports / "runs.csv"
    rows = list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []))
    if any(not row.get("uid") or not row.get("run") for row in rows):
        raise UserError(f"{path} is not as the report wrote it. Run `dvc repro`.")
    return rows


def report_uid(reports: Path) -> str | None:
    """None without a report, as in a clone that has not pulled index.html."""
    files = [reports / name for name in ("index.html", "runs.csv", "summary.json")]
    others = [
        reports / "tuning.csv",
        reports / "best.json",
        *sorted([*reports.glob("tables/*"), *reports.glob("figures/*")]),
    ]
    return digest(files + others) if all(file.exists() for file in files) else None


def digest(files: list[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.is_file())).hexdigest()[:32]


def _mirror_report(store: Store, reports: Path, uid: str, experiment: str | None) -> None:
    """Each different report gets one run. So does a row that averages other runs, such as the deep ensemble."""
    rows, ids = {row["run"]: row for row in report_rows(reports)}, {}
    for name, row in rows.items():
        if row["sources"]:
            store.ensure(row["uid"], name, experiment).set_status("FINISHED")
        metrics = {}
        for key in row.keys() - TEXT:
            with suppress(ValueError):
                metrics[metric_name(key)] = float(row[key])
        if run := store.known.get(row["uid"]):
            sources = " ".join(rows[source]["uid"] for source in row["sources"].split() if source in rows)
            run.update(_as_text({key: row.get(key) for key in IDENTITY} | {NAME: name, SOURCES: sources}), {}, metrics)
            ids[name] = run.id
    run = store.ensure(uid, "report", experiment)
    if run.lacks_files() or (run.active and UPLOADED not in run.tags):
        _upload(store, reports, run, ids)
    experiments = dict.fromkeys([*run.tags.get(EXPERIMENTS, "").split(), *filter(None, [experiment])])
    means = json.loads((reports / "summary.json").read_bytes())
    means |= {
        f"best.{name}": each
        for path in reports.glob("best.json")
        for name, each in json.loads(path.read_bytes()).items()
    }
    summary = _flatten(means, "/")
    tags = _as_text({NAME: "report", "method": "report", UPLOADED: "true", EXPERIMENTS: " ".join(experiments)})
    run.update(tags, {}, {key: float(value) for key, value in summary if isinstance(value, int | float)})
    run.set_status("FINISHED")


def _upload(store: Store, reports: Path, run: Run, ids: dict[str, str]) -> None:
    """The page gets frame.js, which makes its links work in MLflow's frame."""
    prefix = urlsplit(store.client.tracking_uri).path.rstrip("/") if store.client.tracking_uri[:4] == "http" else ""
    facts = json.dumps({"prefix": prefix, "experiment": store.experiment_id, "report": run.id, "runs": ids})
    facts = facts.replace("<", "\\u003c")
    script = f"<script>const mlflow = {facts};\n{Path(__file__).with_name('frame.js').read_text('utf-8')}</script>"
    names = ["runs.csv", "comparisons.csv", "tuning.csv", "predictions.csv", "summary.json", "best.json"]
    names += ["labels.html", "tables/*", "figures/*"]
    with TemporaryDirectory() as folder:
        for file in (file for name in names for file in reports.glob(name) if file.is_file()):
            (copy := Path(folder, file.relative_to(reports))).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        Path(folder, "index.html").write_bytes((reports / "index.html").read_bytes() + script.encode())
        run.log_files(Path(folder))


def _as_text(values: Mapping[str, object]) -> dict[str, str]:
    return {key: str(value) for key, value in values.items() if value not in (None, "")}


def _flatten(tree: Mapping[str, Any], separator: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from ((f"{key}{separator}{inner}", leaf) for inner, leaf in _flatten(value, separator))
        else:
            yield key, value
