"""Figs. 2, 3 and 4 of the INE paper: what the heads do."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.ticker import NullLocator

from ensemblab.analysis.arms import Arm, by_setting
from ensemblab.analysis.curves import Curve, curve, own_runs, predictor_curve
from ensemblab.analysis.findings import Findings
from ensemblab.report.figures.canvas import (
    GREY,
    Chart,
    band,
    bands_caption,
    colour,
    fitted,
    legend,
    over_epochs,
    panels,
)
from ensemblab.report.figures.training import heldout_name, student_curve


def head_charts(findings: Findings) -> Iterator[Chart]:
    students = [arm for arm in findings.plain if arm.trained and arm.job.is_ine]
    if students:
        yield _kl(findings, students)
    if sweeps := {arm: found for arm in students if len(found := _head_sweep(arm, findings.arms)) > 1}:
        yield _head_count(findings, sweeps)
    teachers = {(arm.setting, arm.info.id): arm for arm in findings.plain}
    if pairs := [(arm, t) for arm in students if (t := teachers.get((arm.setting, arm.info.teacher or "")))]:
        yield _switch(findings, pairs)


def _kl(findings: Findings, students: Sequence[Arm]) -> Chart:
    settings = by_setting(students)
    figure, axes = panels(len(settings))
    for panel, (setting, arms) in zip(axes, settings.items(), strict=True):
        for arm in arms:
            for metric, name, style in (
                ("kl_teacher_student", "teacher to heads", "-"),
                ("kl_between_students", "between heads", "--"),
            ):
                found = curve(findings.histories, own_runs(arm), metric)
                band(panel, found, colour(arm.info.id), f"{arm.label}: {name}", linestyle=style)
        over_epochs(panel, setting.label, f"KL on {heldout_name(arms[0]).lower()} images (nats)")
        panel.set_ylim(0, 1.05 * panel.get_ylim()[1])
    legend(figure)
    caption = (
        "The mean of KL(teacher ‖ head) over heads, and of KL(head ‖ other head) over ordered pairs, at temperature 1. "
        f"As in the INE paper's Fig. 2. {bands_caption(len(findings.plan.seeds))}"
    )
    return Chart("kl", "KL divergence of the heads", caption, figure, students)


def _head_sweep(plain: Arm, arms: Sequence[Arm]) -> dict[int, Arm]:
    """The plain arm and the variants that differ from it in M alone, by M."""
    found = {int(str(plain.job.settings["heads"])): plain}
    for arm in arms:
        ine = arm.job.settings
        alike = (arm.setting, arm.info, arm.job.recipe) == (plain.setting, plain.info, plain.job.recipe)
        if alike and ine == plain.job.settings | {"heads": ine["heads"]}:
            found.setdefault(int(str(ine["heads"])), arm)
    return dict(sorted(found.items()))


def _head_count(findings: Findings, sweeps: dict[Arm, dict[int, Arm]]) -> Chart:
    settings = by_setting(sweeps)
    figure, axes = panels(len(settings))
    for panel, (setting, plains) in zip(axes, settings.items(), strict=True):
        for plain in plains:
            for metric, name, style in (("accuracy", "ensemble", "-"), ("head_accuracy", "mean head", "--")):
                sweep = {heads: arm for heads, arm in sweeps[plain].items() if arm.has(metric)}
                values = np.array([[getattr(result, metric) for result in arm.results] for arm in sweep.values()])
                line = {"linestyle": style, "marker": "o", "markersize": 3.5}
                band(
                    panel,
                    Curve(np.array(list(sweep)), values.T),
                    colour(plain.info.id),
                    f"{plain.label}: {name}",
                    **line,
                )
        counts = sorted({heads for plain in plains for heads in sweeps[plain]})
        panel.set(xscale="log", title=fitted(setting.label, 42), xlabel="Heads, M", ylabel="Test accuracy (%)")
        panel.set_xticks(counts, map(str, counts))
        panel.xaxis.set_minor_locator(NullLocator())
    legend(figure)
    caption = (
        "The ensemble of heads, and the mean of the heads' own accuracies. M = 1 is plain self-distillation. "
        f"As in the INE paper's Fig. 3. {bands_caption(len(findings.plan.seeds))}"
    )
    return Chart("heads", "Accuracy against the number of heads", caption, figure, list(sweeps))


def _switch(findings: Findings, pairs: Sequence[tuple[Arm, Arm]]) -> Chart:
    """Each student beside the teacher that goes on training without it."""
    figure, axes = panels(len(pairs))
    for panel, (student, teacher) in zip(axes, pairs, strict=True):
        epochs = student.job.epochs
        switch = epochs.start - 1
        continued = predictor_curve(findings.histories, own_runs(teacher), "heldout_accuracy")
        shown = continued.between(switch - max(2, len(epochs) // 2), epochs[-1])
        band(panel, shown, colour(teacher.info.id), teacher.label, marker="o", markersize=2.5)
        band(
            panel,
            student_curve(findings.histories, student, "heldout_accuracy"),
            colour(student.info.id),
            student.label,
        )
        panel.axvline(switch, color=GREY, linestyle=":", linewidth=1, label="The switch")
        over_epochs(panel, student.setting.label, f"{heldout_name(student)} accuracy (%)")
    legend(figure)
    caption = (
        "From the switch on, the student fine-tunes the teacher's average, while the teacher goes on averaging. "
        f"As in the INE paper's Fig. 4. {bands_caption(len(findings.plan.seeds))}"
    )
    return Chart("switch", "After the switch to INE", caption, figure, [student for student, _ in pairs])
