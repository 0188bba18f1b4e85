"""A sweep in MLflow: a run for the sweep, one under it for each point, and the training runs under those."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ensemblab.study import Study
from ensemblab.tracking.follower import mirroring_is_on
from ensemblab.tracking.mirror import create, update
from ensemblab.tracking.store import Store, forgiving, open_store
from ensemblab.tracking.sync import sync

PARENT = "mlflow.parentRunId"
SHARED = "shared"


@dataclass(frozen=True)
class Member:
    """A point. `uids` are those of all its training runs, whether it trained them or the cache had them."""

    experiment: str
    label: str
    settings: dict[str, str]
    metrics: dict[str, float]
    rank: int | None
    uids: list[str]
    failed: bool


class SweepMirror:
    """Gives up after its first failure, so that an outage costs the sweep one wait and one warning."""

    def __init__(self, study: Study, name: str) -> None:
        self._study, self._name = study, name
        self._working = mirroring_is_on()

    def add(self, point: Study, experiment: str) -> None:
        """Mirror a point's run folders and report while its copy of the study is there."""
        if self._working:
            with self._attempt(), ExitStack() as stack:
                os.environ["DVC_EXP_NAME"] = experiment  # the report's run takes its tag from here
                stack.callback(os.environ.pop, "DVC_EXP_NAME")
                sync(point, open_store(self._study))

    def group(self, members: Sequence[Member], files: Sequence[Path]) -> None:
        if self._working:
            with self._attempt():
                store = open_store(self._study)
                with store.lock:
                    _group(store, self._name, members, files)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        self._working = False
        with forgiving():
            yield
            self._working = True


def _group(store: Store, name: str, members: Sequence[Member], files: Sequence[Path]) -> None:
    """A run has one parent, that of the first sweep to use it. The tag `sweep.NAME` finds it from every sweep."""
    tag = f"sweep.{name}"
    sweep = _put(store, name, f"sweep {name}", {"method": "sweep", tag: "sweep"}, {}, {}, "FINISHED")
    if sweep is None:
        return
    for file in files:
        store.client.log_artifact(sweep, str(file))
    users = Counter(uid for member in members for uid in member.uids)
    places = {uid: (sweep, SHARED) for uid, count in users.items() if count > 1}
    for member in members:
        tags = {"method": "sweep_point", PARENT: sweep, tag: member.experiment, "dvc_experiment": member.experiment}
        tags["rank"] = str(member.rank or "none")
        status = "FAILED" if member.failed else "FINISHED"
        point = _put(store, f"{name}/{member.experiment}", member.label, tags, member.settings, member.metrics, status)
        places |= {uid: (point or sweep, member.experiment) for uid in member.uids if users[uid] == 1}
    experiments = {member.experiment for member in members}
    ranked = f"tags.`{PARENT}` = '{sweep}' AND tags.rank != 'none'"
    for earlier in store.client.search_runs([store.experiment_id], ranked):
        if earlier.data.tags[tag] not in experiments:  # ranked in another grid of this name
            store.client.set_tag(earlier.info.run_id, "rank", "none")
    for uid, (parent, value) in places.items():
        if (run := store.find(uid)) and run.info.lifecycle_stage == "active":
            update(store, run, {tag: value, PARENT: run.data.tags.get(PARENT, parent)}, {}, {}, run.info.status)


def _put(
    store: Store,
    key: str,
    title: str,
    tags: dict[str, str],
    params: dict[str, str],
    metrics: dict[str, float],
    status: str,
) -> str | None:
    """The id of the run for `key`, brought up to date. None if a user has deleted it."""
    uid = hashlib.sha256(f"sweep/{key}".encode()).hexdigest()[:32]
    run = store.find(uid) or create(store, uid, title)
    if run.info.lifecycle_stage != "active":
        return None
    update(store, run, tags, params, metrics, status)
    return str(run.info.run_id)
