"""Paired differences: the study's conclusions on new images, and the verdicts on this test set."""

from collections.abc import Iterator, Sequence

from ensemblab.analysis.comparisons import Comparison, compare
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.statistics import BETTER, UNCLEAR, WORSE
from ensemblab.report.notes import counted
from ensemblab.report.tables.model import BLANK, METHOD, Column, Entry, Table, TableRow, number, signed, words
from ensemblab.report.wording import SCORES, conclusion_words, joined, ruled_out, verdict_words

_PAIR = [METHOD, Column("Baseline", numeric=False), Column("Difference")]
_ON_NEW = Column("On new images")
_COLUMNS = [*_PAIR, *map(Column, ("95% interval", "p (Holm)", "Detectable")), Column("Verdict", numeric=False), _ON_NEW]
_ONE_SEED = "One seed gives no interval and no verdict."


def conclusion_table(findings: Findings) -> Table:
    seeds, rows = len(findings.plan.seeds), []
    for comparison in findings.scored:
        text = conclusion_words(comparison)
        if text == UNCLEAR:
            text += f": {ruled_out([comparison], losses=False)}"
        bold = comparison.conclusion in (BETTER, WORSE)
        entries = [
            *_pair(comparison, "+.2f"),
            _new_entry(comparison, "+.2f"),
            _p_entry(comparison, comparison.p_study, comparison.on_new.p if comparison.on_new else None),
            Entry(text, {"": comparison.conclusion, "in words": text}, bold=bold),
        ]
        rows.append(TableRow(entries, comparison.arm.setting.label))
    caption = (
        f"Method minus baseline over {seeds} seeds. The interval is for new seeds on new images like these"
        f"{_whole_groups(findings)}. p and the conclusion allow for the study's {counted(len(rows), 'comparison')}."
    )
    columns = [*_PAIR, Column("95% interval"), Column("p (study)"), Column("Conclusion", numeric=False)]
    title = f"Conclusions: {SCORES[findings.plan.score]} on new images (points)"
    return Table("conclusions", title, caption if seeds > 1 else _ONE_SEED, columns, rows, judges=True)


def difference_tables(findings: Findings) -> Iterator[Table]:
    if findings.plan.score == "balanced_accuracy":
        yield difference_table(findings, "differences_balanced", "balanced test accuracy (points)", findings.scored, 2)
    yield difference_table(findings, "differences", "test accuracy (points)", findings.comparisons, 2)
    losses = compare(findings.arms, "nll", findings.groups)
    yield difference_table(findings, "differences_nll", "test NLL (nats)", losses, 3, "Lower is better. ")


def difference_table(
    findings: Findings, name: str, what: str, comparisons: Sequence[Comparison], digits: int, preface: str = ""
) -> Table:
    seeds = len(findings.plan.seeds)
    caption = (
        f"{preface}Method minus baseline over {seeds} seeds. The last column is the 95% interval on new images"
        f"{_whole_groups(findings)}. The rest is for new seeds on this same test set, with p and the verdict "
        "corrected within one data set and model. Detectable is the least true difference found four times in five."
    )
    rows = [_row(comparison, digits) for comparison in comparisons]
    title = f"Paired differences in {what}"
    return Table(name, title, caption if seeds > 1 else _ONE_SEED, _COLUMNS, rows, judges=True)


def interval_entry(comparison: Comparison, form: str) -> Entry:
    return _bounds(comparison, comparison.difference.low, comparison.difference.high, form)


def _new_entry(comparison: Comparison, form: str) -> Entry:
    return _bounds(comparison, comparison.on_new.low, comparison.on_new.high, form) if comparison.on_new else BLANK


def _bounds(comparison: Comparison, low: float | None, high: float | None, form: str) -> Entry:
    if low is None or high is None:
        return BLANK
    text = f"[{signed(low, form)}, {signed(high, form)}]"
    return Entry(text, {"low": low, "high": high}, (comparison.arm, comparison.baseline))


def _whole_groups(findings: Findings) -> str:
    labels = {arm.setting.dataset: arm.setting.dataset_label for arm in findings.every_arm}
    counts = [f"{labels[name]} has {len(set(groups.tolist())):,}" for name, groups in findings.groups.items()]
    return f", drawn in whole groups ({joined(counts)})" if counts else ""


def _pair(comparison: Comparison, form: str) -> list[Entry]:
    difference, arms = comparison.difference, (comparison.arm, comparison.baseline)
    mean = Entry(signed(difference.mean, form), {"": difference.mean, "n": difference.n}, arms)
    return [*(words(arm.label, arm) for arm in arms), mean]


def _p_entry(comparison: Comparison, corrected: float | None, alone: float | None) -> Entry:
    if corrected is None:
        return BLANK
    text = "< 0.001" if corrected < 0.001 else f"{corrected:.3f}"
    return Entry(text, {"": corrected, "before correction": alone}, (comparison.arm, comparison.baseline))


def _row(comparison: Comparison, digits: int) -> TableRow:
    difference, form = comparison.difference, f"+.{digits}f"
    text = verdict_words(difference)
    entries = [
        *_pair(comparison, form),
        interval_entry(comparison, form),
        _p_entry(comparison, difference.p_holm, difference.p),
        number(difference.detectable, f".{digits}f", comparison.arm, comparison.baseline),
        Entry(text, {"": difference.verdict, "in words": text}, bold=difference.verdict in (BETTER, WORSE)),
        _new_entry(comparison, form),
    ]
    return TableRow(entries, comparison.arm.setting.label)
