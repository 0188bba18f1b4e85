"""Links within MLflow's pages, and the saved views that make its table and charts show a study."""

import html
import json
import re
from typing import Any

from ensemblab.tracking.experiment import SHARED, SWEEP, VIEW, Run, Store, allowed_changes, valid_key

MODE = "workflowType=machine_learning"  # or MLflow's pages are about language models
CURRENT, RUN_NAME = "tags.role = 'current'", "attributes.`Run Name`"
TEST, VAL, NLL = "metrics.`test_accuracy`", "metrics.`val_accuracy`", "metrics.`test_nll`"
IDENTITY = [f"tags.`{name}`" for name in ("dataset", "model", "method", "variant", "seed")]


def run_link(run: Run, file: str | None = None) -> str:
    return f"#/experiments/{run.store.experiment_id}/runs/{run.id}{f'/artifacts/{file}' if file else ''}?{MODE}"


def view_link(store: Store, view: str) -> str:
    charts = "&compareRunsMode=CHART" if view == "kl" else ""
    return f"#/experiments/{store.experiment_id}/runs?{MODE}&viewStateShareKey={valid_key(view)}{charts}"


def link(run: Run, file: str | None = None) -> str:
    """In Markdown, to a run or to one of its files."""
    words = html.escape(" ".join((file or run.name).split()))
    words = re.sub(r"[\\`*_\[\]~|$:]", lambda sign: f"&#{ord(sign[0])};", words)
    return f"[{words}]({run_link(run, file)})" if run.active else f"{words} (deleted from MLflow)"


def links(runs: list[Run]) -> str:
    return ", ".join(map(link, runs[:20])) + (f" and {len(runs) - 20} more" if runs[20:] else "")


def save_study_views(store: Store, groups: list[str]) -> None:
    """`groups` are the values of that tag among the current runs."""
    # Teachers have had only a part of the budget. They have no row in the report, and so no total_epochs.
    accuracy = _table(f"{CURRENT} AND metrics.total_epochs > 0", [TEST, VAL, NLL], "tags.`group`") | {
        "groupBy": {"aggregateFunction": "average", "groupByKeys": [{"mode": "tag", "groupByData": "group"}]},
        "groupsExpanded": {f"tag.group.{group}": False for group in groups[:100]},
    }
    chart = {"type": "LINE", "metricSectionId": "kl", "runsCountToCompare": 100, "xAxisKey": "step"}
    keys = ("kl_teacher_student", "kl_between_students")
    kl = _table(f"{CURRENT} AND metrics.kl_teacher_student > -1", [TEST, VAL, NLL]) | {
        "compareRunCharts": [chart | {"uuid": key, "metricKey": key} for key in keys],
        "compareRunSections": [{"uuid": "kl", "name": "KL divergence by epoch", "display": True, "columns": 2}],
        "chartsSearchFilter": "kl_",
    }
    _save(store, "runs", "Current runs", _table(CURRENT, [TEST, VAL, *IDENTITY, NLL]))
    _save(store, "accuracy", "Accuracy by method", accuracy)
    _save(store, "kl", "KL curves", kl)


def save_sweep_view(store: Store, name: str, keys: list[str]) -> None:
    """The sweep comes first, then its points by rank, then the runs that differ between them."""
    columns = ["tags.`rank`", *(f"params.`{valid_key(key)}`" for key in keys), VAL, "metrics.`val_nll`", *IDENTITY]
    view = _table(f"tags.`{valid_key(SWEEP + name)}` != '{SHARED}'", columns, "tags.`ensemblab.order`")
    _save(store, f"sweep-{name}", f"Sweep {name}", view)


def _table(runs: str, columns: list[str], order: str | None = None) -> dict[str, Any]:
    return {
        "searchFilter": runs,
        "selectedColumns": columns,
        "columnOrder": [RUN_NAME, "runDateAndNestInfo", *columns],
        "columnWidths": {RUN_NAME: 380} | dict.fromkeys(columns, 115),
        "runsHiddenMode": "SHOW_ALL",
    } | ({"orderByKey": order, "orderByAsc": True} if order else {})


def _save(store: Store, key: str, title: str, view: dict[str, Any]) -> None:
    saved = store.client.get_experiment(store.experiment_id)
    wanted = json.dumps({"name": title, "createdAt": saved.creation_time, "state": json.dumps(view)})
    for tag in allowed_changes(saved.tags, {VIEW + valid_key(key): wanted}).items():
        store.client.set_experiment_tag(store.experiment_id, *tag)
