"""How well probabilities are calibrated, and how much an ensemble's members differ."""

from collections.abc import Iterator

from ensemblab.analysis.calibration import MISTAKES
from ensemblab.analysis.findings import Findings
from ensemblab.report.tables.model import METHOD, Column, Table, listing, metric_entry, over_seeds

_CALIBRATION = {"nll": "NLL", "nll_scaled": "Scaled NLL", "brier": "Brier", "ece": "ECE"}
_DIVERSITY = {"accuracy": "Accuracy (%)", "head_accuracy": "Member accuracy (%)", "disagreement": "Disagreement (%)"}


def uncertainty_tables(findings: Findings) -> Iterator[Table]:
    yield _calibration(findings)
    yield Table(
        "diversity",
        "Diversity",
        f"On the test set. {over_seeds(len(findings.plan.seeds))} Members are INE's heads, or the networks whose "
        "probabilities are averaged. Disagreement is the share of images on which two members predict different "
        "classes, averaged over pairs.",
        [METHOD, *map(Column, _DIVERSITY.values())],
        listing(
            (arm for arm in findings.arms if arm.has("head_accuracy")),
            lambda arm: [metric_entry(arm, metric, 2) for metric in _DIVERSITY],
        ),
    )


def _calibration(findings: Findings) -> Table:
    seeds = len(findings.plan.seeds)
    caption = (
        f"On the test set; lower is better, and the best at equal budget is bold. {over_seeds(seeds)} NLL is in nats, "
        "and ECE uses 15 bins. Scaled NLL is at a temperature fitted on validation data"
    )
    unvalidated = dict.fromkeys(arm.setting.dataset_label for arm in findings.arms if not arm.has("val_nll"))
    caption += (
        f"; without any ({', '.join(unvalidated)}), cross-fitted on halves of the test set." if unvalidated else "."
    )
    caption += f" With fewer than {MISTAKES} mistakes to fit on, it is unscaled."
    metrics = [(metric, title, 3, -1) for metric, title in _CALIBRATION.items()]
    if any(arm.has("ensemble_equivalent") for arm in findings.arms):
        metrics.append(("ensemble_equivalent", "Ensemble equivalent", 2, 1))
        caption += (
            " The ensemble equivalent is how many independent plain networks reach the same scaled NLL "
            f"(higher is better), clamped to between 1 and {seeds}."
        )
    rows = listing(findings.arms, lambda arm: [metric_entry(arm, m, digits, best) for m, _, digits, best in metrics])
    return Table("calibration", "Calibration", caption, [METHOD, *(Column(title) for _, title, *_ in metrics)], rows)
