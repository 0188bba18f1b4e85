"""Every arm's quality and cost, side by side."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ensemblab.analysis.arms import Arm
from ensemblab.analysis.findings import Findings
from ensemblab.report.tables.model import BLANK, METHOD, Column, Entry, Table, listing, metric_entry

_QUALITY = {  # its group, title, digits, and whether more is better
    "accuracy": ("Test set", "Accuracy (%)", 2, 1),
    "nll": ("Test set", "NLL", 3, -1),
    "ece": ("Test set", "ECE", 3, -1),
    "shift_accuracy": ("Corrupted", "Accuracy (%)", 2, 1),
    "shift_nll": ("Corrupted", "NLL", 3, -1),
    "ood_auroc": ("Unfamiliar", "AUROC", 3, 1),
}
FLOPS = {"flops_training": "Training", "flops_inference": "Inference"}
HOW_COUNTED = (
    "Training FLOPs include a teacher's training and its forward passes, and inference FLOPs are for one image."
)


def summary_table(findings: Findings) -> Table:
    columns, entries = [METHOD], list[Callable[[Arm], Entry]]()
    for metric, (group, title, digits, best) in _QUALITY.items():
        if metric == "accuracy" or any(arm.has(metric) for arm in findings.arms):
            columns.append(Column(title, group))
            entries.append(partial(mean_entry, metric=metric, digits=digits, best=best))
    for metric, title in FLOPS.items():
        columns.append(Column(title, "FLOPs"))
        entries.append(partial(flops_entry, metric=metric, among=findings.arms))
    if findings.tuning:
        columns.append(Column("Tuning", "FLOPs"))
        entries.append(partial(_tuning_entry, findings=findings))
    caption = (
        f"Means over the seeds, whose deviations are in the .csv. {HOW_COUNTED} In brackets, the multiple of plain "
        "training's. The best at equal budget is bold, which does not make its lead real: see the paired differences."
    )
    caption += " Tuning is paid once for all seeds." * bool(findings.tuning)
    if not all(arm.has("flops_training") for arm in findings.arms):
        caption += " A dash stands where FLOPs were not counted, as in the runs of earlier versions."
    rows = listing(findings.every_arm, lambda arm: [entry(arm) for entry in entries])
    return Table("summary", "Quality and cost", caption, columns, rows)


def mean_entry(arm: Arm, metric: str, digits: int, best: int = 0) -> Entry:
    """For a table too wide for deviations."""
    entry = metric_entry(arm, metric, digits, best)
    return replace(entry, text=entry.text.partition(" ± ")[0])


def with_prefix(count: float) -> str:
    """To three digits, such as 1.25 G."""
    count = float(f"{count:.3g}")
    power = min(int(math.log10(max(count, 1))) // 3, 8)
    return f"{count / 1000**power:#.3g}".rstrip(".") + f" {' kMGTPEZY'[power]}".rstrip()


def _tuning_entry(arm: Arm, findings: Findings) -> Entry:
    """One fold's, like the costs beside it."""
    count = sum(each.flops for each in findings.tuning if each.arm is arm) / (findings.plan.folds or 1)
    return Entry(with_prefix(count), {"": count}, (arm,)) if count else BLANK


def flops_entry(arm: Arm, metric: str, among: Sequence[Arm]) -> Entry:
    if arm.diverged or not arm.has(metric):
        return BLANK
    count = arm.spread(metric).mean
    kin = (other for other in among if (other.setting, other.info.family) == (arm.setting, arm.info.family))
    plain = next((other.spread(metric).mean for other in kin if other.info.plain and other.has(metric)), 0)
    if not plain:
        return Entry(with_prefix(count), {"": count}, (arm,))
    return Entry(f"{with_prefix(count)} ({count / plain:.2f}×)", {"": count, "multiple": count / plain}, (arm,))
