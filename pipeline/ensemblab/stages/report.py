"""Build the tables, figures and page from the run folders, and bring MLflow up to date with them."""

from ensemblab.config.plan import read_plan
from ensemblab.report.build import build_report
from ensemblab.runs.planned import warn_of_divergence
from ensemblab.stages.parent import stage
from ensemblab.tracking.follower import following, sync_quietly


def main() -> None:
    with stage() as study:
        with following(study):  # so that MLflow loads meanwhile
            build_report(study, plan := read_plan(study))
        sync_quietly(study)
        print(f"The report is {study.reports / 'index.html'}", flush=True)
        warn_of_divergence(study, plan)
