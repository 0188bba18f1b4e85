"""Each arm's validation score against its rate."""

from collections.abc import Iterator

from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from ensemblab.analysis.arms import grouped
from ensemblab.analysis.findings import Findings
from ensemblab.report.figures.canvas import GREY, Chart, colour, fitted, legend, panels
from ensemblab.report.wording import SCORES


def tuning_charts(findings: Findings) -> Iterator[Chart]:
    score = findings.plan.score
    for setting, arms in grouped(findings.tuning, lambda arm: arm.setting).items():
        figure, axes = panels(len(arms), 4, (2.5, 2.0))
        for index, (panel, each) in enumerate(zip(axes, arms, strict=True)):
            tried = [(rate, getattr(trial, score)) for rate, trial in zip(each.rates, each.tuned.trials, strict=True)]
            tint = colour(each.arm.info.id) if each.arm else GREY
            if finite := sorted(point for point in tried if point[1] is not None):
                alone = list(each.search.space) == ["lr"]  # else the points differ in more than the rate
                panel.plot(*zip(*finite, strict=True), "o-" if alone else "o", color=tint, markersize=4)
                panel.plot(*tried[each.tuned.winner], "o", color="black", fillstyle="none", ms=11, label="Chosen")
            if lost := [rate for rate, value in tried if value is None]:
                foot = panel.get_xaxis_transform()
                panel.plot(lost, [0.04] * len(lost), "x", color="black", transform=foot, label="Diverged")
            panel.set(title=fitted(each.label, 30, 1), xscale="log", xlabel="Learning rate")
            panel.set_ylabel(f"Validation {SCORES[score]} (%)" * (index % 4 == 0), fontsize=7.5)
            panel.margins(0.12)
            steps = (1, 3) if max(each.rates) <= 100 * min(each.rates) else (1,)
            panel.xaxis.set(major_locator=LogLocator(subs=steps, numticks=5), minor_formatter=NullFormatter())
            panel.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        legend(figure)
        caption = "A point for each trial. Where they are not joined, other settings vary along with the rate."
        name, shown = (
            f"tuning.{setting.dataset}.{setting.model}",
            [each.arm for each in arms if each.arm in findings.arms],
        )
        yield Chart(name, f"Score against rate, {setting.label}", caption, figure, shown)
