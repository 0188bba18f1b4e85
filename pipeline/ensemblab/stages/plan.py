"""Validate params.yaml, and write a spec for each data set and a list of jobs for each phase."""

import gc

from ensemblab.config.numerics import Numerics, require_pinned_numerics
from ensemblab.config.own_networks import network_hash
from ensemblab.config.plan import write_plan
from ensemblab.config.specs import Plan
from ensemblab.errors import UserError
from ensemblab.stages.parent import stage
from ensemblab.study import Study


def plan_study(study: Study) -> Plan:
    written = study.params.read_bytes()
    require_pinned_numerics(study)
    gc.disable()  # importing torch makes many objects and no garbage
    from ensemblab.plan.dry_run import dry_run_networks, pin_weights
    from ensemblab.plan.load import load_params
    from ensemblab.plan.planner import make_plan

    gc.freeze()
    gc.enable()
    plan = make_plan(load_params(study), study)
    dry_run_networks(plan, study)
    if pin_weights(plan, study):  # their digests go into the keys
        plan = make_plan(load_params(study), study)
    # DVC hashes a stage's inputs when it ends, and would take this plan for that of the edited ones.
    now, networks = Numerics.cached(study), {job.network_hash: job.network for job in plan.jobs}
    if (
        study.params.read_bytes() != written
        or any(now.of(job) != job.revisions for job in plan.jobs)
        or any(network_hash(network, study.networks) != digest for digest, network in networks.items())
    ):
        raise UserError("params.yaml or the code changed while the plan was being made. Run the same command again.")
    write_plan(plan, study)
    tuning = f", after {sum(search.count for search in plan.searches)} trials of tuning" * bool(plan.searches)
    offer = f"The budget of {plan.budget.hours:g} h chooses among " if plan.budget else ""
    print(f"{offer}{len(plan.jobs)} jobs, {sum(job.recipe.epochs for job in plan.jobs):,} epochs{tuning}")
    for arch, licence in plan.licences.items():
        print(f"The licence of the weights of {arch} is {licence}.")
    return plan


def main() -> None:
    with stage() as study:
        plan_study(study)
