"""Build the tables, figures and page from the run folders, and bring MLflow up to date with them."""

from ensemblab.config.plan import read_plan
from ensemblab.errors import plain_errors
from ensemblab.report.build import build_report
from ensemblab.results.handover import release
from ensemblab.study import Study
from ensemblab.tracking.follower import mirroring_is_on
from ensemblab.tracking.sync import sync_quietly

if __name__ == "__main__":
    with plain_errors():
        study = Study.here()
        release(study)
        build_report(study, read_plan(study))
        if mirroring_is_on():
            sync_quietly(study)
        print(f"The report is {study.reports / 'index.html'}")
