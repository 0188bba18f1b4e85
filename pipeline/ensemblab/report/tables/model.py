"""A table, apart from any format, and how one is made from a description of its columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from ensemblab.analysis.arms import Arm, Spread, by_setting, grouped
from ensemblab.report.wording import signed

Value = float | str | None


@dataclass(frozen=True)
class Entry:
    """A cell. People read `text`; the CSV has `values` at full precision, each under its column's title and its key.

    `basis` has a line for each of the `runs` behind it. `rank` is the number shown, if the entry competes for bold.
    """

    text: str
    values: Mapping[str, Value] = field(default_factory=dict)
    basis: Sequence[str] = ()
    runs: Sequence[str] = ()
    rank: float | None = None
    bold: bool = False


BLANK = Entry("–")


@dataclass(frozen=True)
class Column:
    title: str
    entry: Callable[[Arm], Entry] = lambda _: BLANK
    group: str = ""
    numeric: bool = True

    @property
    def full_title(self) -> str:
        return f"{self.group} / {self.title}" if self.group else self.title


@dataclass(frozen=True)
class Row:
    entries: Sequence[Entry]
    section: str = ""


@dataclass(frozen=True)
class Table:
    """`sections` is what the rows' sections are, as a CSV heading."""

    name: str
    title: str
    caption: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    arms: Sequence[Arm] = ()
    notes: Sequence[str] = ()
    sections: str = "Setting"

    @property
    def spans(self) -> list[tuple[str, int]]:
        """The upper row of a two-row heading, as (group, columns); empty if one row is enough."""
        spans = [(group, len(list(run))) for group, run in groupby(column.group for column in self.columns)]
        return spans if any(group for group, _ in spans) else []

    @property
    def blocks(self) -> list[tuple[str, list[Row]]]:
        return [(section, list(rows)) for section, rows in groupby(self.rows, lambda row: row.section)]


def words(text: str) -> Entry:
    return Entry(text, {"": text})


def number(value: float | None, form: str) -> Entry:
    return BLANK if value is None else Entry(signed(value, form), {"": value})


def spread_entry(spread: Spread, digits: int, deviation: bool = True) -> Entry:
    text = f"{spread.mean:,.{digits}f}" + (f" ± {spread.sd:,.{digits}f}" if deviation and spread.sd is not None else "")
    return Entry(text, {"": spread.mean, "sd": spread.sd, "n": spread.n})


def measure(metric: str, title: str, digits: int, best: int = 0, group: str = "", deviation: bool = True) -> Column:
    """A metric's mean over seeds. `best` is 1 if the highest is best, and -1 if the lowest.

    An arm with more epochs than plain training does not compete for bold.
    """

    def entry(arm: Arm) -> Entry:
        if not arm.has(metric):
            return Entry("diverged", {"status": "diverged"}) if arm.diverged and best else BLANK
        spread, competes = arm.spread(metric), best and (arm.ratio("epochs", arm.plain) or 1) <= 1
        basis = [f"{result.value(metric):,.{digits}f} in {result.folders}" for result in arm.results]
        rank = best * round(spread.mean, digits) if competes else None
        runs = [result.run for result in arm.results]
        return replace(spread_entry(spread, digits, deviation), basis=basis, runs=runs, rank=rank)

    return Column(title, entry, group)


def arm_table(
    name: str,
    title: str,
    caption: str,
    arms: Sequence[Arm],
    columns: Sequence[Column],
    across: Literal["columns", "datasets", "settings"] = "columns",
) -> Table:
    """Methods down. Columns and rows that would hold only dashes are left out.

    Each setting is a block of rows, unless `datasets` go across (the INE paper's Table 5) or `settings` (its Table 3).
    """
    headings: dict[object, Column] = {}
    cells: dict[Arm, dict[object, Entry]] = {arm: {} for arm in arms}
    for setting, found in by_setting(arms).items():
        for index, column in enumerate(columns):
            entries = {arm: entry for arm in found if (entry := column.entry(arm)) is not BLANK}
            ranks = [entry.rank for entry in entries.values() if entry.rank is not None]
            key, heading = {
                "columns": (index, column),
                "datasets": ((setting.dataset, index), replace(column, group=setting.dataset_label)),
                "settings": (setting, Column(setting.model_label, group=setting.dataset_label)),
            }[across]
            for arm, entry in entries.items():
                headings[key] = heading
                cells[arm][key] = replace(entry, bold=len(ranks) > 1 and entry.rank == max(ranks))
    keys = [index for index in range(len(columns)) if index in headings] if across == "columns" else list(headings)
    shown, rows = [arm for arm in arms if cells[arm]], []
    blocks = grouped(shown, lambda arm: {"columns": arm.setting, "datasets": arm.setting.model}.get(across))
    for block in blocks.values():
        for row in grouped(sorted(block, key=lambda arm: (bool(arm.variant), arm.order)), lambda arm: arm.key).values():
            known, setting = {key: entry for arm in row for key, entry in cells[arm].items()}, row[0].setting
            section = {"columns": setting.label, "datasets": setting.model_label}.get(across)
            label = words(max((arm.label for arm in row), key=len))
            rows += [Row([label, *(known.get(k, BLANK) for k in keys)], section or "Variants" * bool(row[0].variant))]
    sections = {"columns": "Setting", "datasets": "Model", "settings": "Section"}[across]
    heads = [Column("Method", numeric=False), *map(headings.__getitem__, keys)]
    return Table(name, title, caption.strip(), heads, rows, shown, (), sections)
