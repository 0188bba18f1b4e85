"""`dvc repro`, in parallel."""

from ensemblab.config.pin import require_pinned
from ensemblab.config.plan import read_plan, write_grids
from ensemblab.errors import UserError
from ensemblab.plan.load import load_params
from ensemblab.plan.planner import make_plan
from ensemblab.runner.cluster import open_pool
from ensemblab.runner.display import open_display
from ensemblab.runner.driver import Course, Driver, stop_requests, summary
from ensemblab.runner.pipeline import SLOWER, installed_dvc
from ensemblab.runner.placement import Resources
from ensemblab.runs.divergence import warn_of_divergence
from ensemblab.study import Study
from ensemblab.tracking.follower import following, mirroring_is_on
from ensemblab.tracking.sync import sync_quietly


def run_study(study: Study, asked: Resources) -> None:
    """Check params.yaml, run what is stale, and keep MLflow up to date from this process alone."""
    require_pinned(study)
    write_grids(make_plan(load_params(study), study), study)  # before DVC reads them
    with following(study):
        course = run_stages(study, asked)
    if mirroring_is_on():
        sync_quietly(study)
    raise_failures(course)
    print(f"The report is {study.reports / 'index.html'}", flush=True)
    warn_of_divergence(study, read_plan(study))


def run_stages(study: Study, asked: Resources) -> Course:
    """Run the stale stages of any dvc.yaml. Raises KeyboardInterrupt after a stop, with what finished recorded."""
    dvc = installed_dvc(SLOWER)
    with stop_requests() as stop, dvc.open_pipeline(study) as pipeline, open_display(study) as display:
        course = Course(pipeline)
        with open_pool(study, asked, display.say) as pool:
            Driver(pool, display, stop).run(iter([course]), ended=lambda _: None)
    print(summary([course]))
    if not course.over:
        raise KeyboardInterrupt
    return course


def raise_failures(course: Course) -> None:
    if course.errors:
        lines = [f"{name}: {message}" for name, message in course.errors.items()]
        heading = "These stages failed. Mend the cause and run the same command again; what finished is kept."
        raise UserError("\n  ".join([heading, *lines]))
