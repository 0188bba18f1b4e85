"""A table, apart from any format, and the entries and layouts that tables have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from ensemblab.analysis.arms import Arm, by_setting, grouped, off_budget
from ensemblab.analysis.statistics import Spread

Value = float | str | None


@dataclass(frozen=True)
class Entry:
    """A cell. People read `text`; the CSV has `values` at full precision, each under its column's title and its key.

    `arms` are the ones that it was computed from. `rank` is the number shown, if the entry competes for bold.
    """

    text: str
    values: Mapping[str, Value] = field(default_factory=dict)
    arms: tuple[Arm, ...] = ()
    rank: float | None = None
    bold: bool = False


@dataclass(frozen=True)
class Column:
    title: str
    group: str = ""
    numeric: bool = True


@dataclass(frozen=True)
class TableRow:
    entries: Sequence[Entry]
    section: str = ""


Row = TableRow  # its name in earlier releases


@dataclass(frozen=True)
class Table:
    """`sections` is what the rows' sections are, as a CSV heading.

    A `timed` table depends on the hardware, and one that `judges` has verdicts in it.
    """

    name: str
    title: str
    caption: str
    columns: Sequence[Column]
    rows: Sequence[TableRow]
    sections: str = "Setting"
    timed: bool = False
    notes: Sequence[str] = ()
    judges: bool = False

    @property
    def arms(self) -> list[Arm]:
        return list(dict.fromkeys(arm for row in self.rows for entry in row.entries for arm in entry.arms))

    @property
    def spans(self) -> list[tuple[str, int]]:
        """The upper row of a two-row heading, as (group, columns); empty if one row is enough."""
        spans = [(group, len(list(run))) for group, run in groupby(column.group for column in self.columns)]
        return spans if any(group for group, _ in spans) else []


METHOD = Column("Method", numeric=False)
BLANK = Entry("–")


def words(text: str, *arms: Arm) -> Entry:
    return Entry(text, {"": text}, arms)


def number(value: float | None, form: str, *arms: Arm) -> Entry:
    return BLANK if value is None else Entry(signed(value, form), {"": value}, arms)


def signed(value: float, form: str) -> str:
    """With a true minus sign."""
    return format(value, form).replace("-", "−")


def spread_entry(spread: Spread, digits: int, *arms: Arm) -> Entry:
    text = f"{spread.mean:,.{digits}f}" + ("" if spread.sd is None else f" ± {spread.sd:,.{digits}f}")
    return Entry(text, {"": spread.mean, "sd": spread.sd, "n": spread.n}, arms)


def metric_entry(arm: Arm, metric: str, digits: int, best: int = 0) -> Entry:
    """`best` is 1 if the highest is best, and -1 if the lowest. The deep ensemble costs more, and never competes."""
    if arm.diverged:
        return Entry("diverged", {"status": "diverged"}, (arm,))
    if not arm.has(metric):
        return BLANK
    spread = arm.spread(metric)
    rank = best * round(spread.mean, digits) if best and arm.per_seed else None
    return replace(spread_entry(spread, digits, arm), rank=rank)


def embolden(rows: Sequence[TableRow]) -> list[TableRow]:
    """Bold the best entries of each column, where there is a contest. Those that read alike tie.

    An arm with more epochs than plain training does not compete.
    """
    arms = list(dict.fromkeys(arm for row in rows for entry in row.entries for arm in entry.arms))
    dearer = {arm for arm, plain in off_budget(arms) if arm.results[0].epochs > plain.results[0].epochs}
    rows = [
        replace(row, entries=[replace(e, rank=None) if dearer.intersection(e.arms) else e for e in row.entries])
        for row in rows
    ]
    columns = zip(*(row.entries for row in rows), strict=True)
    ranks = [[entry.rank for entry in column if entry.rank is not None] for column in columns]
    return [
        replace(
            row,
            entries=[replace(e, bold=len(r) > 1 and e.rank == max(r)) for e, r in zip(row.entries, ranks, strict=True)],
        )
        for row in rows
    ]


def arm_rows(arms: Iterable[Arm]) -> list[list[Arm]]:
    """The arms of each row, across settings: methods in the plan's order, then their variants."""
    rows = grouped(arms, lambda arm: arm.key).values()
    return sorted(rows, key=lambda row: (bool(row[0].variant), row[0].order))


def grid(arms: Sequence[Arm], entry: Callable[[Arm], Entry]) -> tuple[list[Column], list[TableRow]]:
    """The layout of the INE paper's Table 3: methods down, and models within data sets across."""
    settings = list(by_setting(arms))
    rows = []
    for row in arm_rows(arms):
        found = {arm.setting: entry(arm) for arm in row}
        entries = [words(row[0].label), *(found.get(setting, BLANK) for setting in settings)]
        rows.append(TableRow(entries, "Variants" if row[0].variant else ""))
    return [METHOD, *(Column(setting.model_label, setting.dataset_label) for setting in settings)], embolden(rows)


def blocks(arms: Sequence[Arm], entries: Sequence[Callable[[Arm], Entry]]) -> list[TableRow]:
    """The layout of the INE paper's Table 5: a block of methods for each model, and data sets across."""
    datasets = list(dict.fromkeys(arm.setting.dataset for arm in arms))
    rows = []
    for of_model in grouped(arms, lambda arm: arm.setting.model).values():
        block = []
        for row in arm_rows(of_model):
            found = {arm.setting.dataset: arm for arm in row}
            across = [entry(found[name]) if name in found else BLANK for name in datasets for entry in entries]
            block.append(TableRow([words(row[0].label), *across], row[0].setting.model_label))
        rows += embolden(block)
    return rows


def listing(arms: Iterable[Arm], entries: Callable[[Arm], Sequence[Entry]]) -> list[TableRow]:
    """A block of methods for each setting, and metrics across."""
    return [
        row
        for setting, found in by_setting(arms).items()
        for row in embolden([TableRow([words(arm.label), *entries(arm)], setting.label) for [arm] in arm_rows(found)])
    ]


def over_seeds(seeds: int) -> str:
    if seeds == 1:
        return "One seed, so no deviation is known."
    return f"Mean ± sample standard deviation over n = {seeds} seeds."
