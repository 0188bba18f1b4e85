"""The stages up to training, without DVC or MLflow, for a machine that has only a copy of the study."""

import os
import shutil
from collections.abc import Sequence

from ensemblab.config.catalog import PHASES
from ensemblab.config.numerics import require_pinned
from ensemblab.config.plan import read_written_plan
from ensemblab.errors import UserError
from ensemblab.plan.faults import unknown
from ensemblab.schedule.phases import complete, jobs_of, second_look
from ensemblab.schedule.placement import Resources
from ensemblab.schedule.policy import Policy
from ensemblab.sources.prepare import prepare
from ensemblab.stages.plan import plan_study
from ensemblab.study import Study


def train_offline(study: Study, phases: Sequence[str], asked: Resources) -> None:
    """Prepared data that came with the study is used as it is, so that the runs get the keys that they have at home."""
    for phase in set(phases) - set(PHASES):
        raise UserError(unknown("phase", phase, PHASES))
    require_pinned(study)
    os.environ["ENSEMBLAB_MIRROR"] = "off"
    plan = read_written_plan(study) if (study.plan / "plan.json").exists() else None
    if plan and any(spec.path and not (study.root / spec.path).exists() for spec in plan.datasets):
        print("Your images are not on this machine, so the plan is the one in plan/, whatever params.yaml says.")
    else:
        before, plan = plan.datasets if plan else [], plan_study(study)
        for spec in (spec for spec in plan.datasets if spec not in before):
            shutil.rmtree(study.data(spec.name) / "arrays", ignore_errors=True)
    policy = Policy(study, plan)
    jobs = jobs_of(policy, phases or PHASES)
    for spec in (spec for spec in plan.datasets if any(job.dataset == spec.name for job in jobs)):
        if not (study.data(spec.name) / "arrays" / "info.json").exists():
            prepare(spec, study)
    if complete(policy, jobs, asked) and not phases:
        complete(policy, further := second_look(policy), asked)
        jobs += further
    jobs = policy.wanted(jobs)
    done = sum(job.name in policy.runs for job in jobs)
    print(f"{done} of {len(jobs)} jobs are finished." + " The same command goes on." * (done < len(jobs)))
    print("Copy runs/ and tuning/ into the study that has DVC, and run `dvc repro` there.")
