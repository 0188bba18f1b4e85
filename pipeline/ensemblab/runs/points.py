"""reports/sweeps/NAME/points.json: a sweep's points, with their ranks and the runs that each used."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from ensemblab.errors import UserError
from ensemblab.files import atomic

RECORD = "points.json"


@dataclass(frozen=True)
class RankedPoint:
    """`uids` are those of all the point's training runs, whether it trained them or they were stored already."""

    experiment: str
    label: str
    settings: dict[str, str]
    metrics: dict[str, float]
    rank: int | None
    uids: list[str]
    failed: bool


def write_points(folder: Path, ranked: Sequence[RankedPoint]) -> Path:
    """The points of an earlier grid of this name stay, without their ranks."""
    try:
        points = {point.experiment: replace(point, rank=None) for point in _recorded(folder)}
    except (OSError, ValueError):
        points = {}
    points |= {point.experiment: point for point in ranked}
    with atomic(folder / RECORD) as path:
        path.write_bytes(TypeAdapter(list[RankedPoint]).dump_json(list(points.values()), indent=1) + b"\n")
    return folder / RECORD


def read_points(folder: Path) -> list[RankedPoint]:
    try:
        return _recorded(folder) if (folder / RECORD).exists() else _from_table(folder)
    except (OSError, KeyError, ValueError) as error:
        raise UserError(f"{folder} is not as the sweep wrote it. Run that sweep again.") from error


def _recorded(folder: Path) -> list[RankedPoint]:
    return TypeAdapter(list[RankedPoint]).validate_json((folder / RECORD).read_text(encoding="utf-8-sig"))


def _from_table(folder: Path) -> list[RankedPoint]:
    """Format 1's sweeps left only their table, which names no runs, and no experiment for a point that failed."""
    points, rows = [], csv.DictReader((folder / "table.csv").read_text(encoding="utf-8-sig").splitlines())
    for row in (row for row in rows if row["Experiment"]):
        title, split = ("Validation", "val") if "Validation NLL" in row else ("Test", "test")
        settings = {key: row[key].removeprefix("'") for key in list(row)[1 : list(row).index(f"{title} accuracy (%)")]}
        scores = {"accuracy": row[f"{title} accuracy (%)"], "nll": row[f"{title} NLL"]}
        metrics = {f"{split}_{name}": float(value) for name, value in scores.items() if value}
        label, rank = " ".join(map("=".join, settings.items())), int(row["Rank"]) if row["Rank"] else None
        points.append(RankedPoint(row["Experiment"], label, settings, metrics, rank, [], False))
    return points
