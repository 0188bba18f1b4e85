"""What tuning found, and the plan with those trials and settings in place."""

from pydantic import BaseModel, Field, TypeAdapter

from ensemblab.config.search import Point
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
    return job.model_copy(
        update={"recipe": Recipe.model_validate(job.recipe.model_dump() | recipe), "settings": settings}
    )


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
