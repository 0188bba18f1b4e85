"""A sweep's table, plot and runs. Where there is validation data, only the runs have a test score."""

import csv
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ensemblab.analysis.arms import grouped
from ensemblab.config.methods import METHODS
from ensemblab.report.escape import one_line, spreadsheet
from ensemblab.report.figures import canvas
from ensemblab.report.tables import model
from ensemblab.report.tables.formats import write_table
from ensemblab.report.wording import SCORES
from ensemblab.sweeps.grid import why_overruled
from ensemblab.sweeps.ranking import Ranking, Standing

SPLITS = {"val": "Validation", "test": "Test"}


def write_sweep(ranking: Ranking, folder: Path) -> list[Path]:
    """Returns the files. There is no plot if no point has a score."""
    folder.mkdir(parents=True, exist_ok=True)
    names = ("plot.pdf", "plot.png", "runs.csv", "table.csv", "table.md", "table.tabular.tex", "table.tex")
    files = [folder / name for name in names]
    for file in files:
        file.unlink(missing_ok=True)
    table = _table(ranking)
    write_table(table, folder)
    _write_runs(ranking, folder / "runs.csv")
    if any(row.score for row in ranking.rows):
        keys = [key for key in ranking.rows[0].tried.point.settings if len(_values(ranking, key)) > 1]
        with canvas.house_style():
            figure = _lines(ranking, keys[0]) if len(keys) == 1 else _heat_maps(ranking, keys)
            canvas.save(canvas.Chart("plot", table.title, table.caption, figure, ()), folder, table.notes)
    return [file for file in files if file.exists()]


def describe(ranking: Ranking) -> str:
    """The table, for a terminal."""
    table = _table(ranking)
    lines = [[column.title for column in table.columns]]
    lines += [[one_line(entry.text) for entry in row.entries] for row in table.rows]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    padded = ["  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) for line in lines]
    return "\n".join([*map(str.rstrip, padded), "", table.caption, *table.notes])


def _write_runs(ranking: Ranking, path: Path) -> None:
    """Every point's runs.csv in one, after the point's experiment and values."""
    lines = []
    for tried in (row.tried for row in ranking.rows):
        for run in tried.runs:
            point = {f"params.{k}" if k in run else k: spreadsheet(v) for k, v in tried.point.settings.items()}
            lines.append({"experiment": spreadsheet(tried.experiment), **point, **run})
    if lines:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list({key: None for line in lines for key in line}), lineterminator="\n")
            writer.writeheader()
            writer.writerows(lines)


def _label(method: str, variant: str) -> str:
    return (METHODS[method].label if method in METHODS else method) + f" ({variant})" * bool(variant)


def _table(ranking: Ranking) -> model.Table:
    first, split = ranking.rows[0].tried.point, SPLITS[ranking.split]
    columns = [model.Column("Rank"), *(model.Column(key, numeric=False) for key in first.settings)]
    columns += [model.Column(f"{split} {SCORES[ranking.metric]} (%)"), model.Column(f"{split} NLL")]
    scores = [row.score for row in ranking.rows if row.score]
    methods = {method: _label(*method) for score in scores for method in score.by_method}
    columns += [model.Column(f"{label} (%)") for label in methods.values()]
    columns += [model.Column("Status", numeric=False), model.Column("Experiment", numeric=False)]
    caption = "No point has a score."
    if scores:
        caption = f"Each score is the mean over the runs that the swept keys affect: {', '.join(methods.values())}. "
        caption += model.over_seeds(scores[0].accuracy.n) if len({s.accuracy.n for s in scores}) == 1 else ""
    notes = [
        f"Not ranked: {ranking.refusal}." if ranking.refusal else ranking.caution,
        why_overruled([row.tried.point for row in ranking.rows]),
        "A quick trial, with few epochs and images."
        if any(row.tried.point.plan.trial for row in ranking.rows)
        else None,
    ]
    rows = [_row(row, methods) for row in ranking.best_first]
    title = f"Sweep of {', '.join(first.settings)}"
    return model.Table("table", title, caption.strip(), columns, rows, notes=[note for note in notes if note])


def _row(row: Standing, methods: Iterable[tuple[str, str]]) -> model.Row:
    score, tried = row.score, row.tried
    found = score.by_method if score else {}
    return model.Row(
        [
            model.number(row.rank, "d"),
            *map(model.words, tried.point.settings.values()),
            replace(model.spread_entry(score.accuracy, 2), bold=row.rank == 1) if score else model.BLANK,
            model.number(score.nll if score else None, ".4f"),
            *(model.spread_entry(found[method], 2) if method in found else model.BLANK for method in methods),
            model.words(row.status),
            model.BLANK if tried.error else model.words(tried.experiment),
        ]
    )


def _values(ranking: Ranking, key: str) -> list[str]:
    """In rising order if they are numbers, else as given."""
    values = list(dict.fromkeys(row.tried.point.settings[key] for row in ranking.rows))
    try:
        return sorted(values, key=float)
    except ValueError:
        return values


def _lines(ranking: Ranking, key: str) -> Figure:
    """A panel for each data set and model, and in it a line for each method."""
    values = _values(ranking, key)
    scores = {row.tried.point.settings[key]: row.score for row in ranking.rows}
    statuses = {row.tried.point.settings[key]: row.status for row in ranking.rows}
    arms = dict.fromkeys(arm for score in scores.values() if score for arm in score.by_arm)
    settings = grouped(arms, lambda arm: arm[:2])
    variants = list(dict.fromkeys(arm[3] for arm in arms))
    figure, panels = canvas.panels(len(settings))
    for axes, ((dataset, network), found) in zip(panels, settings.items(), strict=True):
        for arm in found:
            spreads = [score.by_arm.get(arm) if score else None for score in map(scores.get, values)]
            axes.errorbar(
                range(len(values)),
                [spread.mean if spread else np.nan for spread in spreads],
                [spread.sd or 0 if spread else 0 for spread in spreads],
                color=canvas.colour(arm[2]),
                marker="osD^vPX*"[variants.index(arm[3]) % 8],
                label=_label(*arm[2:]),
            )
        ticks = [canvas.fitted(value, 14) + f"\n{statuses[value]}" * (scores[value] is None) for value in values]
        axes.set_xticks(range(len(values)), ticks, rotation=90 if len(values) > 8 else 0)
        axes.set(title=canvas.fitted(f"{network} on {dataset}", 42), xlabel=key, xlim=(-0.4, len(values) - 0.6))
        axes.set_ylabel(f"{SPLITS[ranking.split]} {SCORES[ranking.metric]} (%)")
    canvas.legend(figure)
    return figure


def _heat_maps(ranking: Ranking, keys: list[str]) -> Figure:
    """The two keys with the most values are the axes, and any others get a panel for each combination."""
    down, across, *others = sorted(keys, key=lambda key: -len(_values(ranking, key)))
    ys, xs = _values(ranking, down), _values(ranking, across)
    sheets = grouped(ranking.rows, lambda row: " ".join(f"{key}={row.tried.point.settings[key]}" for key in others))
    means = [row.score.accuracy.mean for row in ranking.rows if row.score]
    figure, panels = canvas.panels(len(sheets), size=(max(3.3, 0.5 * len(xs) + 1), max(2.5, 0.22 * len(ys))))
    for axes, (title, rows) in zip(panels, sheets.items(), strict=True):
        cells = np.full((len(ys), len(xs)), np.nan)
        for row in rows:
            y, x = ys.index(row.tried.point.settings[down]), xs.index(row.tried.point.settings[across])
            if row.score:
                cells[y, x] = row.score.accuracy.mean
            text, weight = f"{cells[y, x]:.2f}" if row.score else row.status, "bold" if row.rank == 1 else "normal"
            backing = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1.5}
            axes.text(x, y, text, ha="center", va="center", fontweight=weight, bbox=backing)
        image = axes.imshow(cells, vmin=min(means), vmax=max(means), cmap="viridis", aspect="auto", origin="lower")
        axes.set_xticks(range(len(xs)), [canvas.fitted(value, 12) for value in xs])
        axes.set_yticks(range(len(ys)), [canvas.fitted(value, 14) for value in ys])
        axes.set(title=canvas.fitted(title, 42), xlabel=across, ylabel=down)
        axes.grid(False)
    figure.colorbar(image, ax=panels, label=f"{SPLITS[ranking.split]} {SCORES[ranking.metric]} (%)")
    return figure
