"""Build the tables, figures and page from the run folders, and bring MLflow up to date with them."""

from ensemblab.config.pin import require_pinned
from ensemblab.config.plan import read_plan
from ensemblab.errors import plain_errors
from ensemblab.report.build import build_report
from ensemblab.runs.divergence import warn_of_divergence
from ensemblab.runs.handover import release
from ensemblab.stages.expand import clear_stand_ins
from ensemblab.stages.parent import dvc_was_given
from ensemblab.study import Study
from ensemblab.tracking.follower import mirroring_is_on
from ensemblab.tracking.sync import sync_quietly


def main() -> None:
    with plain_errors():
        study = Study.here()
        require_pinned(study)
        if not dvc_was_given("s", "--single-item"):  # so every job has been recorded
            release(study)
        clear_stand_ins(study)
        build_report(study, plan := read_plan(study))
        if mirroring_is_on():
            sync_quietly(study)
        print(f"The report is {study.reports / 'index.html'}", flush=True)
        warn_of_divergence(study, plan)
