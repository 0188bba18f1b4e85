"""The files that hold the plan."""

import json
from pathlib import Path
from typing import Any

from ensemblab import moved
from ensemblab.config.keys import key
from ensemblab.config.methods import FAMILIES
from ensemblab.config.specs import Plan
from ensemblab.errors import UserError
from ensemblab.study import Study

NO_JOB = b"null\n"  # in place of a key, for a stage that DVC has and the plan has not
__getattr__ = moved.names(make_plan="plan.planner.make_plan")


def write_plan(plan: Plan, study: Study) -> None:
    """A job's stage depends on its key alone. The grids of the papers' sections are always full, skipped jobs too."""
    files = {study.plan / "plan.json": plan.model_dump_json()}
    files |= {study.data_spec(data.name): data.model_dump_json(indent=1) for data in plan.datasets}
    files |= {study.job_spec(job.name): key(job) for job in plan.jobs}
    files |= {study.job_spec(job.name): "null" for job in plan.skipped}
    # DVC is told not to empty plan/, since it would do so before anything could object to a user's images there.
    for stale in {*study.plan.glob("data/*.json"), *study.plan.glob("jobs/**/seed*.json")} - files.keys():
        stale.unlink()
    for path, text in files.items():
        write_if_changed(path, f"{text}\n".encode())
    write_grids(plan, study)


def grids(plan: Plan) -> dict[str, Any]:
    """What dvc.yaml expands its stages from. DVC can give a list of params.yaml no default, so it reads them here."""
    found: dict[str, Any] = {family: {"datasets": [], "models": []} for family in FAMILIES} | {
        "train": {},
        "student": {},
    }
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
    """The plan as the `plan` stage last wrote it."""
    path = study.plan / "plan.json"
    if not path.is_file():
        raise UserError("This study has no plan yet. Run `dvc repro`, or `dvc pull` for a colleague's results.")
    try:
        return Plan.model_validate_json(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged, or from a later ensemblab. Run `dvc repro`.") from error
