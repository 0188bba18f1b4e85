"""Figures of lines, with a band over seeds: training, the INE paper's Figs. 2 to 4, and quality under stress."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ensemblab.analysis.arms import Arm, Curve, by_setting, curve, grouped, own_runs
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.metrics import reliability, risks
from ensemblab.config.sections import SEVERITIES
from ensemblab.report.figures.canvas import GREY, Chart, Line, Panel, colour, plot
from ensemblab.report.wording import for_family

CROWD, HANDFUL = 8, 5  # the most lines in one panel; and beyond that, how many stand beside plain training's
FULL_BIN = 10  # images
EPOCH, BANDS = "Epoch of the budget", "Bands are one standard deviation over seeds."


def training_charts(findings: Findings) -> Iterator[Chart]:
    families = grouped((arm for arm in _methods(findings) if not arm.info.pools), lambda arm: arm.info.family)
    for family, arms in families.items():
        panels = []
        for some in _handfuls(arms):
            teachers = {runs[0]: runs for arm in some if (runs := _teachers(findings, arm))}
            unlisted = [runs for name, runs in teachers.items() if all(arm.job.name != name for arm in some)]
            for metric, quantity in {
                "train_accuracy": "Accuracy while training (%)",
                "heldout_accuracy": f"Accuracy on {_images(some[0])} (%)",
                "heldout_nll": f"NLL on {_images(some[0])}",
            }.items():
                lines = [Line(arm.label, _history(findings, arm, metric), colour(arm)) for arm in some]
                lines += [Line("Teacher", curve(findings.histories, own, metric, True), GREY, ":") for own in unlisted]
                panels.append(Panel(some[0].setting.label, EPOCH, quantity, lines))
        caption = BANDS * (len(findings.plan.seeds) > 1) + " A student branches off its teacher." * any(
            arm.job.teacher for arm in arms
        )
        if any(_images(arm).startswith("test") for arm in arms):
            caption += " These curves follow the test set, so choose nothing by them."
        yield Chart(*for_family(family, "training", "Training curves", families), caption, plot(panels), arms)


def head_charts(findings: Findings) -> Iterator[Chart]:
    if not (students := [arm for arm in _methods(findings) if not arm.info.pools and arm.job.is_ine]):
        return
    kinds = (("kl_teacher_student", "teacher to heads", "-"), ("kl_between_students", "between heads", "--"))
    panels = []
    for setting, arms in by_setting(students).items():
        lines = [
            Line(f"{arm.label}: {name}", curve(findings.histories, own_runs(arm), metric), colour(arm), style)
            for arm in arms
            for metric, name, style in kinds
        ]
        panels.append(Panel(setting.label, EPOCH, f"KL on {_images(arms[0])}", lines, {"ylim": (0, None)}))
    caption = "The mean of KL(teacher ‖ head), and of KL(head ‖ other head), in nats. As in the INE paper's Fig. 2."
    yield Chart("kl", "KL divergence of the heads", caption, plot(panels), students)

    if panels := [_heads(arm, sweep) for arm in students if len(sweep := _head_sweep(arm, findings.arms)) > 1]:
        caption = "M = 1 is plain self-distillation. As in the INE paper's Fig. 3."
        yield Chart("heads", "Accuracy against the number of heads", caption, plot(panels), students)

    teachers = {(arm.setting, arm.info.id): arm for arm in _methods(findings)}
    if panels := [_switch(findings, a, t) for a in students if (t := teachers.get((a.setting, a.info.teacher or "")))]:
        caption = "INE+ starts from SWA's averaged weights. SWA's own curve continues. As in the INE paper's Fig. 4."
        yield Chart("switch", "After the switch to INE", caption, plot(panels), students)


def reliability_charts(findings: Findings) -> Iterator[Chart]:
    def points(arm: Arm) -> Curve:
        counts, confidence, right = np.array([reliability(each.predictions) for each in arm.results]).swapaxes(0, 1)
        full = np.flatnonzero(counts.min(axis=0) >= FULL_BIN)
        return {100 * confidence[:, index].mean(): list(100 * right[:, index]) for index in full}

    caption = f"Below the diagonal, a model is too sure. Bins of fewer than {FULL_BIN} images are left out."
    axes, diagonal = ("Confidence (%)", "Test accuracy (%)"), Line("", {0: [0], 100: [100]}, GREY, ":")
    yield from _chart("reliability", "Reliability diagrams", caption, _methods(findings), axes, points, diagonal)


def robustness_charts(findings: Findings) -> Iterator[Chart]:
    def accuracies(arm: Arm) -> Curve:
        scores = {0: "accuracy"} | {severity: f"shift_accuracy_{severity}" for severity in SEVERITIES}
        return {severity: [result.value(name) for result in arm.results] for severity, name in scores.items()}

    def errors(arm: Arm) -> Curve:
        shares = np.arange(5, 101)  # below these, a risk rests on a handful of images
        rates = np.array([100 * risks(result.predictions, shares) for result in arm.results])
        return dict(zip(shares.tolist(), rates.T.tolist(), strict=True))

    arms, axes = [arm for arm in _methods(findings) if arm.has("shift_accuracy")], ("Severity", "Accuracy (%)")
    caption = "Means over the corruptions. Severity 0 is the test set as it is."
    yield from _chart("severity", "Accuracy against severity", caption, arms, axes, accuracies)
    arms, axes = _methods(findings) * findings.plan.evaluates, ("Coverage (%)", "Error (%)")
    caption = "The error on the test images of which a model is surest. Lower is better."
    yield from _chart("risk_coverage", "Risk against coverage", caption, arms, axes, errors)


def _chart(
    name: str,
    title: str,
    caption: str,
    arms: list[Arm],
    axes: tuple[str, str],
    points: Callable[[Arm], Curve],
    *more: Line,
) -> Iterator[Chart]:
    lines = {arm: Line(arm.label, points(arm), colour(arm)) for arm in arms}
    if panels := [Panel(some[0].setting.label, *axes, [*more, *(lines[a] for a in some)]) for some in _handfuls(arms)]:
        yield Chart(name, title, caption, plot(panels), arms)


def _methods(findings: Findings) -> list[Arm]:
    return [arm for arm in findings.arms if not arm.variant]


def _handfuls(arms: Sequence[Arm]) -> Iterator[list[Arm]]:
    """The arms of each panel. A crowd is divided evenly, with plain training in every part."""
    for found in grouped(arms, lambda arm: (arm.setting, arm.info.family)).values():
        parts = 1 if len(found) <= CROWD else math.ceil(len(found) / HANDFUL)
        for part in np.array_split(np.arange(len(found)), parts):
            yield [arm for index, arm in enumerate(found) if arm.info.plain or index in part]


def _images(arm: Arm) -> str:
    return {"val": "validation", "test": "test", "train": "training"}[arm.results[0].runs[0].record.heldout] + " images"


def _teachers(findings: Findings, arm: Arm) -> list[str]:
    return [teacher.run for run in own_runs(arm) if (teacher := findings.runs[run].record.job.teacher)]


def _history(findings: Findings, arm: Arm, metric: str) -> Curve:
    """That of what the arm predicts with. A student's starts at the point where it leaves its teacher's."""
    own, switch = curve(findings.histories, own_runs(arm), metric, combined=True), arm.job.epochs.start - 1
    before = curve(findings.histories, _teachers(findings, arm), metric, combined=True) if arm.job.teacher else {}
    return {epoch: values for epoch, values in before.items() if epoch == switch} | own


def _switch(findings: Findings, student: Arm, teacher: Arm) -> Panel:
    epochs, lines = student.job.epochs, []
    for arm in (teacher, student):
        whole = _history(findings, arm, "heldout_accuracy")
        shown = {x: values for x, values in whole.items() if x >= epochs.start - 1 - max(2, len(epochs) // 2)}
        lines.append(Line(arm.label, shown, colour(arm), "-o"))
    return Panel(student.setting.label, EPOCH, f"Accuracy on {_images(student)} (%)", lines)


def _head_sweep(plain: Arm, arms: Sequence[Arm]) -> dict[int, Arm]:
    """The plain arm and the variants that differ from it in M alone, by M."""
    found = {int(str(plain.job.settings["heads"])): plain}
    for arm in arms:
        alike = (arm.setting, arm.info, arm.job.recipe) == (plain.setting, plain.info, plain.job.recipe)
        if alike and arm.job.settings == plain.job.settings | {"heads": arm.job.settings["heads"]}:
            found.setdefault(int(str(arm.job.settings["heads"])), arm)
    return dict(sorted(found.items()))


def _heads(plain: Arm, sweep: dict[int, Arm]) -> Panel:
    lines = []
    for metric, name, style in (("accuracy", "ensemble", "-o"), ("head_accuracy", "mean head", "--o")):
        points: Curve = {m: [each.value(metric) for each in arm.results] for m, arm in sweep.items() if arm.has(metric)}
        lines.append(Line(f"{plain.label}: {name}", points, colour(plain), style))
    options = {"xscale": "log", "xticks": list(sweep), "xticklabels": list(map(str, sweep))}
    return Panel(plain.setting.label, "Heads, M", "Test accuracy (%)", lines, options)
