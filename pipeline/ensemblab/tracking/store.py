"""Open the study's MLflow experiment: in SQLite beside the study, or wherever MLFLOW_TRACKING_URI says."""

import logging
import os
import shutil
import uuid
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING
from urllib.parse import quote

from filelock import FileLock

from ensemblab.errors import UserError, without_credentials
from ensemblab.files import atomic
from ensemblab.study import Study
from ensemblab.tracking.experiment import Store
from ensemblab.tracking.mirror import report_rows, stored_records

if TYPE_CHECKING:
    from mlflow import MlflowClient

DATABASE, ARTIFACTS = "mlflow.db", "mlartifacts"
PRIVATE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_DISABLE_AGENT_HINT": "true"}
# By default one call to a server that is down blocks for four minutes. These retries wait 6 s in all.
IMPATIENT = {"TIMEOUT": "5", "MAX_RETRIES": "3", "BACKOFF_FACTOR": "1", "BACKOFF_JITTER": "0"}
ASKED_FOR, STUDY = "ensemblab.asked_for", "ensemblab.study."  # tags of experiments


def server_address() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def local_address(folder: Path) -> str:
    return f"sqlite:///{quote(bytes(folder / DATABASE))}"


def open_store(study: Study) -> Store:
    impatient = {f"MLFLOW_HTTP_REQUEST_{name}": value for name, value in IMPATIENT.items()}
    os.environ.update({**impatient, **os.environ, **PRIVATE}, MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true")
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.CRITICAL)  # its messages can hold the address, password and all
    address = server_address() or local_address(study.home)
    shared = address != local_address(study.home)
    # Anchored at the study, because a queued experiment's working folder is deleted after it.
    artifacts = None if address.startswith(("http", "databricks")) else (study.home / ARTIFACTS).as_uri()
    with (lock := FileLock(study.state / "locks" / "mlflow", timeout=120)):
        if not shared and not (study.home / DATABASE).exists():
            with TemporaryDirectory() as folder, atomic(study.home / DATABASE) as scratch:  # half a schema is useless
                MlflowClient(local_address(Path(folder)))
                shutil.copyfile(Path(folder, DATABASE), scratch)
        client = MlflowClient(address)
        own = None if shared else study.home / ARTIFACTS
        return Store(client, _experiment(study, client, artifacts, shared), lock, own)


def _experiment(study: Study, client: "MlflowClient", artifacts: str | None, shared: bool) -> str:
    """The study's experiment, even if a user renamed it. A new one is NAME, or `NAME (2)` if that is taken."""
    asked = os.environ.get("MLFLOW_EXPERIMENT_NAME")
    name, mark = asked or study.home.name, ASKED_FOR if asked else STUDY + _identity(study)
    if not asked:
        listed = client.search_experiments(filter_string=f"tags.`{mark}` = 'true'" if shared else None)
        found = [each for each in listed if shared or each.artifact_location.endswith(f"/{ARTIFACTS}")]
        if own := [each for each in found if shared or ASKED_FOR not in each.tags]:
            return str(min(own, key=lambda each: (each.name != name, each.creation_time)).experiment_id)
    for number in count(1):
        candidate = name if number == 1 else f"{name} ({number})"
        if (experiment := client.get_experiment_by_name(candidate)) is None:
            break
        if experiment.lifecycle_stage != "active":  # its name stays taken
            continue
        if asked or not shared:
            return str(experiment.experiment_id)
        # A clone knows its experiment by the runs, and an experiment that no study uses is free.
        theirs, home = Store(client, experiment.experiment_id, FileLock("")).runs(), Study.at(study.home)
        ours = {run.uid for run in stored_records(home).values()} | {row["uid"] for row in report_rows(home.reports)}
        if ours & theirs.keys() or not (theirs or any(key.startswith(STUDY) for key in experiment.tags)):
            client.set_experiment_tag(experiment.experiment_id, mark, "true")
            return str(experiment.experiment_id)
    tags = {"mlflow.experimentKind": "custom_model_development", mark: "true"}
    return client.create_experiment(candidate, artifacts, tags)


def _identity(study: Study) -> str:
    if not (path := study.state / "identity").exists():
        with atomic(path) as scratch:
            scratch.write_text(uuid.uuid4().hex, encoding="utf-8")
    return path.read_text(encoding="utf-8").strip()


def reason(error: BaseException) -> str:
    """One line, without passwords or the SQL statement that SQLAlchemy appends."""
    line = without_credentials(" ".join(str(error).partition("[SQL:")[0].partition("(Background on")[0].split()))
    if isinstance(error, UserError | OSError) or server_address():
        return line[:400]
    return f"{line[:400]}. If {DATABASE} is damaged, restore a backup, or move it aside and run `ensemblab sync`"
