"""Addresses within MLflow's UI, and the saved views that make its table and charts show a study."""

import json
from typing import Any
from urllib.parse import quote

from ensemblab.tracking.store import Store
from ensemblab.tracking.tags import CURRENT, ROLE

TRAINING = "workflowType=machine_learning"  # or MLflow's pages are about language models
CURRENT_RUNS = f"tags.{ROLE} = '{CURRENT}'"
STUDENTS = f"{CURRENT_RUNS} AND metrics.kl_teacher_student > -1"
METRICS = [f"metrics.`{name}`" for name in ("test_accuracy", "val_accuracy", "test_nll")]
IDENTITY = [f"tags.`{name}`" for name in ("dataset", "model", "method", "variant", "seed")]
RUN_NAME = "attributes.`Run Name`"


def run_link(store: Store, run_id: str, file: str | None = None) -> str:
    tab = f"/artifacts/{quote(file)}" if file else ""
    return f"#/experiments/{store.experiment_id}/runs/{run_id}{tab}?{TRAINING}"


def view_link(store: Store, view: str) -> str:
    mode = "&compareRunsMode=CHART" * (view == "kl")
    return f"#/experiments/{store.experiment_id}/runs?{TRAINING}&viewStateShareKey={view}{mode}"


def save_views(store: Store, groups: list[str], sweeps: dict[str, list[str]]) -> None:
    """`groups` are the values of that tag among the current runs, and `sweeps` has each sweep's keys."""
    views = {
        "runs": ("Current runs", _table(CURRENT_RUNS, [*METRICS[:2], *IDENTITY, METRICS[2]])),
        "accuracy": ("Accuracy by method", _accuracy(groups)),
        "kl": ("KL curves", _kl_curves()),
    }
    for name, keys in sweeps.items():
        columns = [*(f"params.`{key}`" for key in keys), "tags.`rank`", METRICS[1], "metrics.`val_nll`", *IDENTITY]
        flat = {"orderByKey": columns[0], "orderByAsc": True}  # sorting undoes the nesting
        views[f"sweep-{name}"] = f"Sweep {name}", _table(f"tags.`sweep.{name}` != ''", columns) | flat
    saved = store.client.get_experiment(store.experiment_id)
    for view, (title, state) in views.items():
        key = f"mlflow.sharedViewState.{view}"
        value = json.dumps({"name": title, "createdAt": saved.creation_time or 0, "state": json.dumps(state)})
        if saved.tags.get(key) != value:
            store.client.set_experiment_tag(store.experiment_id, key, value)


def _table(runs: str, columns: list[str]) -> dict[str, Any]:
    return {
        "searchFilter": runs,
        "selectedColumns": columns,
        "columnOrder": [RUN_NAME, "runDateAndNestInfo", *columns],
        "columnWidths": {RUN_NAME: 380} | dict.fromkeys(columns, 115),
        "runsHiddenMode": "SHOW_ALL",
    }


def _accuracy(groups: list[str]) -> dict[str, Any]:
    # Teachers have had only a part of the budget. They have no row in the report, and so no total_epochs.
    return (
        _table(f"{CURRENT_RUNS} AND metrics.total_epochs > 0", METRICS)
        | {
            "orderByKey": "tags.`group`",  # so that a page of 100 runs cuts at most one group short
            "orderByAsc": True,
            "groupBy": {"aggregateFunction": "average", "groupByKeys": [{"mode": "tag", "groupByData": "group"}]},
            "groupsExpanded": {f"tag.group.{group}": False for group in groups[:100]},
        }
    )


def _kl_curves() -> dict[str, Any]:
    charts = [
        {"uuid": key, "type": "LINE", "metricKey": key, "metricSectionId": "kl", "runsCountToCompare": 100}
        | {"xAxisKey": "step", "scaleType": "linear", "lineSmoothness": 0, "useGlobalXaxisKey": True}
        for key in ("kl_teacher_student", "kl_between_students")
    ]
    section = {"uuid": "kl", "name": "KL divergence by epoch", "display": True, "columns": 2}
    layout = {"compareRunCharts": charts, "compareRunSections": [section], "chartsSearchFilter": "kl_"}
    return _table(STUDENTS, METRICS) | layout
