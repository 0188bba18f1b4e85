"""Which MLflow experiment is the study's. It is never a deleted one, nor another study's of the same name."""

import os
import uuid
from itertools import count
from typing import TYPE_CHECKING

from ensemblab.runs.files import atomic
from ensemblab.study import Study
from ensemblab.tracking.tags import UID
from ensemblab.tracking.workspace import known_uids

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment, Run


def experiment_of(study: Study, client: "MlflowClient", artifacts: str | None, shared: bool) -> str:
    """The id of NAME, or else of `NAME (2)` and so on. Only a `shared` store can hold another study's."""
    asked = os.environ.get("MLFLOW_EXPERIMENT_NAME")
    name, mark = asked or study.home.name, f"ensemblab.study.{_identity(study)}"
    for number in count(1):
        candidate = name if number == 1 else f"{name} ({number})"
        experiment = client.get_experiment_by_name(candidate)
        if experiment is None:
            break
        if experiment.lifecycle_stage != "active":  # its name stays taken
            continue
        if asked or not shared or mark in experiment.tags:
            return str(experiment.experiment_id)
        if _may_join(study, client, experiment):
            client.set_experiment_tag(experiment.experiment_id, mark, "true")
            return str(experiment.experiment_id)
    tags = {"mlflow.experimentKind": "custom_model_development"} | ({mark: "true"} if shared else {})
    return client.create_experiment(candidate, artifacts, tags)


def _identity(study: Study) -> str:
    path = study.state / "identity"
    if not path.exists():
        with atomic(path) as scratch:
            scratch.write_text(uuid.uuid4().hex, encoding="utf-8")
    return path.read_text(encoding="utf-8").strip()


def _may_join(study: Study, client: "MlflowClient", experiment: "Experiment") -> bool:
    """A clone, or a study from before the marks, knows its experiment by the runs. One that nobody uses is free."""
    from mlflow.entities import ViewType

    runs = all_runs(client, experiment.experiment_id, ViewType.ALL)
    if not runs:
        return not any(key.startswith("ensemblab.study.") for key in experiment.tags)
    return not known_uids(Study.at(study.home)).isdisjoint(run.data.tags.get(UID) for run in runs)


def all_runs(client: "MlflowClient", experiment_id: str, view: int) -> list["Run"]:
    """Newest first."""
    runs = page = client.search_runs([experiment_id], run_view_type=view)
    while page.token:
        page = client.search_runs([experiment_id], run_view_type=view, page_token=page.token)
        runs.extend(page)
    return list(runs)
