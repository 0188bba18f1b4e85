"""Training curves, for each family of methods."""

from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes

from ensemblab.analysis.arms import Arm, by_setting
from ensemblab.analysis.curves import Curve, Histories, own_runs, predictor_curve, teacher_runs
from ensemblab.analysis.findings import Findings
from ensemblab.report.figures.canvas import (
    GREY,
    Chart,
    band,
    bands_caption,
    colour,
    handfuls,
    legend,
    over_epochs,
    panels,
)
from ensemblab.report.names import for_family


def heldout_name(arm: Arm) -> str:
    return "Validation" if arm.results[0].runs[0].record.heldout == "val" else "Test"


def student_curve(histories: Histories, arm: Arm, metric: str) -> Curve:
    """The arm's own curve, from the point at which it leaves its teacher's."""
    own = predictor_curve(histories, own_runs(arm), metric)
    if arm.job.teacher is None:
        return own
    switch = arm.job.teacher.epochs
    return predictor_curve(histories, teacher_runs(arm), metric).between(switch, switch).then(own)


def training_charts(findings: Findings) -> Iterator[Chart]:
    for family in findings.families:
        arms = [arm for arm in findings.family(family) if arm.trained and not arm.variant]
        if not arms:  # only variants are left
            continue
        rows = [(setting, some) for setting, found in by_setting(arms).items() for some in handfuls(found)]
        figure, axes = panels(3 * len(rows))
        remaining = iter(axes)
        for setting, found in rows:
            heldout = heldout_name(found[0])
            quantities = {
                "train_accuracy": "Training accuracy (%)",
                "heldout_accuracy": f"{heldout} accuracy (%)",
                "heldout_nll": f"{heldout} NLL (nats)",
            }
            for (metric, quantity), panel in zip(quantities.items(), remaining, strict=False):
                _draw(panel, findings, found, metric)
                over_epochs(panel, setting.label, quantity)
        if len(rows) == len(by_setting(arms)):
            legend(figure)
        else:
            for panel in axes[2::3]:
                named = {line.get_label(): line for line in panel.lines}  # teachers share a name
                panel.legend(handles=list(named.values()), loc="center left", bbox_to_anchor=(1, 0.5))
        caption = bands_caption(len(findings.plan.seeds))
        caption += " A student branches off its teacher." * any(arm.job.teacher for arm in arms)
        columns = {key for arm in arms for row in findings.histories[arm.job.name] for key in row}
        caption += " Held-out curves follow an average of weights once it starts." * ("average_accuracy" in columns)
        if "ensemble_accuracy" in columns:
            caption += " Where members are collected, held-out accuracy is their ensemble's, and NLL one network's."
        yield Chart(*for_family(family, "training", "Training curves", findings.families), caption, figure, arms)


def _draw(axes: Axes, findings: Findings, arms: Sequence[Arm], metric: str) -> None:
    histories = findings.histories
    for arm in arms:
        band(axes, student_curve(histories, arm, metric), colour(arm.info.id), arm.label)
    teachers = {findings.plan.info(findings.runs[run].record.job): arm for arm in arms for run in teacher_runs(arm)}
    for teacher, student in teachers.items():
        if not teacher.compared:
            curve = predictor_curve(histories, teacher_runs(student), metric)
            band(axes, curve, GREY, teacher.label, linestyle=":", zorder=1.9)
