"""The files that hold the plan."""

import json
from collections.abc import Mapping
from pathlib import Path

from ensemblab.config.choices import CHOICES, Tuned, read_choices, with_choices
from ensemblab.config.keys import digest, key
from ensemblab.config.methods import PHASES
from ensemblab.config.specs import Job, Plan
from ensemblab.errors import UserError
from ensemblab.study import Study


def write_plan(plan: Plan, study: Study) -> None:
    """A phase depends on its own file alone, which has a digest of each of its jobs' keys and tuning."""

    def stated(job: Job) -> str:
        return digest(key(job), search.digest if (search := plan.search_for(job)) else "")

    phases: dict[str, dict[str, str]] = {phase: {} for phase in PHASES}
    for job in (*plan.jobs, *plan.trial_teachers):
        phases[job.stage][job.name] = stated(job)
    phases["compare"] |= {"budget": digest(plan.budget.model_dump_json(), plan.score)} if plan.budget else {}
    write_if_changed(study.plan / "plan.json", f"{plan.model_dump_json()}\n".encode())
    write_only(study.plan / "data", {f"{data.name}.json": data.model_dump_json(indent=1) for data in plan.datasets})
    write_only(study.plan / "phases", {f"{phase}.json": json.dumps(jobs, indent=1) for phase, jobs in phases.items()})


def write_choices(study: Study, choices: dict[str, Tuned]) -> None:
    write_if_changed(study.choices, CHOICES.dump_json(dict(sorted(choices.items())), indent=1) + b"\n")


def write_only(folder: Path, files: Mapping[str, str]) -> None:
    """Remove any other JSON. DVC is told to keep the folder, since a user's images may be in it by mistake."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in {*folder.glob("*.json"), *folder.glob("*/*/*/seed*.json")} - set(map(folder.joinpath, files)):
        stale.unlink()
    for name, text in files.items():
        write_if_changed(folder / name, f"{text}\n".encode())


def write_if_changed(path: Path, content: bytes) -> None:
    """A new file, since DVC may have linked the old one into its cache."""
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(f"{path.name}.part")
        scratch.write_bytes(content)
        scratch.replace(path)


def read_plan(study: Study) -> Plan:
    """The plan as the `plan` stage last wrote it, with the settings that tuning chose, the second look's jobs,
    and only the jobs that its budget bought.
    """
    plan = read_written_plan(study)
    gathered = {"/".join(path.with_suffix("").parts[-4:]) for path in study.plan.glob("jobs/*/*/*/seed*.json")}
    further = [job for job in plan.second_jobs if job.name in gathered]
    plan = plan.model_copy(update={"jobs": [*plan.jobs, *further]})
    plan = plan.limited_to(gathered) if gathered else plan
    return with_choices(plan, read_choices(plan, study))


def read_written_plan(study: Study) -> Plan:
    path = study.plan / "plan.json"
    if not path.is_file():
        raise UserError("This study has no plan yet. Run `dvc repro`, or `dvc pull` for a colleague's results.")
    try:
        return Plan.model_validate_json(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged, or from a later ensemblab. Run `dvc repro`.") from error
