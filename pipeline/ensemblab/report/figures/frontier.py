"""Quality against cost, and the arms that no other beats on both."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ensemblab.analysis.arms import Arm, by_setting
from ensemblab.analysis.findings import Findings
from ensemblab.report.figures.canvas import DPI, GREY, Chart, colour, name_in_margin
from ensemblab.report.tables.summary import FLOPS, HOW_COUNTED, with_prefix
from ensemblab.report.wording import SCORES


def frontier(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Of (cost, quality) points, those that are better than every other at their cost or below, cheapest first."""
    kept: list[tuple[float, float]] = []
    for cost, quality in sorted(points, key=lambda point: (point[0], -point[1])):
        if not kept or quality > kept[-1][1]:
            kept.append((cost, quality))
    return kept


def frontier_charts(findings: Findings) -> Iterator[Chart]:
    score = findings.plan.score
    qualities = {score: f"Test {SCORES[score]} (%)", "nll": "Test NLL"}
    for setting, found in by_setting(findings.plain).items():
        costs = [cost for cost in FLOPS if all(arm.has(cost) and arm.spread(cost).mean > 0 for arm in found)]
        if not costs or len(found) < 2:
            continue
        figure = Figure((2.6 + 3.5 * len(costs), 2 * max(2.2, 0.8 + 0.17 * len(found))), DPI, layout="constrained")
        grid = figure.subplots(2, len(costs), squeeze=False, sharex="col", sharey="row")
        for row, (quality, title) in zip(grid, qualities.items(), strict=True):
            for panel, cost in zip(row, costs, strict=True):
                _draw(panel, found, cost, quality)
                panel.set(xlabel=f"{FLOPS[cost]} FLOPs", ylabel=title)
                panel.label_outer()
            name_in_margin(row[-1], {arm: arm.spread(quality).mean for arm in found})
        caption = (
            "Means over the seeds. The thick grey line is the frontier: the best that was reached at each cost or "
            f"less. Filled marks lie on it, which does not make their lead real. {HOW_COUNTED}"
        )
        name = f"frontier.{setting.dataset}.{setting.model}"
        yield Chart(name, f"Quality against cost: {setting.label}", caption, figure, found)


def _draw(panel: Axes, arms: Sequence[Arm], cost: str, quality: str) -> None:
    sign = -1 if quality == "nll" else 1
    # To three digits, or a few more FLOPs in a head would leave a worse arm on the frontier.
    points = {arm: (float(f"{arm.spread(cost).mean:.3g}"), sign * arm.spread(quality).mean) for arm in arms}
    best, spent = frontier(list(points.values())), [spent for spent, _ in points.values()]
    low, high = min(spent) / 1.3, max(spent) * 1.3
    steps = np.array([*best, (high, best[-1][1])])
    panel.step(steps[:, 0], sign * steps[:, 1], where="post", color=GREY, linewidth=2.5, alpha=0.6)
    for arm, (x, y) in points.items():
        tint = colour(arm.info.id)
        panel.axhline(sign * y, color=tint, linewidth=0.5, alpha=0.45, zorder=1)  # it leads to the name
        panel.plot(x, sign * y, "o", color=tint, markersize=5.5, markerfacecolor=tint if (x, y) in best else "white")
    panel.grid(False, axis="y")
    panel.set(xscale="log", xlim=(low, high))
    subs = (1,) if high > 200 * low else (1, 2, 5) if high > 6 * low else (1, 1.5, 2, 3, 5, 7)
    panel.xaxis.set(major_locator=LogLocator(subs=subs), minor_formatter=NullFormatter())
    panel.xaxis.set_major_formatter(FuncFormatter(lambda count, _: with_prefix(count)))
    panel.minorticks_off()
