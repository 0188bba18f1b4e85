"""Build the tables, figures and page from the run folders, and bring MLflow up to date with them."""

from ensemblab.config.plan import read_plan
from ensemblab.report.build import build_report
from ensemblab.runs.divergence import warn_of_divergence
from ensemblab.stages.parent import stage
from ensemblab.tracking.follower import mirroring_is_on
from ensemblab.tracking.sync import sync_quietly


def main() -> None:
    with stage() as study:
        build_report(study, plan := read_plan(study))
        if mirroring_is_on():
            sync_quietly(study)
        print(f"The report is {study.reports / 'index.html'}", flush=True)
        warn_of_divergence(study, plan)
