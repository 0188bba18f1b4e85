"""The training stages, and the one that gathers their runs."""

import sys

from ensemblab.config.catalog import PHASES
from ensemblab.schedule import phases
from ensemblab.schedule.placement import Resources
from ensemblab.stages.parent import runs_every_stage, stage


def main() -> None:
    with stage() as study:
        phase = sys.argv[1]
        later = PHASES[PHASES.index(phase) + 1 :] if runs_every_stage(study) else ()
        phases.train_phase(study, phase, Resources.inherited(), later)


def aggregate() -> None:
    with stage() as study:
        phases.aggregate(study, Resources.inherited())
