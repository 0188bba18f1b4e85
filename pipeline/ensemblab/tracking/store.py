"""Open the study's MLflow store: SQLite beside the study, or the server that MLFLOW_TRACKING_URI names."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from filelock import FileLock

from ensemblab.errors import warn, without_credentials
from ensemblab.results.files import atomic
from ensemblab.study import Study

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

UID = "ensemblab.uid"
# By default one call to a server that is down blocks for four minutes.
IMPATIENT = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "5", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
PRIVATE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_DISABLE_AGENT_HINT": "true"}


@dataclass(frozen=True)
class Store:
    """Hold `lock` from looking a run up until it is written, so that two writers never both create it."""

    client: "MlflowClient"
    experiment_id: str
    lock: FileLock

    def find(self, uid: str) -> "Run | None":
        """The run with this uid, even if a user has deleted it."""
        from mlflow.entities import ViewType

        found = self.client.search_runs([self.experiment_id], f"tags.`{UID}` = '{uid}'", ViewType.ALL, max_results=1)
        return found[0] if found else None


def server_address() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def local_address(study: Study) -> str:
    return f"sqlite:///{study.home / 'mlflow.db'}"


def open_store(study: Study) -> Store:
    os.environ.update({**IMPATIENT, **os.environ, **PRIVATE})
    from mlflow import MlflowClient

    if not (server_address() or "").startswith("http"):
        from mlflow.store.db import utils as database

        database.MAX_RETRY_COUNT = 1  # by default, an unreachable database is tried for nearly two minutes
    logging.getLogger("mlflow").setLevel(logging.CRITICAL)  # its messages can hold the address, password and all
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
    lock = FileLock(study.state / "locks" / "mlflow", timeout=120)
    with lock:
        if not server_address() and not (study.home / "mlflow.db").exists():
            with atomic(study.home / "mlflow.db") as scratch:  # half a schema would be useless for good
                scratch.unlink(missing_ok=True)
                _create_database(f"sqlite:///{scratch}")
        client = MlflowClient(server_address() or local_address(study))
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or study.home.name
        if experiment := client.get_experiment_by_name(name):
            if experiment.lifecycle_stage != "active":  # its name stays taken, and it accepts no runs
                client.restore_experiment(experiment.experiment_id)
            return Store(client, experiment.experiment_id, lock)
        # Anchored at the study, because a queued experiment's working folder is deleted after it.
        remote = (server_address() or "").startswith(("http", "databricks"))
        artifacts = None if remote else (study.home / "mlartifacts").as_uri()
        tags = {"mlflow.experimentKind": "custom_model_development"}
        return Store(client, client.create_experiment(name, artifacts, tags), lock)


def _create_database(address: str) -> None:
    from mlflow.store.db.utils import _initialize_tables
    from sqlalchemy import NullPool, create_engine, event

    engine = create_engine(address, poolclass=NullPool)
    # Dozens of migrations each wait for the disk otherwise. The finished file is synced once.
    event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous = OFF"))
    _initialize_tables(engine)


def outage(error: BaseException | str) -> str:
    reason = without_credentials(" ".join(str(error).split()))[:300]
    return f"MLflow was not updated ({reason}). No result is lost: `ensemblab sync` fills the gap."


@contextmanager
def forgiving() -> Iterator[None]:
    """MLflow is a mirror, so whatever goes wrong with it is worth a warning and no more."""
    try:
        yield
    except Exception as error:
        warn(outage(error))
