"""Score the finished runs on shifted and unfamiliar images, if the plan asks for any."""

import os

from ensemblab.config.plan import read_plan, write_if_changed
from ensemblab.errors import plain_errors
from ensemblab.stages.expand import clear_stand_ins
from ensemblab.stages.parent import stop_on_signals, tie_to_dvc
from ensemblab.study import Study
from ensemblab.threads import wait_politely


def main() -> None:
    wait_politely()
    with plain_errors():
        study = Study.here()
        tie_to_dvc() if "DVC_STAGE" in os.environ else stop_on_signals()
        clear_stand_ins(study)  # DVC hashes runs/ when this stage ends
        if (plan := read_plan(study)).evaluates:
            from ensemblab.config.pin import require_pinned
            from ensemblab.evaluation.evaluate import evaluate

            require_pinned(study)
            evaluate(study, plan)
        write_if_changed(study.evaluation / ".evaluated", b"The results have answered what the plan asks.\n")
