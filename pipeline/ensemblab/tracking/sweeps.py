"""A sweep in MLflow: a run for the sweep, one under it for each point, and tags on the runs that each point used."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ensemblab.errors import UserError, warn
from ensemblab.study import Study
from ensemblab.tracking.folders import mirror_folders
from ensemblab.tracking.follower import mirroring_is_on
from ensemblab.tracking.mirror import artifacts, create, log_files, mirror_live, update
from ensemblab.tracking.places import arrange
from ensemblab.tracking.points import RECORD, RankedPoint, checked_out, read_points, write_points
from ensemblab.tracking.store import Store, forgiving, open_store, with_remedies
from ensemblab.tracking.tags import EXPERIMENTS, NAME, REPORT, SOURCES, SWEEP
from ensemblab.tracking.tags import PARENT as PARENT
from ensemblab.tracking.tags import SHARED as SHARED
from ensemblab.tracking.workspace import digest, planned_uids

if TYPE_CHECKING:
    from mlflow.entities import Run

FILES = "ensemblab.files"


class SweepMirror:
    """Gives up after its first failure, so that an outage costs the sweep one wait and one warning."""

    def __init__(self, study: Study, name: str) -> None:
        self._study, self._name = study, name
        self._folder = study.reports / "sweeps" / name
        self._working = mirroring_is_on()

    def add(self, point: Study, experiment: str) -> None:
        """Mirror a point's run folders and report while its copy of the study is there."""
        if self._working:
            with self._attempt():
                store = open_store(self._study)
                mirror_live(point, store, {})
                mirror_folders(point, store, experiment)

    def record(self, members: Sequence[RankedPoint]) -> Path:
        """Write the file from which `sync` makes the sweep's runs again."""
        return write_points(self._folder, members)

    def group(self, members: Sequence[RankedPoint], files: Sequence[Path]) -> None:
        self.record(members)
        if self._working:
            with self._attempt():
                store = open_store(self._study)
                _group(store, self._folder, read_points(self._folder), files)
                arrange(self._study, store)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        self._working = False
        with forgiving(), with_remedies(self._study):
            yield
            self._working = True


def mirror_sweeps(study: Study, store: Store) -> int:
    """Mirror every sweep of reports/sweeps, taking the runs that MLflow lacks from DVC. Returns the updates."""
    changed = 0
    for folder in sorted(study.reports.glob("sweeps/*/")):
        try:
            members = read_points(folder)
        except UserError as error:
            warn(str(error))
            continue
        runs, lost = store.runs(), []
        for index, member in enumerate(members):
            members[index] = member = replace(member, uids=member.uids or _tagged(runs, folder.name, member))
            if member.failed or _is_whole(store, runs, member):
                continue
            with checked_out(study, member.experiment) as point:
                if point is None:
                    lost += [member.experiment] * (not member.uids or not runs.keys() >= set(member.uids))
                    continue
                changed += mirror_folders(point, store, member.experiment)
                members[index] = replace(member, uids=list(filter(None, (planned_uids(point) or {}).values())))
        if lost:
            warn(f"MLflow lacks runs of {', '.join(lost)}, and so does DVC here. Try `dvc exp pull`.")
        if members:
            files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != RECORD)
            changed += _group(store, folder, members, files)
    return changed


def _tagged(runs: dict[str, "Run"], name: str, member: RankedPoint) -> list[str]:
    """The training runs of a point that has no record of them."""
    return [
        uid
        for uid, run in runs.items()
        if (tags := run.data.tags).get(SWEEP + name) in (member.experiment, SHARED)
        and "dataset" in tags
        and SOURCES not in tags
    ]


def _is_whole(store: Store, runs: dict[str, "Run"], member: RankedPoint) -> bool:
    """A point's report is logged after all its runs."""
    for run in runs.values():
        tags = run.data.tags
        experiments = [tags.get("dvc_experiment"), *tags.get(EXPERIMENTS, "").split()]
        if tags.get("method") == REPORT and member.experiment in experiments:
            kept = run.info.lifecycle_stage != "active" or store.client.list_artifacts(run.info.run_id)
            if kept and member.uids and runs.keys() >= set(member.uids):
                return True
    return False


def _group(store: Store, folder: Path, members: Sequence[RankedPoint], files: Sequence[Path]) -> int:
    """The tag `sweep.NAME` finds a run from every sweep that used it. `arrange` then nests it."""
    name, tag, changed = folder.name, SWEEP + folder.name, 0
    with store.lock:
        runs = store.runs()

        def own_run(key: str, title: str) -> "Run":
            uid = hashlib.sha256(f"sweep/{key}".encode()).hexdigest()[:32]
            return runs.get(uid) or create(store, uid, title)

        sweep = own_run(name, f"sweep {name}")
        if sweep.info.lifecycle_stage != "active":
            return 0
        named = {
            file.relative_to(folder).as_posix() if file.is_relative_to(folder) else file.name: file for file in files
        }
        version = digest(sorted(files))
        if stale := sweep.data.tags.get(FILES) != version or not artifacts(store, sweep).issuperset(named):
            log_files(store, sweep, named)
        tags = {NAME: f"sweep {name}", "method": "sweep", tag: "sweep", FILES: version}
        changed += update(store, sweep, tags, {}, {}) or stale
        for member in members:
            point = own_run(f"{name}/{member.experiment}", member.label)
            tags = {NAME: member.label, "method": "sweep_point", tag: member.experiment}
            tags |= {"dvc_experiment": member.experiment, "rank": str(member.rank or "none")}
            status = "FINISHED" if member.metrics else "FAILED"
            if point.info.lifecycle_stage == "active":
                changed += update(store, point, tags, member.settings, member.metrics, status)
        marks = dict(_marks(members))
        for uid, run in runs.items():
            tags = run.data.tags
            if run.info.lifecycle_stage != "active":
                continue
            if uid in marks:
                changed += update(store, run, {tag: marks[uid][0]}, marks[uid][1], {}, run.info.status)
            elif "rank" in tags and tags.get(tag, SHARED) not in {SHARED, *(member.experiment for member in members)}:
                changed += update(store, run, {"rank": "none"}, {}, {}, run.info.status)  # of another grid of this name
    return changed


def _marks(members: Sequence[RankedPoint]) -> Iterator[tuple[str, tuple[str, dict[str, str]]]]:
    """For each run: the point that used it or `shared`, and the value of each swept key that makes it what it is."""
    users = defaultdict(list)
    for member in members:
        for uid in member.uids:
            users[uid].append(member)
    finished = [member for member in members if member.uids]
    varied = {
        key for member in finished for key, value in member.settings.items() if finished[0].settings.get(key) != value
    }
    for uid, (first, *others) in users.items():
        agreed = {
            key: value
            for key, value in first.settings.items()
            if key in varied and all(other.settings.get(key) == value for other in others)
        }
        yield uid, (SHARED if others else first.experiment, agreed)
