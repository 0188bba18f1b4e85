"""The files that hold the plan, and the trials and settings that tuning adds to it."""

import json
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter

from ensemblab.config.catalog import PHASES
from ensemblab.config.keys import digest, key
from ensemblab.config.settings import Point, Recipe
from ensemblab.config.specs import Job, Plan, Search
from ensemblab.errors import UserError
from ensemblab.files import write_if_changed
from ensemblab.study import Study


class TrialScore(BaseModel, frozen=True):
    """A trial's validation scores, which a diverged one lacks, and what it cost."""

    accuracy: float | None
    balanced_accuracy: float | None
    nll: float | None
    epochs: int
    flops: int


class Tuned(BaseModel, frozen=True):
    """`winner` is an index of `points` and `trials`. `teacher_flops` went into the teacher that they started from."""

    digest: str
    winner: int
    points: list[Point] = Field(default_factory=list)  # in format 2, the plan has them all
    trials: list[TrialScore]
    teacher_flops: int = 0


CHOICES = TypeAdapter(dict[str, Tuned])


def read_choices(plan: Plan, study: Study) -> dict[str, Tuned]:
    """By arm, those that were made for this plan's searches. Format 2's plans have no digests."""
    if not plan.searches or not study.choices.is_file():
        return {}
    try:
        found = CHOICES.validate_json(study.choices.read_bytes())
    except ValueError as error:
        raise UserError(f"{study.choices} is damaged. Delete it, and run `dvc repro`.") from error
    made = [(s, found[s.arm]) for s in plan.searches if s.arm in found and s.digest in ("", found[s.arm].digest)]
    choices = {s.arm: choice.model_copy(update={"points": choice.points or s.points}) for s, choice in made}
    return {arm: choice for arm, choice in choices.items() if len(choice.points) == len(choice.trials)}


def with_values(job: Job, values: Point) -> Job:
    recipe = {name: value for name, value in values.items() if name in Recipe.model_fields}
    settings = job.settings | {name: value for name, value in values.items() if name not in recipe}
    return job.model_copy(update={"recipe": Recipe.model_validate(dict(job.recipe) | recipe), "settings": settings})


def with_winner(job: Job, search: Search, choice: Tuned) -> Job:
    """Where the settings as written win, the job's key stays as it is without tuning."""
    point = choice.points[choice.winner]
    return job if point == search.points[0] else with_values(job, point)


def trial_job(search: Search, number: int, point: Point) -> Job:
    """`number` counts from 1."""
    if search.points[number - 1 : number] == [point]:
        return search.trials[number - 1]
    return with_values(search.trials[0], point).model_copy(update={"trial_name": f"{search.arm}/trial{number}"})


def with_choices(plan: Plan, choices: dict[str, Tuned]) -> Plan:
    """Jobs whose arm has no choice yet stay as they are written."""

    def tried(search: Search, choice: Tuned) -> Search:
        trials = [trial_job(search, number, point) for number, point in enumerate(choice.points, 1)]
        return search.model_copy(update={"points": choice.points, "trials": trials})

    found = [(job, plan.search_for(job)) for job in plan.jobs]
    jobs = [with_winner(job, s, choices[s.arm]) if s and s.arm in choices else job for job, s in found]
    searches = [tried(search, choices[search.arm]) if search.arm in choices else search for search in plan.searches]
    return plan.model_copy(update={"jobs": jobs, "searches": searches})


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
