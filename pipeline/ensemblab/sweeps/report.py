"""A sweep's table, plot and runs. Where there is validation data, only the runs have a test score."""

from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from ensemblab.analysis.arms import Curve, grouped
from ensemblab.config.catalog import METHODS
from ensemblab.report.figures import canvas
from ensemblab.report.tables.formats import one_line, spreadsheet, write_table
from ensemblab.report.tables.model import BLANK, Column, Row, Table, number, spread_entry, words
from ensemblab.report.wording import SCORES, over_seeds
from ensemblab.runs.folder import Record
from ensemblab.sweeps.grid import why_overruled
from ensemblab.sweeps.ranking import Means, Ranked, Ranking

SPLITS = {"val": "Validation", "test": "Test"}
FILES = ("plot.pdf", "plot.png", "runs.csv", "table.csv", "table.md", "table.tabular.tex", "table.tex")


def write_sweep(ranking: Ranking, folder: Path) -> list[Path]:
    """Returns the files. There is no plot if no point has a score."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        (folder / name).unlink(missing_ok=True)
    write_table(table := _table(ranking), folder)
    _write_runs(ranking, folder / "runs.csv")
    if any(row.score for row in ranking.rows):
        with canvas.house_style():
            canvas.save(canvas.Chart("plot", table.title, table.caption, _plot(ranking)), folder, table.notes)
    return [folder / name for name in FILES if (folder / name).exists()]


def describe(ranking: Ranking) -> str:
    """The table, for a terminal."""
    table = _table(ranking)
    lines = [[one_line(entry.text) for entry in row.entries] for row in table.rows]
    body = tabulate(lines, [column.title for column in table.columns], "plain", disable_numparse=True)
    return "\n".join([body, "", table.caption, *table.notes])


def _write_runs(ranking: Ranking, path: Path) -> None:
    """Every point's runs.csv in one, after the point's experiment and values."""
    lines = []
    for tried in (row.tried for row in ranking.rows):
        for run in tried.runs:
            point = {f"params.{k}" if k in run else k: spreadsheet(v) for k, v in tried.point.settings.items()}
            lines.append({"experiment": spreadsheet(tried.experiment), **point, **run})
    if lines:
        pd.DataFrame(lines).to_csv(path, index=False, lineterminator="\n")


def _label(record: Record) -> str:
    job = record.job
    return (job.arm or METHODS[job.method].label) + f" ({job.variant})" * bool(job.variant)


def _quantity(ranking: Ranking) -> str:
    return f"{SPLITS[ranking.split]} {SCORES[ranking.metric]} (%)"


def _table(ranking: Ranking) -> Table:
    points, scores = [row.tried.point for row in ranking.rows], [row.score for row in ranking.rows if row.score]
    methods = list(dict.fromkeys(_label(record) for score in scores for record in score.records))
    columns = [Column("Rank"), *(Column(key, numeric=False) for key in points[0].settings)]
    columns += map(Column, (_quantity(ranking), f"{SPLITS[ranking.split]} NLL", *(f"{name} (%)" for name in methods)))
    columns += [Column("Status", numeric=False), Column("Experiment", numeric=False)]
    caption = f"Each score is the mean over the runs that the swept keys affect: {', '.join(methods)}. "
    caption = caption + over_seeds(score.accuracy.n for score in scores) if scores else "No point has a score."
    notes = [f"Not ranked: {ranking.refusal}." if ranking.refusal else ranking.caution, why_overruled(points)]
    notes += ["A quick trial, with few epochs and images."] * any(point.plan.trial for point in points)
    rows, title = [_row(row, methods) for row in ranking.best_first], f"Sweep of {', '.join(points[0].settings)}"
    return Table("table", title, caption, columns, rows, notes=[note for note in notes if note])


def _row(row: Ranked, methods: list[str]) -> Row:
    entries = [BLANK] * (2 + len(methods))
    if score := row.score:
        own = grouped(score.records, _label)
        entries = [replace(spread_entry(score.accuracy, 2), bold=row.rank == 1), number(score.nll, ".4f")]
        entries += [spread_entry(score.spread(own[method]), 2) if method in own else BLANK for method in methods]
    values, name = map(words, row.tried.point.settings.values()), words(row.tried.experiment)
    return Row([number(row.rank, "d"), *values, *entries, words(row.status), BLANK if row.tried.error else name])


def _plot(ranking: Ranking) -> canvas.Sheet:
    """Along the key with the most values: a panel for each arm, and a line for each combination of the other keys."""
    grid = pd.DataFrame(row.tried.point.settings for row in ranking.rows)
    key, *others = sorted(grid.columns[grid.nunique() > 1], key=lambda name: -grid[name].nunique()) or grid.columns
    values, curves = list(grid[key].unique()), dict[str, dict[str, Curve]]()
    with suppress(ValueError):
        values = sorted(values, key=float)
    for row in sorted(ranking.rows, key=lambda row: values.index(row.tried.point.settings[key])):
        settings, score = row.tried.point.settings, row.score or Means([], {}, 0)
        for job, label in ((record.job, _label(record)) for record in score.records):
            lines = curves.setdefault(f"{label}: {job.model} on {job.dataset}", {})
            line = lines.setdefault(" ".join(f"{name}={settings[name]}" for name in others), {})
            line.setdefault(values.index(settings[key]), []).append(score.scores[job.name])
    ticks = [canvas.fitted(value, 14) for value in values]
    step = 1 + len(ticks) * (1 + max(map(len, ticks))) // 38  # so many characters fit along the axis
    options, panels = {"xticks": range(0, len(ticks), step), "xticklabels": ticks[::step]}, []
    for title, lines in curves.items():
        drawn = [canvas.Line(*each, tint, "-o") for each, tint in zip(lines.items(), cycle(canvas.COLOURS[2:]))]
        panels.append(canvas.Panel(title, key, _quantity(ranking), drawn, options))
    return canvas.plot(panels)
