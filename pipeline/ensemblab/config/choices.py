"""What tuning found, and the plan with those settings in place."""

import hashlib

from pydantic import BaseModel, TypeAdapter

from ensemblab.config.keys import key
from ensemblab.config.settings import Recipe
from ensemblab.config.specs import Job, Plan, Search
from ensemblab.errors import UserError
from ensemblab.study import Study


class TrialScore(BaseModel, frozen=True):
    """A trial's validation scores, which a diverged one lacks, and what it cost."""

    accuracy: float | None
    balanced_accuracy: float | None
    nll: float | None
    epochs: int
    flops: int


class Tuned(BaseModel, frozen=True):
    """`winner` is an index of `trials`. `teacher_flops` went into the teacher that this arm's trials started from."""

    digest: str
    winner: int
    trials: list[TrialScore]
    teacher_flops: int = 0


CHOICES = TypeAdapter(dict[str, Tuned])


def digest(plan: Plan, search: Search) -> str:
    """Of all in the plan that a choice depends on."""
    tutors = {job.teacher.run for job in search.trials if job.teacher}
    parts = [plan.score, *map(key, search.trials), *(stage_key(plan, job) for job in plan.tutors if job.name in tutors)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


def stage_key(plan: Plan, job: Job) -> str:
    """What a job's stage depends on. The teacher of trials is planned before its settings are chosen."""
    search = plan.search_for(job) if job in plan.tutors else None
    return key(job) + (f"\n{digest(plan, search)}" if search else "")


def read_choices(plan: Plan, study: Study) -> dict[str, Tuned]:
    """By arm, those that were made for this plan's trials."""
    if not plan.searches or not study.choices.is_file():
        return {}
    try:
        found = CHOICES.validate_json(study.choices.read_bytes())
    except ValueError as error:
        raise UserError(f"{study.choices} is damaged. Delete it, and run `dvc repro`.") from error
    return {s.arm: found[s.arm] for s in plan.searches if s.arm in found and found[s.arm].digest == digest(plan, s)}


def with_winner(job: Job, search: Search, winner: int) -> Job:
    values = search.points[winner] if winner else {}  # the first is as written, and must leave the key as it is
    recipe = {name: value for name, value in values.items() if name in Recipe.model_fields}
    settings = job.settings | {name: value for name, value in values.items() if name not in recipe}
    return job.model_copy(
        update={"recipe": Recipe.model_validate(job.recipe.model_dump() | recipe), "settings": settings}
    )


def with_choices(plan: Plan, choices: dict[str, Tuned]) -> Plan:
    """Jobs whose arm has no choice yet stay as they are written."""
    found = [(job, plan.search_for(job)) for job in plan.jobs]
    jobs = [with_winner(job, s, choices[s.arm].winner) if s and s.arm in choices else job for job, s in found]
    return plan.model_copy(update={"jobs": jobs})
