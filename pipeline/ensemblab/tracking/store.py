"""Open the study's MLflow store: SQLite beside the study, or the server that MLFLOW_TRACKING_URI names."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast
from urllib.parse import unquote

from filelock import FileLock

from ensemblab.errors import UserError, warn, without_credentials
from ensemblab.study import Study
from ensemblab.tracking.database import ARTIFACTS, FILE, address_of, create_database, diagnosing, relocate
from ensemblab.tracking.deadline import Deadlined
from ensemblab.tracking.experiment import all_runs, experiment_of
from ensemblab.tracking.tags import UID as UID

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

# By default one call to a server that is down blocks for four minutes. These retries wait 6 s in all,
# or for as long as a busy server's Retry-After asks.
IMPATIENT = {
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0",
}
PRIVATE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_DISABLE_AGENT_HINT": "true"}
ANSWER = 15.0  # seconds that a server may take over one call, with its retries


@dataclass(frozen=True)
class Store:
    """Hold `lock` from looking a run up until it is written, so that two writers never both create it.

    `relocated` counts the experiments that opening the store found pointing at a former folder of the study.
    """

    client: "MlflowClient"
    experiment_id: str
    lock: FileLock
    relocated: int = 0

    def find(self, uid: str) -> "Run | None":
        """The run with this uid, even if a user has deleted it."""
        from mlflow.entities import ViewType

        found = self.client.search_runs([self.experiment_id], f"tags.`{UID}` = '{uid}'", ViewType.ALL, max_results=1)
        return found[0] if found else None

    def runs(self) -> dict[str, "Run"]:
        """What `find` gives for every uid, oldest first."""
        from mlflow.entities import ViewType

        runs = reversed(all_runs(self.client, self.experiment_id, ViewType.ALL))
        return {run.data.tags[UID]: run for run in runs if UID in run.data.tags}


def server_address() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def local_address(study: Study) -> str:
    return address_of(study.home / FILE)


def open_store(study: Study, answer: float | None = None, total: float = math.inf) -> Store:
    """A server gets `answer` seconds for a call, and `total` for all that is asked of this store."""
    os.environ.update({**IMPATIENT, **os.environ, **PRIVATE})
    from mlflow import MlflowClient

    address = server_address() or local_address(study)
    remote, shared = address.startswith(("http", "databricks")), address != local_address(study)
    if not remote:
        from mlflow.store.db import utils as database

        database.MAX_RETRY_COUNT = 1  # by default, an unreachable database is tried for nearly two minutes
    logging.getLogger("mlflow").setLevel(logging.CRITICAL)  # its messages can hold the address, password and all
    os.environ.update(MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true", MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false")
    lock = FileLock(study.state / "locks" / "mlflow", timeout=120)
    with lock, with_remedies(study):
        if not shared and not (study.home / FILE).exists():
            create_database(study.home / FILE)
        client = MlflowClient(address)
        if not address.startswith("sqlite"):
            client = cast(MlflowClient, Deadlined(client, answer or ANSWER, total))
        in_database = address.startswith(("sqlite", "postgresql", "mysql", "mssql"))
        relocated = relocate(address, study.home, shared) if in_database else 0
        # Anchored at the study, because a queued experiment's working folder is deleted after it.
        artifacts = None if remote else (study.home / ARTIFACTS).as_uri()
        return Store(client, experiment_of(study, client, artifacts, shared), lock, relocated)


def with_remedies(study: Study) -> AbstractContextManager[None]:
    """Damage can show at any call, so all use of a store belongs in this block."""
    address = server_address() or local_address(study)
    file = address.removeprefix("sqlite:///")
    return diagnosing(Path(unquote(file)).absolute() if file != address else None)


def reason(error: BaseException | str) -> str:
    """One line, without passwords or the SQL statement that SQLAlchemy appends."""
    line = without_credentials(" ".join(str(error).partition("[SQL:")[0].partition("(Background on")[0].split()))
    return line if isinstance(error, UserError) else line[:300]


def outage(error: BaseException | str) -> str:
    return f"MLflow was not updated ({reason(error)}). No result is lost: `ensemblab sync` fills the gap."


@contextmanager
def forgiving() -> Iterator[None]:
    """MLflow is a mirror, so whatever goes wrong with it is worth a warning and no more."""
    try:
        yield
    except Exception as error:
        warn(outage(error))
