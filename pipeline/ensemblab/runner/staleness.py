"""Which jobs `dvc repro` would train, worked out without running or changing anything."""

from pathlib import Path
from tempfile import TemporaryDirectory

from ensemblab import moved
from ensemblab.config.plan import write_plan
from ensemblab.config.specs import Plan
from ensemblab.runner.pipeline import installed_dvc
from ensemblab.study import Study

__getattr__ = moved.names(Hashed="runner.dvc_internals.Hashed")


def stale_jobs(study: Study, plan: Plan) -> set[str]:
    """The names of the jobs that are neither up to date nor in DVC's cache.

    `plan` may be newer than plan/. Whatever reads a stale stage's output counts as stale, though
    DVC will spare it if that output comes out the same.
    """
    with TemporaryDirectory() as folder:
        scratch = Study.at(Path(folder))
        write_plan(plan, scratch)
        specs = {
            study.root / path.relative_to(scratch.root): path.read_bytes() for path in scratch.plan.rglob("*.json")
        }
    dvc = installed_dvc("Jobs that its cache would restore are listed as stale too.")
    spared = dvc.spared_stages(study, plan.jobs, specs)
    return {job.name for job in plan.jobs if job.stage not in spared}
