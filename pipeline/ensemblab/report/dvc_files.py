"""What `dvc metrics` and `dvc plots` read: metrics/, summary.json and curves/."""

import csv
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ensemblab.analysis.arms import Arm
from ensemblab.analysis.curves import curve, own_runs
from ensemblab.analysis.findings import Findings

# A history's column, and what it adds to the name of its series.
_ACCURACY = {"heldout_accuracy": "", "average_accuracy": " average", "ensemble_accuracy": " ensemble"}
_KL = {"kl_teacher_student": " teacher to heads", "kl_between_students": " between heads"}

_TEMPLATE = {
    "$schema": "https://vega.github.io/schema/vega-lite/v5.json",
    "data": {"values": "<DVC_METRIC_DATA>"},
    "title": "<DVC_METRIC_TITLE>",
    "width": 520,
    "height": 320,
    "layer": [
        {"mark": "line", "encoding": {"strokeDash": {"field": "rev", "type": "nominal"}}},
        {"mark": {"type": "circle", "size": 14, "tooltip": {"content": "data"}}},
    ],
    "encoding": {
        "x": {
            "field": "<DVC_METRIC_X>",
            "type": "quantitative",
            "title": "<DVC_METRIC_X_LABEL>",
            "axis": {"format": "d", "labelExpr": "datum.value % 1 ? '' : datum.label", "tickMinStep": 1},
        },
        "y": {
            "field": "<DVC_METRIC_Y>",
            "type": "quantitative",
            "title": "<DVC_METRIC_Y_LABEL>",
            "scale": {"zero": False},
        },
        "color": {
            "field": "series",
            "type": "nominal",
            "scale": {"scheme": "tableau20"},
            "legend": {"labelLimit": 360},
        },
    },
}


def write_summary(findings: Findings, path: Path) -> None:
    """No timings, so that `dvc metrics diff` is silent unless a result changed."""
    summary: dict[str, dict[str, dict[str, dict[str, float]]]] = {}
    for arm in findings.every_arm:
        summary.setdefault(arm.setting.dataset, {}).setdefault(arm.setting.model, {})[arm.key] = _summary(arm)
    _write_json(summary, path)


def write_metrics(findings: Findings, folder: Path) -> None:
    """The summary again, in a file for each arm: `dvc metrics show` gives a file a row, and every key a column."""
    for arm in findings.every_arm:
        path = folder / f"{arm.name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        _write_json(_summary(arm), path)


def _summary(arm: Arm) -> dict[str, float]:
    if arm.diverged:
        return {"diverged": len(arm.diverged)}
    accuracy = arm.spread("accuracy")
    values = {
        "accuracy": accuracy.mean,
        "accuracy_sd": accuracy.sd,
        "nll": arm.spread("nll").mean,
        **{name: arm.spread(name).mean for name in ("val_accuracy", "shift_accuracy", "ood_auroc") if arm.has(name)},
        "n": accuracy.n,
    }
    return {key: value for key, value in values.items() if value is not None}


def write_curves(findings: Findings, folder: Path) -> None:
    _write_means(findings, _ACCURACY, "heldout_accuracy", folder / "accuracy.csv")
    _write_means(findings, _KL, "kl", folder / "kl.csv")
    _write_json(_TEMPLATE, folder / "template.json")


def _write_means(findings: Findings, columns: Mapping[str, str], quantity: str, path: Path) -> None:
    rows: list[Iterable[object]] = [("epoch", quantity, "series")]
    for arm in findings.arms:
        for column, suffix in columns.items() if arm.trained else ():
            found = curve(findings.histories, own_runs(arm), column)
            rows += [(int(x), float(y), arm.name + suffix) for x, y in zip(found.x, found.mean, strict=True)]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def _write_json(content: Mapping[str, Any], path: Path) -> None:
    path.write_bytes(f"{json.dumps(content, indent=2, allow_nan=False)}\n".encode())
