"""Train the job named on the command line, as the plan has it."""

import gc
import os
import sys

from ensemblab.config.choices import read_choices, stage_key
from ensemblab.config.numerics import Numerics
from ensemblab.config.pin import require_pinned
from ensemblab.config.plan import NO_JOB, read_plan, write_if_changed
from ensemblab.config.specs import Job
from ensemblab.errors import Diverged, UserError, plain_errors, warn
from ensemblab.runs.divergence import remedy
from ensemblab.runs.folder import read_run, write_skipped
from ensemblab.stages.parent import dvc_was_given, stop_on_signals, tie_to_dvc
from ensemblab.study import Study
from ensemblab.threads import wait_politely
from ensemblab.tracking.follower import following
from ensemblab.tuning.choose import tuned_tutor


def train(study: Study, name: str) -> None:
    plan = read_plan(study)
    job = next((job for job in (*plan.jobs, *plan.trials) if job.name == name), None)
    if job is None:
        if not study.job_spec(name).is_file():
            raise UserError(f"The plan has no job {name}.")
        write_if_changed(study.job_spec(name), NO_JOB)  # or DVC would file this under the key that the job once had
        write_skipped(study.run(name))
        return
    planned = stage_key(plan, job)
    if job in plan.tutors:
        job = tuned_tutor(study, plan, job)
    elif not job.trial_name and (search := plan.search_for(job)) and search.arm not in read_choices(plan, study):
        raise UserError(f"{name}: tuning has not chosen its settings yet. Run `dvc repro`.")
    with following(study, tie_to_dvc() if "DVC_STAGE" in os.environ else None):
        gc.disable()  # importing torch makes many objects and no garbage
        from ensemblab.methods import method_class
        from ensemblab.training.job import run_job

        gc.freeze()
        gc.enable()
        method = method_class(job, study.root)
        _require_planned_code(study, job)
        data = next(spec for spec in plan.datasets if spec.name == job.dataset)
        try:
            run_job(study, job, data, method, anew=dvc_was_given("f", "--force", "--force-downstream"))
        except Diverged as error:  # a result like any other, so the stage succeeds
            if job.trial_name:
                print(f"{error} It is a bad score.")
            else:
                warn(f"{error} It is recorded as diverged. {remedy(plan, read_run(study.run(name)).record)}")
    if study.job_spec(name).read_text(encoding="utf-8").strip() != planned:  # DVC hashes it now
        raise UserError(f"{name}: its key changed while it trained. Run the same command again.")


def _require_planned_code(study: Study, job: Job) -> None:
    """Once the code is imported. A later edit cannot reach this job, and will make it stale through the plan."""
    if Numerics(study).of(job) != job.revisions or study.upgrade_journal.exists():
        require_pinned(study)
        remedy = "`dvc repro`" + ", or `ensemblab upgrade` if you have installed another version" * study.pin.exists()
        raise UserError(f"{job.name}: its code has changed since the plan was made. Run {remedy}.")


def main() -> None:
    wait_politely()
    with plain_errors():
        stop_on_signals()
        train(Study.here(), sys.argv[1])
