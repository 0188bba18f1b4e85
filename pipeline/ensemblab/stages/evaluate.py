"""Score the finished runs on shifted and unfamiliar images, if the plan asks for any."""

from ensemblab.config.plan import read_plan
from ensemblab.files import write_if_changed
from ensemblab.schedule.placement import Resources
from ensemblab.stages.parent import stage


def main() -> None:
    with stage() as study:
        if (plan := read_plan(study)).evaluates:
            from ensemblab.evaluation.evaluate import evaluate

            evaluate(study, plan, Resources.inherited())
        write_if_changed(study.evaluation / ".evaluated", b"The runs have been evaluated as the plan asks.\n")
