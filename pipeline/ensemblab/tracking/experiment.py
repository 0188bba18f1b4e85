"""Write runs to an MLflow experiment. Writing the same again changes nothing, and a user's edits stay."""

import hashlib
import json
import math
import os
import posixpath
import re
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import BaseFileLock

if TYPE_CHECKING:
    from mlflow import MlflowClient, entities

VALID = r"[\w./ -]{1,250}" if os.name == "nt" else r"[\w./ :-]{1,250}"
UID = "ensemblab.uid"
NAME = "ensemblab.name"  # what the run is called while it is the study's current one
SOURCES = "ensemblab.source_uids"  # of a run that averages other runs' predictions
TEACHER = "ensemblab.teacher_uid"
EXPERIMENTS = "ensemblab.experiments"  # of a report: every DVC experiment that gave it
WRITTEN = "mlflow.ensemblab.written"  # a checksum of each value that we wrote. MLflow's pages hide this prefix
TITLE, NOTE, PARENT, VIEW = "mlflow.runName", "mlflow.note.content", "mlflow.parentRunId", "mlflow.sharedViewState."
SWEEP, SHARED = "sweep.", "shared"  # `sweep.NAME` is the experiment of the point that used the run, or `shared`
ROLES = ("current", "tuning", "sweep", "experiment", "superseded")
START, END = "<!-- ensemblab -->", "<!-- end of ensemblab"
# Format 2 kept no checksum of its part of a description, so these tell its paragraphs from a user's. @ is links.
FORMAT_2 = (
    r"This is the study's current \w+\.",
    r"\*\*This is not the study's current \w+\.\*\* It (belongs to @|is from a DVC experiment|has been superseded)\."
    r"( The study's is @\.)?",
    r"\*\*This is a run of tuning, and no result\.\*\* It never saw the test images\.",
    r"(Read it: @\. The study's|It was not trained, but averages the predictions of|Its own runs:|A point of) @\.",
    r"Its teacher is @, whose recipe is in the `teacher\.` parameters\.",
    r"Its loss stopped being finite, so it has no result\.",
    r"(Tuning chose @, on validation images, from|No point has a rank\. @ says why\.) @\.",
    r"The best point on validation data is @\. To adopt it, with its results:",
    r"```\ndvc exp apply \S+\n```|@ says whether its lead may be chance\. @\.",
)


def valid_key(name: str) -> str:
    """The name itself if MLflow takes it. Otherwise one like it, with a digest that keeps different names apart."""
    if re.fullmatch(VALID, name) and posixpath.normpath(name) == name and not re.match(r"/|\.\.|\.$", name):
        return name
    words = re.sub(r"\W+", "_", name.replace("@", "_at_").replace("+", "_plus_")).strip("_")
    return f"{words[:200]}_{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


def _valid_value(value: str) -> str:
    return value.encode(errors="backslashreplace").decode().replace("\0", r"\x00")[:6000]


@dataclass
class Store:
    """Within `writing`, `known` has the experiment's runs by uid, oldest first, and those that a user deleted too.

    The study's own store has its `artifacts` in that folder, since the paths that MLflow keeps do not follow a move.
    """

    client: "MlflowClient"
    experiment_id: str
    lock: BaseFileLock
    artifacts: Path | None = None
    updates: int = 0
    known: dict[str, "Run"] = field(default_factory=dict)

    def runs(self) -> dict[str, "entities.Run"]:
        from mlflow.entities import ViewType

        runs = page = self.client.search_runs([self.experiment_id], run_view_type=ViewType.ALL)
        while page.token:
            page = self.client.search_runs([self.experiment_id], run_view_type=ViewType.ALL, page_token=page.token)
            runs.extend(page)
        return {run.data.tags[UID]: run for run in reversed(runs) if UID in run.data.tags}

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keeps other writers out, so that no run is created twice. At the end, each run's changes are one batch."""
        with self.lock:
            self.known = {uid: Run(self, run) for uid, run in self.runs().items()}
            yield
            for run in self.known.values():
                run.flush()

    def ensure(self, uid: str, name: str, experiment: str | None = None, started: float | None = None) -> "Run":
        """The run with this uid, which is created if it is new. `experiment` is the DVC experiment that made it."""
        if uid not in self.known:
            tags = {UID: uid, NAME: name} | ({"dvc_experiment": experiment} if experiment else {})
            created = self.client.create_run(self.experiment_id, int(1000 * (started or time.time())), tags, name[:250])
            self.known[uid] = Run(self, created)
        return self.known[uid]


class Run:
    """One of MLflow's runs, with the changes that are yet to be written. None are to one that a user has deleted."""

    def __init__(self, store: Store, run: "entities.Run") -> None:
        self.store, self.info, self.status, self.ended = store, run.info, run.info.status, run.info.end_time
        self.tags: dict[str, str] = run.data.tags
        self.params, self.metric_names, self._scores = run.data.params, set(run.data.metrics), dict[str, float]()
        self.id, self.uid, self.active = str(run.info.run_id), self.tags[UID], run.info.lifecycle_stage == "active"
        self._read, self._wanted = run.data, dict[str, str | None]()
        self._points: list[entities.Metric] = []

    @property
    def name(self) -> str:
        return self.tags.get(NAME) or str(self.info.run_name)

    def lacks_files(self) -> bool:
        own, client = self.store.artifacts, self.store.client
        return self.active and not (any(own.glob(f"{self.id}/*/*")) if own else client.list_artifacts(self.id))

    def log_files(self, folder: Path) -> None:
        if self.store.artifacts:
            shutil.copytree(folder, self.store.artifacts / self.id / "artifacts", dirs_exist_ok=True)
        else:
            self.store.client.log_artifacts(self.id, str(folder))
        self.store.updates += 1

    def log_points(self, points: Iterable[tuple[str, float, int, int]]) -> None:
        """Each has a key, a value, a time in milliseconds and a step."""
        from mlflow.entities import Metric

        self._points += [Metric(*point) for point in points]
        self.metric_names |= {point.key for point in self._points}
        if len(self._points) > 500:  # a large study's curves would not fit in memory
            self.store.client.log_batch(self.id, self._points)
            self._points = []

    def update(
        self, tags: Mapping[str, str | None], params: Mapping[str, str] = {}, metrics: Mapping[str, float] = {}
    ) -> None:
        if self.active:
            self._wanted |= {valid_key(key): value and _valid_value(value) for key, value in tags.items()}
            tagged = self._read.tags | allowed_changes(self._read.tags, self._wanted)
            self.tags = {key: value for key, value in tagged.items() if value is not None}
            self.params = {valid_key(key): _valid_value(text) for key, text in params.items()} | self.params
            self._scores |= {valid_key(key): value for key, value in metrics.items() if math.isfinite(value)}

    def set_status(self, status: str, ended: float | None = None) -> None:
        if self.active and self.status != status:
            self.status, self.ended = status, int(1000 * (ended or time.time()))

    def flush(self) -> None:
        from mlflow.entities import Metric, Param, RunTag

        client, read, now = self.store.client, self._read, int(1000 * time.time())
        changes = allowed_changes(read.tags, self._wanted) if self._wanted else {}
        if any(key in read.tags and "ensemblab." not in key for key in changes):  # a user may have just edited it
            changes = allowed_changes(client.get_run(self.id).data.tags, self._wanted)
        scores = [Metric(key, value, now, 0) for key, value in self._scores.items() if read.metrics.get(key) != value]
        params = [Param(key, value) for key, value in self.params.items() if key not in read.params]
        for key in (key for key, value in changes.items() if value is None):
            client.delete_tag(self.id, key)
        if changed := bool(changes or params or scores or self._points):
            tags = [RunTag(key, value) for key, value in changes.items() if value is not None]
            client.log_batch(self.id, self._points + scores, params, tags)
        if self.status == "RUNNING" != self.info.status:
            client.update_run(self.id, self.status)
        elif self.status != self.info.status:
            client.set_terminated(self.id, self.status, self.ended)
        self.store.updates += changed or self.status != self.info.status


def allowed_changes(had: Mapping[str, str], wanted: Mapping[str, str | None]) -> dict[str, str | None]:
    """What to write so that the tags become `wanted`, apart from those that a user has edited. None deletes a tag."""
    written, changes = json.loads(had.get(WRITTEN, "{}")), dict[str, str | None]()
    for key, value in wanted.items():
        now = had.get(key)
        # Earlier releases kept no checksums, and rewrote these at every sync.
        was_ours = key in (TITLE, PARENT, "rank") or key.startswith((SWEEP, VIEW)) or (key == "role" and now in ROLES)
        if key == NOTE:
            changes[key], written[key] = _merged(now or "", value or "", key in written) or now, ""
        elif key.startswith("ensemblab."):
            changes[key] = value
        elif now == value or (written[key] == _checksum(now) if key in written else now is None or was_ours):
            changes[key], written[key] = value, _checksum(value)
    changes[WRITTEN] = json.dumps(written, sort_keys=True)
    return {key: value for key, value in changes.items() if value != had.get(key)}


def _merged(note: str, text: str, written_before: bool) -> str | None:
    """Our part of a description ends with its checksum. An edited part stays, and a newer one goes below it."""
    ours = f"{START}\n\n{text}\n\n{END} {_checksum(text)} -->"
    last = re.fullmatch(rf"(?s)(.*){START}(.*){END} (\w+) -->(.*)", note)
    if last[3] == _checksum(text) if last else written_before:
        return None
    if last and last[3] == _checksum(last[2].strip()):
        merged = last[1] + ours + last[4]
    else:
        merged = (re.sub(f"(?s){START}(.*?){END} -->", _typed_by_user, note) + f"\n\n{ours}").lstrip("\n")
    return merged if len(merged) <= 8000 else None  # MLflow would cut off the rest


def _typed_by_user(part: re.Match[str]) -> str:
    ours = "|".join(FORMAT_2).replace("@", r"(\[[^\]]*\]\(#/experiments/[^)]+\)(, )?)*(and \d+ more)?")
    return "\n\n".join(each for each in part[1].strip().split("\n\n") if not re.fullmatch(ours, each))


def _checksum(value: str | None) -> str:
    return "" if value is None else f"{zlib.crc32(value.encode()):08x}"
