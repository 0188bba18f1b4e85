"""A sweep in MLflow: a run for the sweep, one under it for each point, and a tag on each run that a point used."""

import hashlib
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ensemblab.errors import UserError, warn
from ensemblab.runs.points import RankedPoint, read_points
from ensemblab.study import Study
from ensemblab.tracking.experiment import EXPERIMENTS, NAME, NOTE, PARENT, SHARED, SOURCES, SWEEP, Run, Store
from ensemblab.tracking.mirror import digest, mirror_folders, stored_records
from ensemblab.tracking.views import link, save_sweep_view, view_link

FILES, ORDER = "ensemblab.files", "ensemblab.order"


def mirror_sweeps(study: Study, store: Store, fetch: bool) -> None:
    """Mirror each sweep of reports/sweeps. With `fetch`, the runs that MLflow lacks are taken from DVC."""
    for folder in sorted(study.reports.glob("sweeps/*/")):
        try:
            points = read_points(folder)
        except UserError as error:
            warn(str(error))
            continue
        tags = {run.uid: run.tags.get(SWEEP + folder.name) for run in store.known.values() if "dataset" in run.tags}
        for index, point in ((index, point) for index, point in enumerate(points) if not point.failed):
            # Format 1 recorded no point's runs, but it tagged them.
            point = replace(point, uids=point.uids or [uid for uid in tags if tags[uid] in (point.experiment, SHARED)])
            points[index] = _completed(study, store, point) if fetch else point
        _group(store, folder, points)


def _completed(study: Study, store: Store, point: RankedPoint) -> RankedPoint:
    reports = [run for run in store.known.values() if run.tags.get("method") == "report" and _made_by(run, point)]
    has_runs = point.uids and store.known.keys() >= set(point.uids)
    if has_runs and not all(run.lacks_files() for run in reports):
        return point
    get = [sys.executable, "-m", "dvc", "get", f"--rev={point.experiment}", str(study.root)]
    with TemporaryDirectory(dir=study.state) as folder:
        fetches = (subprocess.run([*get, name], cwd=folder, capture_output=True) for name in ("runs", "reports"))
        if not any(done.returncode for done in fetches):
            mirror_folders(copy := Study(Path(folder), study.home), store, point.experiment)
            return replace(point, uids=[record.uid for record in stored_records(copy).values()])
    if not has_runs:
        warn(f"MLflow lacks the runs of {point.experiment}, and so does DVC here. Try `dvc exp pull`.")
    return point


def _made_by(run: Run, point: RankedPoint) -> bool:
    return point.experiment in (run.tags.get("dvc_experiment"), *run.tags.get(EXPERIMENTS, "").split())


def _group(store: Store, folder: Path, points: list[RankedPoint]) -> None:
    def own_run(key: str, title: str) -> Run:
        return store.ensure(hashlib.sha256(f"sweep/{key}".encode()).hexdigest()[:32], title)

    name, tag = folder.name, SWEEP + folder.name
    if not (sweep := own_run(name, f"sweep {name}")).active:
        return
    _tag_runs(store, tag, points)
    verdict, adoption = "No point has a rank.", ""
    for point in points:
        run = own_run(f"{name}/{point.experiment}", point.label)
        tags = {NAME: point.label, "method": "sweep_point", tag: point.experiment, "dvc_experiment": point.experiment}
        tags |= {"rank": str(point.rank or "none"), ORDER: f"{point.rank or 999:03}", PARENT: sweep.id}
        run.update(tags | {NOTE: f"A point of {link(sweep)}."}, point.settings, point.metrics)
        run.set_status("FINISHED" if point.metrics else "FAILED")
        if point.rank == 1:
            verdict = f"The best point on validation data is {link(run)}."
            command = shlex.join(["ensemblab", "set", *map("=".join, point.settings.items())])
            adoption = f"\n\nTo adopt the best point:\n\n    {command} && dvc repro"
    if (version := digest(sorted(folder.iterdir()))) != sweep.tags.get(FILES) or sweep.lacks_files():
        sweep.log_files(folder)
    plot = f", and {link(sweep, 'plot.png')} plots them" if (folder / "plot.png").exists() else ""
    note = f"{verdict} {link(sweep, 'table.md')} has the scores and their caveats{plot}. "
    note += f"[Compare the points and their runs]({view_link(store, f'sweep-{name}')}).{adoption}"
    sweep.update({NAME: f"sweep {name}", "method": "sweep", tag: "sweep", FILES: version, ORDER: "000", NOTE: note})
    sweep.set_status("FINISHED")
    save_sweep_view(store, name, list({key: None for point in points for key in point.settings}))


def _tag_runs(store: Store, tag: str, points: list[RankedPoint]) -> None:
    """Each run also gets, as parameters, the swept values on which the points that used it agree."""
    uids = [set(point.uids) for point in points]
    for run in store.known.values():
        needs = run.tags.get(SOURCES, run.uid).split()
        users = [point for point, used in zip(points, uids, strict=True) if used.issuperset(needs)]
        if not users and run.tags.get("method") not in ("sweep_point", "tuning") and "trial_name" not in run.params:
            users = [point for point in points if _made_by(run, point)]  # a report, or a run of a point that failed
        if users:
            agreed = set.intersection(*(set(point.settings.items()) for point in users))
            varied = {key: value for key, value in agreed if any(point.settings.get(key) != value for point in points)}
            run.update({tag: SHARED if users[1:] else users[0].experiment}, varied)
