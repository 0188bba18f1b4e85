"""Each difference with its interval and its verdict: as a table for each score, and as comparisons.csv."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from ensemblab.analysis.comparisons import Comparison
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.verdicts import BETTER, WORSE, Scale
from ensemblab.report.notes import untested_classes, verdict_notes
from ensemblab.report.tables.model import BLANK, Column, Entry, Row, Table, words
from ensemblab.report.wording import cost, counted, joined, ruled_out, signed

_JUDGED = ("difference", "low", "high", "verdict", "seeds")
COLUMNS = ["dataset", "model", "arm", "baseline", *_JUDGED, *(f"nll_{name}" for name in _JUDGED)]
COLUMNS += ["score", "epochs_ratio", "untested_classes"]


def comparisons_frame(findings: Findings) -> pd.DataFrame:
    rows = []
    for c, nll in zip(findings.comparisons, findings.nll_comparisons, strict=True):
        row: list[object] = [c.arm.setting.dataset, c.arm.setting.model, c.arm.key, c.baseline.key]
        for each in (c.difference, nll.difference):
            row += [each.mean, *(each.interval or (None, None)), each.verdict, each.seeds]
        rows.append([*row, c.score, c.arm.ratio("epochs", c.baseline), "; ".join(untested_classes(c.arm))])
    return pd.DataFrame(rows, columns=COLUMNS)


def difference_table(findings: Findings, name: str, what: str, comparisons: Sequence[Comparison]) -> Table:
    titles = ("Method", "Baseline", "Difference", "95% interval", "Verdict", "Cost")
    entries = [entries_of(comparison) for comparison in comparisons]
    kept = [index for index in range(len(titles)) if any(row[index] is not BLANK for row in entries)]
    columns = [Column(titles[index], numeric=index in (2, 3)) for index in kept]
    rows = [Row([row[i] for i in kept], c.arm.setting.label) for c, row in zip(comparisons, entries, strict=True)]
    arms = list(dict.fromkeys(arm for c in comparisons for arm in (c.arm, c.baseline)))
    caption, notes = how_to_read(findings, comparisons), list(verdict_notes(findings))
    return Table(name, f"Differences in {what}", caption, columns, rows, arms, notes)


def entries_of(comparison: Comparison) -> list[Entry]:
    arm, baseline, difference, score = comparison.arm, comparison.baseline, comparison.difference, comparison.score
    digits, interval = 2 if Scale.of(score).point == 1 else 3, BLANK
    basis = [
        f"{signed(own.value(score) - base.value(score), f'+.{digits}f')} is {own.value(score):.{digits}f} in "
        f"{own.folders}, minus {base.value(score):.{digits}f} in {base.folders}"
        for own, base in comparison.pairs
    ]
    runs = list(dict.fromkeys(result.run for pair in comparison.pairs for result in pair))
    mean = Entry(signed(difference.mean, f"+.{digits}f"), {"": difference.mean, "n": difference.seeds}, basis, runs)
    if bounds := difference.interval:
        text = " to ".join(signed(bound, f"+.{digits}f") for bound in bounds)
        interval = Entry(text, {"low": bounds[0], "high": bounds[1]})
    remark, dearer = ruled_out(comparison), cost(arm, baseline)
    verdict = Entry(difference.verdict + f": {remark}" * bool(remark), {"": difference.verdict, "remark": remark})
    verdict = replace(verdict, bold=difference.verdict in (BETTER, WORSE))
    return [words(arm.label), words(baseline.label), mean, interval, verdict, words(dearer) if dearer else BLANK]


def how_to_read(findings: Findings, comparisons: Sequence[Comparison]) -> str:
    if not any(c.difference.interval for c in comparisons):
        return "Method minus baseline. There is no interval, so any of these differences may be noise."
    plan, scale = findings.plan, Scale.of(comparisons[0].score)
    leans = any(ruled_out(c).startswith("leans") for c in comparisons)
    seeds = joined((str(count) for count in sorted(c.difference.seeds for c in comparisons)), "or")
    labels = {c.arm.setting.dataset: c.arm.setting.dataset_label for c in comparisons}
    groups = [
        f"{labels[n]} has {len({*a.test_groups}):,}"
        for n, a in findings.abouts.items()
        if n in labels and a.test_groups
    ]
    return (
        f"Method minus baseline, over {seeds} seeds{', so lower is better' * (scale.sign < 0)}. The 95% interval "
        "covers the luck of both the seeds and the test images. "
        + (f"Related images are counted in whole groups ({joined(groups)}). " if groups else "")
        + "Undecided comparisons got more seeds, as planned, and the intervals are widened for that. "
        * plan.second_look
        + f"“Better” and “worse” pass a stricter test, as the study makes {counted(len(comparisons), 'comparison')}. "
        + "“Leans” means that the interval excludes zero, but the difference fails that test. " * leans
        + f"“Equivalent” means within ±{plan.margin * scale.point:g}."
    )
