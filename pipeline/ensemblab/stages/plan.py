"""Validate params.yaml, and write a spec for each data set and a key for each job."""

import gc
import os

from ensemblab.config.numerics import Numerics
from ensemblab.config.own_networks import network_hash
from ensemblab.config.pin import require_pinned
from ensemblab.config.plan import write_plan
from ensemblab.errors import UserError, plain_errors
from ensemblab.stages.expand import write_plan_under_dvc
from ensemblab.study import Study


def plan_study(study: Study) -> None:
    written = study.params.read_bytes()
    require_pinned(study)
    gc.disable()  # importing torch makes many objects and no garbage
    from ensemblab.plan.dry_run import dry_run_networks
    from ensemblab.plan.load import load_params
    from ensemblab.plan.planner import make_plan

    gc.freeze()
    gc.enable()
    plan = make_plan(load_params(study), study)
    dry_run_networks(plan, study)
    # DVC hashes a stage's inputs when it ends, and would take this plan for that of the edited ones.
    now, networks = Numerics.cached(study), {job.network_hash: job.network for job in plan.jobs}
    if (
        study.params.read_bytes() != written
        or any(now.of(job) != job.revisions for job in plan.jobs)
        or any(network_hash(network, study.networks) != digest for digest, network in networks.items())
    ):
        raise UserError("params.yaml or the code changed while the plan was being made. Run the same command again.")
    (write_plan_under_dvc if "DVC_STAGE" in os.environ else write_plan)(plan, study)
    tuning = f", after {len(plan.trials)} jobs of tuning" * bool(plan.trials)
    print(f"{len(plan.jobs)} jobs, {sum(job.recipe.epochs for job in plan.jobs):,} epochs{tuning}")


def main() -> None:
    with plain_errors():
        plan_study(Study.here())
