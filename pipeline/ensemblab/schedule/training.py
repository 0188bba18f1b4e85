"""Train what one or more studies lack, on one pool. A key that several of them need is trained once."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ensemblab.config.catalog import TIMM
from ensemblab.config.numerics import Numerics, source_digest
from ensemblab.config.pin import require_planned_code
from ensemblab.config.specs import Job
from ensemblab.schedule.display import Display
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
                planned=planned,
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
    with following(study):
        run_in_pool(study, asked, Display((_kind(job), job.recipe.epochs) for job in distinct), work)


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
