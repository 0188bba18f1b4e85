"""The files that hold the plan."""

import json
from pathlib import Path
from typing import Any

from ensemblab.config.choices import read_choices, stage_key, with_choices
from ensemblab.config.keys import key
from ensemblab.config.methods import FAMILIES
from ensemblab.config.specs import Plan
from ensemblab.errors import UserError
from ensemblab.study import Study

NO_JOB = b"null\n"  # in place of a key, for a stage that DVC has and the plan has not
LISTED = ("tune", "tune_student", "train", "student")  # the groups whose stages grids.json lists one by one


def write_plan(plan: Plan, study: Study) -> None:
    """A job's stage depends on its key alone. The grids of the papers' sections are always full, skipped jobs too.

    With tuning, the jobs' keys wait for its choices.
    """
    files = {study.plan / "plan.json": plan.model_dump_json()}
    files |= {study.data_spec(data.name): data.model_dump_json(indent=1) for data in plan.datasets}
    files |= {study.job_spec(job.name): stage_key(plan, job) for job in plan.trials}
    files[study.trial_keys / "count"] = str(len(plan.trials))  # so that tuning/ is there for `choose`, even untuned
    keys = {*study.plan.glob("jobs/**/seed*.json"), *study.trial_keys.glob("**/trial*.json")}
    keys -= {study.job_spec(job.name) for job in (*plan.jobs, *plan.skipped)}
    # DVC is told not to empty plan/, since it would do so before anything could object to a user's images there.
    for stale in {*study.plan.glob("data/*.json"), *keys} - files.keys():
        stale.unlink()
    for path, text in files.items():
        write_if_changed(path, f"{text}\n".encode())
    if not plan.searches:
        write_keys(plan, study)
    write_grids(plan, study)


def write_keys(plan: Plan, study: Study) -> None:
    for job in plan.jobs:
        write_if_changed(study.job_spec(job.name), f"{key(job)}\n".encode())
    for job in plan.skipped:
        write_if_changed(study.job_spec(job.name), NO_JOB)


def grids(plan: Plan) -> dict[str, Any]:
    """What dvc.yaml expands its stages from. DVC can give a list of params.yaml no default, so it reads them here."""
    found: dict[str, Any] = {family: {"datasets": [], "models": []} for family in FAMILIES}
    found |= {group: {} for group in LISTED}
    for job in plan.trials:
        group, _, name = job.stage.partition("@")
        found[group][name] = {"run": job.name, "dataset": job.dataset}
        if job.teacher:
            found[group][name]["after"] = f"{job.teacher.run}/weights"
        elif job in plan.tutors:
            found[group][name]["after"] = search.arm if (search := plan.search_for(job)) else f".keys/{job.folder}"
    for job in (*plan.jobs, *plan.skipped):
        if job.arm:
            group, _, name = job.stage.partition("@")
            teacher = {"teacher": job.teacher.run} if job.teacher else {}
            found[group][name] = {"run": job.name, "dataset": job.dataset, **teacher}
        else:
            for axis, name in (("datasets", job.dataset), ("models", job.model)):
                listed = found[plan.info(job).family][axis]
                listed[:] = sorted({*listed, name})
    return found


def write_grids(plan: Plan, study: Study) -> None:
    write_if_changed(study.grids, json.dumps({"grids": grids(plan)}, indent=1, sort_keys=True).encode() + b"\n")


def write_if_changed(path: Path, content: bytes) -> None:
    """A new file, since DVC may have linked the old one into its cache."""
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(f"{path.name}.part")
        scratch.write_bytes(content)
        scratch.replace(path)


def read_plan(study: Study) -> Plan:
    """The plan as the `plan` stage last wrote it, with the settings that tuning has chosen for it."""
    plan = read_written_plan(study)
    return with_choices(plan, read_choices(plan, study))


def read_written_plan(study: Study) -> Plan:
    path = study.plan / "plan.json"
    if not path.is_file():
        raise UserError("This study has no plan yet. Run `dvc repro`, or `dvc pull` for a colleague's results.")
    try:
        return Plan.model_validate_json(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged, or from a later ensemblab. Run `dvc repro`.") from error
