"""Accuracy against severity, and risk against coverage. Each line is named at its end, so that many stay readable."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from ensemblab.analysis.arms import Arm, grouped
from ensemblab.analysis.confidence import risks
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.metrics import Floats
from ensemblab.config.evaluation import SEVERITIES
from ensemblab.report.figures.canvas import DPI, Chart, colour, fitted, name_in_margin
from ensemblab.report.tables.robustness import OURS

COVERAGES = np.arange(5, 101)  # in percent. Below these a risk rests on a handful of images


def severity_charts(findings: Findings) -> Iterator[Chart]:
    def accuracies(arm: Arm) -> Floats:
        return np.array([arm.spread(name).mean for name in ("accuracy", *(f"shift_accuracy_{s}" for s in SEVERITIES))])

    if arms := [arm for arm in findings.plain if arm.has("shift_accuracy")]:
        figure = _figure(arms, np.array([0, *SEVERITIES]), accuracies, "Severity", "Accuracy (%)")
        caption = f"Means over the seeds and the corruptions. Severity 0 is the test set. {OURS}"
        yield Chart("severity", "Accuracy against severity", caption, figure, arms)


def coverage_charts(findings: Findings) -> Iterator[Chart]:
    def errors(arm: Arm) -> Floats:
        curve = np.mean([risks(result.predictions) for result in arm.results], axis=0)
        return np.asarray(100 * curve[-(-COVERAGES * len(curve) // 100) - 1])

    if findings.plan.evaluates and (arms := findings.plain):
        figure = _figure(arms, COVERAGES.astype(float), errors, "Coverage (%)", "Error (%)")
        caption = "The error on the test images of which a model is surest, as a mean over the seeds. Lower is better."
        yield Chart("risk_coverage", "Risk against coverage", caption, figure, arms)


def _figure(arms: Sequence[Arm], x: Floats, curve: Callable[[Arm], Floats], across: str, up: str) -> Figure:
    """A row for each section's setting: the curves, and the same less plain training's, where they part."""
    rows = grouped(arms, lambda arm: (arm.setting, arm.info.family))
    heights = [max(2.6, 1 + 0.17 * len(found)) for found in rows.values()]
    figure = Figure((9.6, sum(heights) + 0.3), DPI, layout="constrained")
    grid = figure.subplots(len(rows), 2, squeeze=False, height_ratios=heights)
    for (whole, apart), ((setting, _), found) in zip(grid, rows.items(), strict=True):
        plain, curves = next((arm for arm in found if arm.info.plain), found[0]), {arm: curve(arm) for arm in found}
        for arm, values in curves.items():
            style = {"color": colour(arm.info.id), "linestyle": "-" if arm.per_seed else "--", "linewidth": 1.1}
            whole.plot(x, values, **style)
            apart.plot(x, values - curves[plain], **style)
        whole.set(title=fitted(setting.label, 42), xlabel=across, ylabel=up, xlim=(x[0], x[-1]))
        apart.set(title=fitted(f"Minus {plain.label}", 42), xlabel=across, ylabel="Points", xlim=(x[0], x[-1]))
        name_in_margin(apart, {arm: values[-1] - curves[plain][-1] for arm, values in curves.items()})
    return figure
