"""Figures of points: differences, quality against cost, tuning's trials, and the members of an STE layer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ensemblab.analysis.arms import Curve, by_setting, grouped
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.verdicts import BETTER, WORSE
from ensemblab.report.figures.canvas import DPI, GREY, Chart, Line, Panel, Sheet, colour, fitted, plot
from ensemblab.report.notes import verdict_notes
from ensemblab.report.wording import SCORES, with_prefix

UNITS = 20  # of an STE layer, in its figure
TRIALS = {
    "Chosen": ("#D55E00", "D"),
    "New rate": (GREY, "o"),
    "Another setting moved": (GREY, "+"),
    "Diverged": ("black", "x"),
}


def forest_charts(findings: Findings) -> Iterator[Chart]:
    """The page draws its own, which fits any screen. This one is for a paper or a slide."""
    if not findings.comparisons:
        return
    settings = grouped(findings.comparisons, lambda comparison: comparison.arm.setting)
    figure = Figure((7.5, 0.7 + 0.21 * (len(findings.comparisons) + len(settings))), DPI, layout="constrained")
    axes, rows = figure.add_subplot(xlabel=f"Difference in test {SCORES[findings.plan.score]} (points)"), []
    for setting, found in settings.items():
        rows.append(f"{fitted(setting.label, 50)}:")
        for c in found:
            mean, verdict, tint = c.difference.mean, c.difference.verdict, colour(c.arm)
            axes.plot(c.difference.interval or (mean, mean), [len(rows)] * 2, color=tint)
            axes.plot(mean, len(rows), "o", color=tint, ms=6, mfc=tint if verdict in (BETTER, WORSE) else "white")
            epochs = c.arm.ratio("epochs", c.baseline) or 1
            remark = verdict + f", at {epochs:.3g}× the epochs" * (epochs != 1)
            axes.text(1.02, len(rows), remark, transform=axes.get_yaxis_transform(), va="center")
            rows.append(fitted(f"{c.arm.label} vs {c.baseline.label}", 50))
    axes.axvline(0, color=GREY, linewidth=1)
    axes.set(yticks=range(len(rows)), yticklabels=rows, ylim=(len(rows) - 0.4, -0.6))
    axes.tick_params(left=False)
    yield Chart("forest", "Differences", "", Sheet(figure), findings.arms, list(verdict_notes(findings)))


def frontier(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Of (cost, quality) points, those that are better than every other at their cost or below, cheapest first."""
    kept: list[tuple[float, float]] = []
    for cost, quality in sorted(points, key=lambda point: (point[0], -point[1])):
        if not kept or quality > kept[-1][1]:
            kept.append((cost, quality))
    return kept


def frontier_charts(findings: Findings) -> Iterator[Chart]:
    score = findings.plan.score
    caption = "The dotted line joins the methods that no cheaper one outscores, whether or not their lead is real."
    for setting, arms in by_setting(arm for arm in findings.arms if not arm.variant).items():
        panels = []
        for cost, name in {"flops_training": "FLOPs to train", "flops_inference": "FLOPs for one image"}.items():
            if len(arms) < 2 or not all(arm.has(cost) and arm.spread(cost).mean for arm in arms):
                continue
            # To three digits, or a few more FLOPs in a head would leave a worse arm on the frontier.
            points = {arm: (float(f"{arm.spread(cost).mean:.3g}"), arm.spread(score).mean) for arm in arms}
            lines = [Line("", {x: [y] for x, y in frontier(list(points.values()))}, GREY, ":")]
            lines += [Line(a.label, {x: [y]}, colour(a), "osD^v"[a.order % 5]) for a, (x, y) in points.items()]
            options = log_axis([x for x, _ in points.values()], with_prefix)
            panels.append(Panel(setting.label, name, f"Test {SCORES[score]} (%)", lines, options))
        if panels:
            name = f"frontier.{setting.dataset}.{setting.model}"
            yield Chart(name, f"Quality against cost: {setting.label}", caption, plot(panels), arms)


def tuning_charts(findings: Findings) -> Iterator[Chart]:
    score, ylabel = f"val_{findings.plan.score}", f"Validation {SCORES[findings.plan.score]} (%)"
    for setting, tuned in grouped(findings.tuning, lambda each: each.setting).items():
        panels = []
        for each in tuned:
            floor = min((trial[score] for trial in each.trials if trial[score] is not None), default=0)
            lines = []
            for trial in each.trials:
                first = next(other for other in each.trials if other["lr"] == trial["lr"]) is trial
                kind = "Chosen" if trial["chosen"] else "New rate" if first else "Another setting moved"
                kind, value = ("Diverged", floor) if trial[score] is None else (kind, trial[score])
                lines.append(Line(kind, {trial["lr"]: [value]}, *TRIALS[kind]))
            options = log_axis([trial["lr"] for trial in each.trials], "{:g}".format)
            panels.append(Panel(each.label, "Learning rate", ylabel, lines, options))
        name, arms = f"tuning.{setting.dataset}.{setting.model}", [each.arm for each in tuned if each.arm]
        caption = "Tuning first looks for a learning rate that beats both a higher and a lower one."
        yield Chart(name, f"Trials: {setting.label}", caption, plot(panels), arms)


def activation_charts(findings: Findings) -> Iterator[Chart]:
    """Fig. 2 of the STE paper."""
    panels = []
    for arm in (arm for arm in findings.arms if not arm.info.pools):
        if (members := arm.results[0].runs[0].array("activations")) is not None and len(members) > 1:
            with np.errstate(invalid="ignore", divide="ignore"):
                r = np.corrcoef(members.reshape(len(members), -1))[np.triu_indices(len(members), 1)].mean()
            shown = [*members[:, 0, :UNITS], members[:, 0, :UNITS].mean(axis=0)]
            *each, mean = (Curve({unit: [y] for unit, y in enumerate(values, 1)}) for values in shown)
            lines = [*(Line("Members", one, colour(arm), ".") for one in each), Line("Mean", mean, "black", "_")]
            title = f"{arm.label}, r = {r:.2f}: {arm.setting.label}"
            panels.append(Panel(title, "Unit of the first STE layer", "Activation before averaging", lines))
    if panels:
        caption = "One image and seed, without noise. r is the mean correlation of two members, over all saved images."
        yield Chart("ste_activations", "The members of an STE layer", caption, plot(panels), findings.arms)


def log_axis(values: Sequence[float], name: Callable[[float], str]) -> dict[str, Any]:
    """Three labels, at least a tenth apart, always have room."""
    low, high = min(values) / 1.2, max(values) * 1.2
    ticks = [float(f"{tick:.{1 if high > 10 * low else 2}g}") for tick in np.geomspace(low, high, 3)]
    limits = min(low, ticks[0]) / 1.05, max(high, ticks[-1]) * 1.05
    return {"xscale": "log", "xticks": ticks, "xticklabels": list(map(name, ticks)), "xlim": limits}
