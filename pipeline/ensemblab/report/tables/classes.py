"""For whoever will deploy a model: the run to export, and how each class fares."""

from collections.abc import Iterator, Sequence

import numpy as np

from ensemblab.analysis.arms import Arm, Setting, by_setting
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.metrics import recall
from ensemblab.analysis.statistics import Spread
from ensemblab.report.tables.model import (
    BLANK,
    METHOD,
    Column,
    Table,
    TableRow,
    listing,
    metric_entry,
    number,
    over_seeds,
    spread_entry,
    words,
)
from ensemblab.report.wording import SCORES

_SCORES = ("Validation (%)", "Test (%)", "Validation, balanced (%)", "Test, balanced (%)")


def export_table(findings: Findings) -> Table:
    rows, score = [], findings.plan.score
    balanced = ["val_balanced_accuracy", "balanced_accuracy"] if score == "balanced_accuracy" else []
    metrics = dict(zip(["val_accuracy", "accuracy", *balanced], _SCORES, strict=False))
    for choice in findings.choices:
        arm, result = choice.arm, choice.result
        none = words("none: no validation data" if not arm.has("val_nll") else "none")
        entries = [BLANK, BLANK, none, *[BLANK] * len(metrics)]
        if choice.chosen:
            scores = [number(getattr(result, metric), ".2f", arm) for metric in metrics]
            entries = [words(arm.setting.model_label), words(arm.label), words(choice.run, arm), *scores]
        rows.append(TableRow([words(arm.setting.dataset_label, arm), *entries]))
    texts = [Column(title, numeric=False) for title in ("Data set", "Model", "Method", "Run")]
    return Table(
        "export",
        "The run to export",
        f"Among single-network methods, the one with the best mean validation {SCORES[score]}, and then its best seed "
        "on validation data. The choice flatters the validation score, so the test score is the one to quote."
        + " The run is that seed's best fold, and the scores are of all its folds."
        * bool(findings.plan.folds),
        [*texts, *map(Column, metrics.values())],
        rows,
    )


def class_tables(findings: Findings) -> Iterator[Table]:
    seeds = over_seeds(len(findings.plan.seeds))
    metrics = {"val_accuracy": "Validation", "accuracy": "Test", "balanced_accuracy": "Test, balanced"}
    yield Table(
        "balanced_accuracy",
        "Validation, test and balanced accuracy (%)",
        f"{seeds} Balanced accuracy is the mean recall of the classes in the test set. "
        "The best at equal budget is bold.",
        [METHOD, *map(Column, metrics.values())],
        listing(findings.arms, lambda arm: [metric_entry(arm, metric, 2, best=1) for metric in metrics]),
    )
    for setting, arms in by_setting(findings.plain).items():
        yield _recall(setting, arms, seeds)


def _recall(setting: Setting, arms: Sequence[Arm], caption: str) -> Table:
    first = arms[0].results[0]
    names = first.runs[0].record.classes
    counts = np.bincount(first.predictions.labels, minlength=len(names)).tolist()
    recalls = {arm: np.array([recall(result.predictions) for result in arm.results]).T.tolist() for arm in arms}
    rows = []
    for index, (name, count) in enumerate(zip(names, counts, strict=True)):
        entries = [spread_entry(Spread.of(recalls[arm][index]), 1, arm) if count else BLANK for arm in arms]
        rows.append(TableRow([words(name), number(count, ","), *entries]))
    columns = [Column("Class", numeric=False), Column("Images"), *(Column(arm.label) for arm in arms)]
    title = f"Test recall (%) for each class: {setting.label}"
    return Table(f"recall.{setting.dataset}.{setting.model}", title, caption, columns, rows)
