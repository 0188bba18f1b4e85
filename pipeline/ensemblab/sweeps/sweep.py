"""Run a grid of parameters as DVC experiments, then rank them."""

import csv
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ensemblab.config.plan import read_plan
from ensemblab.errors import UserError, warn
from ensemblab.runs.folder import read_run
from ensemblab.runs.planned import account
from ensemblab.runs.points import RankedPoint, write_points
from ensemblab.schedule.placement import Resources
from ensemblab.schedule.policy import Policy
from ensemblab.schedule.training import Request, train
from ensemblab.study import Study
from ensemblab.sweeps.experiments import Copy, carry_report, check_own_data, take_snapshot
from ensemblab.sweeps.grid import Point, affected_jobs, make_points, parse_axes, why_incomparable, why_overruled
from ensemblab.sweeps.ranking import NO_VALIDATION, Ranking, Tried, rank
from ensemblab.tracking.follower import sync_quietly

NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


def sweep_study(study: Study, arguments: Sequence[str], asked: Resources, name: str | None = None) -> Ranking:
    """Writes reports/sweeps/NAME and nothing else in the workspace. Raises at the end if a point failed."""
    axes = parse_axes(arguments)
    if name is not None and not NAME.fullmatch(name):
        raise UserError(f"--name takes up to 100 letters, digits, `_`, `.` and `-`, not `{name}`.")
    name = name or "_".join(axes)[:100]
    points = make_points(study, axes)
    with _scratch(study) as scratch:
        snapshot = take_snapshot(study, scratch)
        check_own_data(snapshot, points)
        _announce(points)
        ranking = rank(_run_points(Copy(snapshot, scratch), points, scratch, asked))

        from ensemblab.sweeps.report import describe, write_sweep  # Matplotlib is slow to import

        folder = study.reports / "sweeps" / name
        files = write_sweep(ranking, folder)
        kept = [*files, write_points(folder, list(_members(ranking)))]
        carry_report(snapshot, [row.tried.experiment for row in ranking.rows if not row.tried.error], kept, scratch)
    sync_quietly(study)
    print(f"\n{describe(ranking)}\nThe table, plot and runs are in {folder}", flush=True)
    for tried in (row.tried for row in ranking.rows):
        for line in account(tried.point.plan, tried.records.values()):
            warn(f"{tried.point.label}: {line}")
    if ranking.winner:
        command = shlex.join(["ensemblab", "set", *ranking.winner.tried.point.arguments])
        print(f"To adopt the best point, which trains nothing again:\n  {command} && dvc repro")
    if failed := [row.tried for row in ranking.rows if row.tried.error]:
        heading = f"{len(failed)} of {len(points)} points failed. The same command tries only those again."
        raise UserError("\n  ".join([heading, *(f"{tried.point.label}: {tried.error}" for tried in failed)]))
    return ranking


def _announce(points: list[Point]) -> None:
    affected = affected_jobs(points)
    arms = dict.fromkeys(job.arm or job.method for job in affected)
    print(f"{len(points)} points, which differ in: {', '.join(arms)}")
    if overruled := why_overruled(points):
        warn(overruled)
    used = {job.dataset for job in affected}
    if any(data.name in used and not data.validation for point in points for data in point.plan.datasets):
        warn(f"The points will not be ranked if {NO_VALIDATION}.")
    elif reason := why_incomparable(points):
        warn(f"The points will not be ranked: {reason}.")


def _run_points(copy: Copy, points: list[Point], scratch: Path, asked: Resources) -> list[Tried]:
    """All the points' jobs train together, each point in a bare folder of its own. DVC then finds them stored."""
    requests, errors, prepared = dict[str, Request](), dict[str, str](), dict[str, Path]()
    for point in points:
        name, data = copy.snapshot.name(point), repr(point.plan.datasets)
        try:
            if data not in prepared:
                copy.prepare_data(point, folder := scratch / f"{name}.data")
                prepared[data] = folder
        except UserError as error:
            errors[name] = str(error)
            continue
        (own := Study(scratch / name, copy.study.home)).root.mkdir()
        (own.root / "data").symlink_to(prepared[data])
        own.methods.symlink_to(copy.study.methods)
        own.networks.symlink_to(copy.study.networks)
        requests[name] = Request(Policy(own, point.plan), point.plan.jobs, name, copy.variables(point))
    train(list(requests.values()), asked)
    errors |= {name: ": ".join(failure) for name, each in requests.items() for failure in each.failures.items()}
    tried = []
    for number, point in enumerate(points, 1):
        if (name := copy.snapshot.name(point)) not in errors:
            print(f"Recording point {number} of {len(points)}, {name}", flush=True)
            try:
                copy.reproduce(point, asked)
                tried.append(_results(point, name, copy.study))
            except UserError as error:
                errors[name] = str(error)
        if name in errors:
            tried.append(Tried(point, name, error=errors[name]))
        else:
            sync_quietly(copy.study, name)
    return tried


def _results(point: Point, experiment: str, study: Study) -> Tried:
    bought = point.plan.limited_to({job.name for job in read_plan(study).jobs})
    runs = {job.name: read_run(study.run(job.name)) for job in bought.jobs}
    labels = {name: found for name, run in runs.items() if (found := run.array("val_labels")) is not None}
    right = {
        name: logits.argmax(1) == labels[name]
        for name, run in runs.items()
        if (logits := run.array("val_logits")) is not None
    }
    with (study.reports / "runs.csv").open(encoding="utf-8-sig", newline="") as file:
        lines = list(csv.DictReader(file))
    records = {name: run.record for name, run in runs.items()}
    return Tried(point, experiment, records, right=right, runs=lines, labels=labels)


def _members(ranking: Ranking) -> Iterator[RankedPoint]:
    for row in ranking.rows:
        tried, metrics = row.tried, {}
        if row.score:
            metrics = {
                f"{ranking.split}_{ranking.metric}": row.score.accuracy.mean,
                f"{ranking.split}_nll": row.score.nll,
            }
        uids = [record.uid for record in tried.records.values()]
        yield RankedPoint(
            tried.experiment, tried.point.label, tried.point.settings, metrics, row.rank, uids, bool(tried.error)
        )


@contextmanager
def _scratch(study: Study) -> Iterator[Path]:
    """The folder for the points' copies. It is inside the study, where a cluster's workers see it."""
    folder = study.state / "sweep"
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(study.state / "locks" / "sweep", timeout=0))
        except Timeout as error:
            raise UserError("Another sweep is running in this study. Let it end.") from error
        shutil.rmtree(folder, ignore_errors=True)  # what a killed sweep left
        folder.mkdir()
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder
