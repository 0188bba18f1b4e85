"""The stages' work done inside the test process, for tests that are not about DVC."""

import asyncio
import os
import signal
from contextlib import suppress

import torch

from ensemblab.config.catalog import METHODS
from ensemblab.config.plan import read_plan, write_plan
from ensemblab.data.store import read_data
from ensemblab.errors import Diverged
from ensemblab.methods import built_in, method_class
from ensemblab.methods.predictors import method_of
from ensemblab.plan.load import load_params
from ensemblab.plan.planner import make_plan
from ensemblab.runs.folder import weights_file
from ensemblab.schedule.phases import aggregate
from ensemblab.schedule.placement import Resources
from ensemblab.schedule.policy import Policy
from ensemblab.sources.prepare import prepare
from ensemblab.training import checkpoint
from ensemblab.training.checkpoint import WeightStore
from ensemblab.training.context import JobContext
from ensemblab.training.device import set_up
from ensemblab.training.features import with_features
from ensemblab.training.job import run_job
from ensemblab.training.loop import Trainer
from ensemblab.training.optimizer import Optimizer
from studies import tiny_params


def every_family(data, **changes):
    """Parameters with one job of every method."""
    params = tiny_params(data, **changes)
    params["models"]["tuned"] = {**params["models"]["cnn"], "weights": "random"}
    params["ste"] = {"datasets": ["toy"], "models": ["lenet"], "members": 3}
    params["transfer"] = {"datasets": ["toy"], "models": ["tuned"], "alpha": 0.6}
    return params


# The arms of the papers' sections, and then each built-in method that is none of them.
OTHERS = {name: method for name, method in built_in().items() if name not in METHODS or not METHODS[name].stage}
TRAINED = [*(method.id for method in METHODS.values() if method.stage), *OTHERS]


def with_other_methods(params):
    arms = {name: {} for name, method in OTHERS.items() if not method.starts_from}
    students = [{"name": name, "alpha": 0.6} for name in OTHERS if name not in arms]
    return {**params, "compare": {"datasets": ["toy"], "models": ["cnn"], "arms": arms, "students": students}}


def prepared(study):
    plan = make_plan(load_params(study), study)
    write_plan(plan, study)
    for spec in plan.datasets:
        prepare(spec, study)
    return plan


def job_of(plan, method):
    return next(job for job in plan.jobs if job.method == method)


def changed(job, **changes):
    """`recipe__lr=1` stands for job.recipe.lr."""
    for key, value in changes.items():
        part, _, field = key.partition("__")
        if part == "settings" and field:
            value = job.settings | {field: value}
        elif field:
            value = getattr(job, part).model_copy(update={field: value})
        job = job.model_copy(update={part: value})
    return job


def train(study, plan, job):
    data = next(spec for spec in plan.datasets if spec.name == job.dataset)
    return run_job(study, job, data, method_of(study, job))


def train_all(study):
    plan = prepared(study)
    for job in plan.jobs:
        train(study, plan, job)
    return plan


def tune_and_train(study):
    """What the study lacks, by its own policy. Returns the plan with tuning's choices, and the jobs that trained."""
    plan, names = prepared(study), []

    async def here(job, _):
        names.append(job.name)
        with suppress(Diverged):
            train(study, plan, job)

    asyncio.run(Policy(study, plan).complete(plan.jobs, here))
    aggregate(study, Resources())
    return read_plan(study), names


def trainer_of(study, job, scratch, runtime=None, method=None, graphs=None):
    data = read_data(study.data(job.dataset))
    teacher = job.teacher and weights_file(study.run(job.teacher.run), job.teacher.weights)
    if job.network.frozen:
        data = with_features(study, job, data, torch.device("cpu"))[0]
    bench = JobContext(job, data, runtime or set_up(job.precision), WeightStore(scratch), study.networks, teacher)
    return Trainer((method or method_class(job, study.root))(bench), graphs)


def train_until_killed(study, plan, job, steps, variables):
    """For a process of its own, which checkpoints every epoch and is killed after this many steps."""
    os.environ.clear()  # it has those of whichever test started the fork server
    os.environ.update(variables)
    checkpoint.WORK_PER_SAVE = 0
    real_update = Optimizer.update

    def update(self, lr):
        real_update(self, lr)
        if self.steps + 1 == steps:
            os.kill(os.getpid(), signal.SIGKILL)

    Optimizer.update = update
    train(study, plan, job)
