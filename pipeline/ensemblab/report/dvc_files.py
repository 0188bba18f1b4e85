"""What `dvc metrics` and `dvc plots` read: metrics/, summary.json, best.json and curves/."""

import json
import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from ensemblab.analysis.arms import Arm, curve, own_runs
from ensemblab.analysis.findings import Findings

# For each file and its quantity: the history's columns, and what each adds to the name of its series.
_CURVES = {
    ("accuracy", "heldout_accuracy"): {
        "heldout_accuracy": "",
        "average_accuracy": " average",
        "ensemble_accuracy": " ensemble",
    },
    ("kl", "kl"): {"kl_teacher_student": " teacher to heads", "kl_between_students": " between heads"},
}


def write_metrics(findings: Findings, folder: Path) -> None:
    """`dvc metrics show` gives a file a row, so each arm has one. Without timings, a diff shows only real changes."""
    summary: dict[str, Any] = {}
    for arm in findings.every_arm:
        summary.setdefault(arm.setting.dataset, {}).setdefault(arm.setting.model, {})[arm.key] = means = _means(arm)
        _write_json(means, folder / "metrics" / f"{arm.name}.json")
    _write_json(summary, folder / "summary.json")
    chosen = (model for model in findings.recommendations if model.val_score is not None)
    _write_json({m.single.arm.setting.dataset: m.summary(findings.plan.score) for m in chosen}, folder / "best.json")


def write_curves(findings: Findings, folder: Path) -> None:
    shutil.copyfile(Path(__file__).with_name("curves.json"), folder / "template.json")  # Vega-Lite, for DVC to fill in
    for (name, quantity), columns in _CURVES.items():
        rows = [
            (int(epoch), fmean(values), arm.name + suffix)
            for arm in findings.arms
            for column, suffix in (() if arm.info.pools else columns.items())
            for epoch, values in curve(findings.histories, own_runs(arm), column).items()
        ]
        frame = pd.DataFrame(rows, columns=["epoch", quantity, "series"])
        frame.to_csv(folder / f"{name}.csv", index=False, lineterminator="\n")


def _means(arm: Arm) -> dict[str, float]:
    if arm.diverged:
        return {"diverged": arm.diverged}
    accuracy, others = arm.spread("accuracy"), ("nll", "val_accuracy", "shift_accuracy", "ood_auroc")
    means = {"accuracy": accuracy.mean} | ({} if accuracy.sd is None else {"accuracy_sd": accuracy.sd})
    return means | {name: arm.spread(name).mean for name in others if arm.has(name)} | {"n": accuracy.n}


def _write_json(content: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(f"{json.dumps(content, indent=2, allow_nan=False)}\n".encode())
