"""Mirror the run folders and the report of a study, or of a sweep point's copy of it."""

from ensemblab.config.plan import read_plan
from ensemblab.errors import UserError
from ensemblab.runs.folder import read_run
from ensemblab.runs.record import Progress
from ensemblab.study import Study
from ensemblab.tracking.mirror import mirror
from ensemblab.tracking.reports import mirror_report
from ensemblab.tracking.store import Store
from ensemblab.tracking.trials import mirror_searches


def mirror_folders(study: Study, store: Store, experiment: str | None) -> int:
    """`experiment` is the DVC experiment whose results these are. Returns the number of updates."""
    try:
        plan = read_plan(study)
    except UserError:
        return 0
    changed = 0
    for job in (*plan.trials, *sorted(plan.jobs, key=lambda job: job.teacher is not None)):  # teachers first, for links
        if (study.run(job.name) / "run.json").exists():
            run = read_run(study.run(job.name))
            changed += mirror(store, Progress(record=run.record, history=run.history()))
    changed += mirror_searches(study, store, plan, experiment)
    return changed + mirror_report(store, study.reports, plan.title, experiment)
