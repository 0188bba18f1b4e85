"""Which jobs `dvc repro` would train, worked out without running or changing anything."""

from pathlib import Path
from tempfile import TemporaryDirectory

from ensemblab.config.choices import read_choices, with_choices
from ensemblab.config.plan import write_keys, write_plan
from ensemblab.config.specs import Plan
from ensemblab.runner.pipeline import installed_dvc
from ensemblab.study import Study


def stale_jobs(study: Study, plan: Plan) -> set[str]:
    """The names of the jobs and trials that are neither up to date nor in DVC's cache.

    `plan` may be newer than plan/. Whatever reads a stale stage's output counts as stale, though
    DVC will spare it if that output comes out the same.
    """
    choices = read_choices(plan, study)
    with TemporaryDirectory() as folder:
        scratch = Study.at(Path(folder))
        write_plan(plan, scratch)
        write_keys(with_choices(plan, choices), scratch)
        paths = [*scratch.plan.rglob("*.json"), *scratch.trial_keys.rglob("*.json")]
        specs = {study.root / path.relative_to(scratch.root): path.read_bytes() for path in paths}
    dvc = installed_dvc("Jobs that its cache would restore are listed as stale too.")
    spared = dvc.spared_stages(study, [*plan.trials, *plan.jobs], specs)
    stale = {job.name for job in (*plan.trials, *plan.jobs) if job.stage not in spared}
    open_searches = [s for s in plan.searches if s.arm not in choices or stale & {job.name for job in s.trials}]
    for job in plan.jobs:  # teachers come first
        if plan.search_for(job) in open_searches or (job.teacher and job.teacher.run in stale):
            stale.add(job.name)
    return stale
