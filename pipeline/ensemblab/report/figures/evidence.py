"""The forest plot of paired differences, and reliability diagrams."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from ensemblab.analysis.arms import Arm, grouped
from ensemblab.analysis.curves import Curve
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.metrics import reliability
from ensemblab.analysis.statistics import BETTER, WORSE
from ensemblab.report.figures.canvas import (
    DPI,
    GREY,
    Chart,
    band,
    bands_caption,
    colour,
    fitted,
    handfuls,
    legend,
    panels,
)
from ensemblab.report.wording import SCORES

FULL_BIN = 10  # images


def forest_charts(findings: Findings) -> Iterator[Chart]:
    settings = grouped(findings.scored, lambda comparison: comparison.arm.setting)
    if not settings:
        return
    across = 1 if len(settings) < 4 else 2
    counts = [len(found) + 0.4 for found in settings.values()]
    heights = [max(counts[start : start + across]) for start in range(0, len(counts), across)]
    size = (7.5 if across == 1 else 11.0, 0.22 * sum(heights) + 0.6 * len(heights) + 0.5)
    figure = Figure(size, DPI, layout="constrained")
    grid = figure.add_gridspec(len(heights), across, height_ratios=heights)
    for index, (setting, found) in enumerate(settings.items()):
        panel = figure.add_subplot(grid[index])
        panel.axvline(0, color=GREY, linewidth=1)
        for row, comparison in enumerate(found):
            difference, tint = comparison.difference, colour(comparison.arm.info.id)
            if difference.low is not None and difference.high is not None:
                panel.plot([difference.low, difference.high], [row, row], color=tint, linewidth=3)
            if on_new := comparison.on_new:
                panel.plot([on_new.low, on_new.high], [row, row], color=tint, linewidth=1)
            face = tint if comparison.conclusion in (BETTER, WORSE) else "white"
            panel.plot([difference.mean], [row], "o", color=tint, markerfacecolor=face)
        panel.set_yticks(range(len(found)), [fitted(f"{c.arm.label} vs {c.baseline.label}", 64, 1) for c in found])
        panel.set(title=fitted(setting.label, 60), ylim=(len(found) - 0.3, -0.7))
        panel.grid(False, axis="y")
        if index >= len(settings) - across:
            panel.set_xlabel(f"Difference in test {SCORES[findings.plan.score]} (points)")
    caption = (
        f"Means over {len(findings.plan.seeds)} seeds, with 95% intervals: thick for new seeds on this test set, thin "
        "for new images too. To the right of zero is better, and a filled dot is a conclusion of the study."
        if len(findings.plan.seeds) > 1
        else "One seed gives no interval, so any of these differences may be noise."
    )
    arms = [arm for comparison in findings.scored for arm in (comparison.arm, comparison.baseline)]
    yield Chart("forest", "Each method against its baselines", caption, figure, arms, judges=True)


def reliability_charts(findings: Findings) -> Iterator[Chart]:
    if findings.plain:
        yield reliability_chart(findings)


def reliability_chart(findings: Findings) -> Chart:
    settings = grouped(findings.plain, lambda arm: (arm.setting, arm.info.family))
    parts = [(setting, some) for (setting, _), arms in settings.items() for some in handfuls(arms)]
    figure, axes = panels(len(parts), 2 if len(parts) == 4 else 3, (3.3, 3.0))
    for panel, (setting, arms) in zip(axes, parts, strict=True):
        panel.plot([0, 100], [0, 100], color=GREY, linestyle=":", linewidth=1)
        for arm in arms:
            band(
                panel, _reliability_curve(arm), colour(arm.info.id), arm.label, marker="o", markersize=2.5, linewidth=1
            )
        panel.set(title=fitted(setting.label, 42), xlabel="Confidence (%)", ylabel="Test accuracy (%)")
        panel.set(xlim=(0, 101), ylim=(0, 101))
    if len(parts) == len(settings):
        legend(figure)
    else:
        for panel in axes:
            panel.legend(loc="lower right", fontsize=7)
    caption = (
        f"Below the diagonal, a model is too sure. Of 15 bins, those with fewer than {FULL_BIN} images for some seed "
        f"are left out. {bands_caption(len(findings.plan.seeds))}"
    )
    return Chart("reliability", "Reliability diagrams", caption, figure, findings.plain)


def _reliability_curve(arm: Arm) -> Curve:
    counts, confidence, accuracy = np.array([reliability(result.predictions) for result in arm.results]).swapaxes(0, 1)
    full = counts.min(axis=0) >= FULL_BIN
    return Curve(100 * confidence.mean(axis=0)[full], 100 * accuracy[:, full])
