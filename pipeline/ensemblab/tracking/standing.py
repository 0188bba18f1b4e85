"""Which of MLflow's runs are the study's current ones."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ensemblab.study import Study
from ensemblab.tracking.tags import CURRENT, NAME, REPORT, ROLE, SOURCES, TUNING
from ensemblab.tracking.workspace import digest, planned_uids, report_files, report_rows

if TYPE_CHECKING:
    from mlflow.entities import Run


def name_of(run: "Run") -> str:
    return str(run.data.tags.get(NAME) or run.info.run_name)


def current_uids(study: Study, runs: Mapping[str, "Run"]) -> set[str]:
    """The planned jobs' runs, with the report and derived runs that were made from just those.

    Where the folder has nothing to say, as in a clone or while a job trains, the latest attempt counts.
    """
    latest = _latest_attempts(runs)
    planned = planned_uids(study)
    if planned is None:
        found = set(latest.values())
        return {uid for uid in found if found.issuperset(runs[uid].data.tags.get(SOURCES, "").split())}
    chosen = {}
    for name, stored in planned.items():
        attempt = runs.get(latest.get(name, ""))
        earlier = runs[stored].info.start_time if stored and stored in runs else 0
        retraining = attempt is not None and attempt.info.status == "RUNNING" and attempt.info.start_time > earlier
        chosen[name] = latest.get(name) if retraining or not stored else stored
    trained, rows = set(chosen.values()), report_rows(study.reports)
    for row in rows:
        if row.get("sources") and row["uid"] in runs:
            sources = runs[row["uid"]].data.tags.get(SOURCES, "").split()
            chosen[row["run"]] = row["uid"] if trained.issuperset(sources) else None
    if rows and all(chosen.get(row["run"]) == row["uid"] for row in rows if not row.get("sources")):
        files = report_files(study.reports)
        chosen[REPORT] = digest(files) if files else latest.get(REPORT)
    return {uid for uid in chosen.values() if uid and uid in runs}


def _latest_attempts(runs: Mapping[str, "Run"]) -> dict[str, str]:
    """For each name, the newest run that is current, or that the workspace has made since, or is making."""
    return {
        name_of(run): uid
        for uid, run in runs.items()
        if (tags := run.data.tags).get(ROLE) == CURRENT
        or (
            "dvc_experiment" not in tags
            and TUNING not in (tags.get(ROLE), tags.get("method"))
            and (ROLE not in tags or run.info.status == "RUNNING")
        )
    }
