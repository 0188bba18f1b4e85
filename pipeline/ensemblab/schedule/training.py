"""Train what one or more studies lack, on one pool. A key that several of them need is trained once."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ensemblab.analysis.best import Selector
from ensemblab.config.catalog import TIMM
from ensemblab.config.numerics import Numerics, require_planned_code, source_digest
from ensemblab.config.specs import Job
from ensemblab.schedule.display import Display, duration
from ensemblab.schedule.placement import Resources
from ensemblab.schedule.policy import Policy
from ensemblab.schedule.pool import Pool, run_in_pool
from ensemblab.schedule.worker import Task
from ensemblab.study import Study
from ensemblab.tracking.follower import following


@dataclass(frozen=True)
class Request:
    """The `jobs` whose runs are wanted. A sweep's point has its `experiment`'s name, and gets its `failures` here."""

    policy: Policy
    jobs: Sequence[Job]
    experiment: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def train(requests: Sequence[Request], asked: Resources) -> None:
    left = [(request, job) for request in requests for job in request.policy.look_up(request.jobs)]
    if not left:
        return
    study, source = requests[0].policy.study, source_digest()
    numerics = Numerics.cached(study)
    for job in {(job.code, job.network.arch): job for _, job in left}.values():
        require_planned_code(study, numerics, job)
    preload = preloaded(job for _, job in left)
    planned = sum(len(request.policy.plan.jobs) for request in requests)
    started: dict[str, tuple[str, asyncio.Future[bool]]] = {}

    async def run(pool: Pool, request: Request, job: Job, key: str) -> None:
        if key not in started:
            own, name = request.policy.study, ": ".join(filter(None, [request.experiment, job.name]))
            data = next(spec for spec in request.policy.plan.datasets if spec.name == job.dataset)
            task = Task(
                name=name,
                function="ensemblab.schedule.job:train_and_store",
                arguments=(own, job, data, key, source),
                folder=own.root,
                log=log_file(own, request.experiment, job.name),
                planned=request.policy.width if request.policy.width and not request.experiment else planned,
                kind=_kind(job),
                epochs=job.recipe.epochs,
                variables=driver_variables(own) | dict(request.variables),
                preload=preload,
            )
            started[key] = name, asyncio.ensure_future(pool.run(task))
        name, succeeded = started[key]
        if not await succeeded:
            request.failures[job.name] = pool.failures[name]

    async def work(pool: Pool) -> None:
        await asyncio.gather(*(each.policy.complete(each.jobs, partial(run, pool, each)) for each in requests))

    distinct = {job.model_dump_json(): job for _, job in left}.values()
    display = Display((_kind(job), job.recipe.epochs) for job in distinct if not requests[0].policy.plan.budget)
    if not requests[0].experiment:
        requests[0].policy.observer = _observer(requests[0].policy, display)
    try:
        with following(study):
            run_in_pool(study, asked, display, work)
    finally:
        requests[0].policy.observer = lambda: None


def _observer(policy: Policy, display: Display) -> Callable[[], None]:
    """Shows each step of a budget as it begins, and `best` whenever it changes."""
    selector, shown = Selector(policy.plan), set[int]()

    def observe() -> None:
        for number, step in enumerate(policy.steps):
            if number not in shown and (due := [job for job in step.jobs if job.name not in policy.runs]):
                shown.add(number)
                searches = {found.arm: found for job in due if (found := policy.plan.search_for(job))}
                due += [job for arm in searches.keys() - policy.choices.keys() for job in searches[arm].expected_trials]
                display.expect((_kind(job), job.recipe.epochs) for job in due)
                display.say(f"{step.title}: about {duration(step.seconds)}, to {step.share:.0%} of the hours")
        scores = {name: best.score for name, best in selector.best(policy.runs.values()).items()}
        named = (f"{score:.2f}%" + f" for {name}" * (len(scores) > 1) for name, score in scores.items())
        display.best = f", best {', '.join(named)} on validation images" * bool(scores)

    return observe


def preloaded(jobs: Iterable[Job]) -> tuple[str, ...]:
    return ("timm",) if any(job.network.arch.startswith(TIMM) for job in jobs) else ()


def _kind(job: Job) -> str:
    return f"{job.dataset}/{job.model}"


def log_file(study: Study, experiment: str, name: str) -> Path:
    return study.state / "logs" / experiment / f"{name.replace('/', '.')}.log"


def driver_variables(study: Study) -> dict[str, str]:
    """The driver's settings outrank those of a cluster's worker."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(("ENSEMBLAB_", "DVC_EXP_"))}
    if cache := variables.get("ENSEMBLAB_CACHE"):  # a relative one would go with an experiment's copy
        variables["ENSEMBLAB_CACHE"] = str(study.home / Path(cache).expanduser())
    return variables
