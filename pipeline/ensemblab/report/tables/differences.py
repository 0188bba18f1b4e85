"""Paired differences, with intervals and verdicts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ensemblab.analysis.comparisons import Comparison, compare
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.statistics import BETTER, WORSE
from ensemblab.report.tables.model import BLANK, METHOD, Column, Entry, Table, TableRow, number, signed, words

_COLUMNS = [
    METHOD,
    Column("Baseline", numeric=False),
    *map(Column, ("Difference", "95% interval", "p (Holm)", "Detectable")),
    Column("Verdict", numeric=False),
]


def difference_tables(findings: Findings) -> Iterator[Table]:
    seeds = len(findings.plan.seeds)
    caption = "One seed gives no interval and no verdict."
    if seeds > 1:
        caption = (
            f"Method minus baseline, paired over n = {seeds} seeds. Each t interval is for its difference alone. The "
            "verdict is at 5% after Holm's correction within one data set and model, with variants as a family of "
            "their own, so an interval can exclude zero and still earn none. Detectable is the smallest true "
            "difference that these seeds would find four times in five. "
            "All this covers seed noise on this one test set."
        )
    title = "Paired differences in test accuracy (points)"
    yield Table("differences", title, caption, _COLUMNS, _rows(findings.comparisons, 2), judges=True)
    caption = f"Lower is better, and the correction is apart from accuracy's. {caption}" if seeds > 1 else caption
    title = "Paired differences in test NLL (nats)"
    yield Table("differences_nll", title, caption, _COLUMNS, _rows(compare(findings.arms, "nll"), 3), judges=True)


def interval_entry(comparison: Comparison, form: str) -> Entry:
    low, high = comparison.difference.low, comparison.difference.high
    if low is None or high is None:
        return BLANK
    text = f"[{signed(low, form)}, {signed(high, form)}]"
    return Entry(text, {"low": low, "high": high}, (comparison.arm, comparison.baseline))


def _rows(comparisons: Sequence[Comparison], digits: int) -> list[TableRow]:
    rows = []
    for comparison in comparisons:
        difference, arms, form = comparison.difference, (comparison.arm, comparison.baseline), f"+.{digits}f"
        p = BLANK
        if difference.p_holm is not None:
            text = "< 0.001" if difference.p_holm < 0.001 else f"{difference.p_holm:.3f}"
            p = Entry(text, {"": difference.p_holm, "before correction": difference.p}, arms)
        entries = [
            *(words(arm.label, arm) for arm in arms),
            Entry(signed(difference.mean, form), {"": difference.mean, "n": difference.n}, arms),
            interval_entry(comparison, form),
            p,
            number(difference.detectable, f".{digits}f", *arms),
            replace(words(difference.verdict), bold=difference.verdict in (BETTER, WORSE)),
        ]
        rows.append(TableRow(entries, comparison.arm.setting.label))
    return rows
