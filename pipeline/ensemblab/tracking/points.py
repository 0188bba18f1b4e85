"""What a sweep leaves for rebuilding MLflow: its points in reports/sweeps/NAME, and their runs in DVC's experiments."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import TypeAdapter

from ensemblab.config.plan import read_plan
from ensemblab.errors import UserError
from ensemblab.runs.files import atomic
from ensemblab.study import Study

RECORD = "points.json"


@dataclass(frozen=True)
class RankedPoint:
    """A point. `uids` are those of all its training runs, whether it trained them or the cache had them."""

    experiment: str
    label: str
    settings: dict[str, str]
    metrics: dict[str, float]
    rank: int | None
    uids: list[str]
    failed: bool


def write_points(folder: Path, members: Sequence[RankedPoint]) -> Path:
    """The points of an earlier grid of this name stay, without their ranks."""
    try:
        earlier = _recorded(folder)
    except UserError:
        earlier = []
    points = {member.experiment: replace(member, rank=None) for member in earlier}
    points |= {member.experiment: member for member in members}
    with atomic(folder / RECORD) as path:
        path.write_bytes(TypeAdapter(list[RankedPoint]).dump_json(list(points.values()), indent=1) + b"\n")
    return folder / RECORD


def read_points(folder: Path) -> list[RankedPoint]:
    return _recorded(folder) or _from_table(folder / "table.csv")


def _recorded(folder: Path) -> list[RankedPoint]:
    try:
        return TypeAdapter(list[RankedPoint]).validate_json((folder / RECORD).read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise UserError(f"{folder / RECORD} is damaged. Run that sweep again, which trains nothing twice.") from error


def _from_table(table: Path) -> list[RankedPoint]:
    """Sweeps of earlier releases left only their table, which names no runs, and no failed point's experiment."""
    if not table.exists():
        return []
    members = []
    try:
        with table.open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        for row in (row for row in rows if row["Experiment"]):
            title, split = ("Validation", "val") if "Validation NLL" in row else ("Test", "test")
            keys = list(row)[1 : list(row).index(f"{title} accuracy (%)")]
            settings = {key: row[key].removeprefix("'") for key in keys}
            scores = {"accuracy": row[f"{title} accuracy (%)"], "nll": row[f"{title} NLL"]}
            metrics = {f"{split}_{name}": float(value) for name, value in scores.items() if value}
            label, rank = " ".join(map("=".join, settings.items())), int(row["Rank"]) if row["Rank"] else None
            members.append(RankedPoint(row["Experiment"], label, settings, metrics, rank, [], False))
    except (KeyError, ValueError) as error:
        raise UserError(f"{table} is not as the sweep wrote it. Run that sweep again.") from error
    return members


@contextmanager
def checked_out(study: Study, experiment: str) -> Iterator[Study | None]:
    """The experiment's plan, records, histories and report. None if git or DVC's cache no longer has them."""
    from dvc.api import DVCFileSystem
    from dvc.exceptions import DvcException

    with TemporaryDirectory() as folder:
        point: Study | None = Study(Path(folder), study.home)
        try:
            files = DVCFileSystem(str(study.root), rev=experiment, subrepos=True)
            prefix = study.root.relative_to(_top(study.root))

            def fetch(name: str) -> None:
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(files.cat_file(f"/{(prefix / name).as_posix()}"))

            fetch("plan/plan.json")
            for job in read_plan(Study.at(Path(folder))).jobs:
                fetch(f"runs/{job.name}/run.json")
                fetch(f"runs/{job.name}/history.csv")
            for path in files.find(f"/{(prefix / 'reports').as_posix()}"):
                if not (name := Path(path).relative_to("/" / prefix)).is_relative_to("reports/sweeps"):
                    fetch(name.as_posix())
        except (DvcException, FileNotFoundError):
            point = None
        yield point


def _top(folder: Path) -> Path:
    """DVC's file system starts at the git repository's root, which may be above the study."""
    return next((top for top in (folder, *folder.parents) if (top / ".git").exists()), folder)
