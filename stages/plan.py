"""Validate params.yaml, and write one spec for each data set and job."""

from ensemblab.config.load import load_params
from ensemblab.config.plan import make_plan, write_plan
from ensemblab.errors import plain_errors
from ensemblab.study import Study

if __name__ == "__main__":
    with plain_errors():
        study = Study.here()
        plan = make_plan(load_params(study), study)
        write_plan(plan, study)
        print(f"{len(plan.jobs)} jobs, {sum(job.recipe.epochs for job in plan.jobs):,} epochs")
