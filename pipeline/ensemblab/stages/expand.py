"""Catch up with stages that the running DVC does not know.

DVC expands dvc.yaml once, before any stage runs, and fails on a list that params.yaml leaves out. So it reads the
lists from stages/grids.json, which the plan writes. When an edit changes them, the running DVC is one plan behind:
this stage has a second one run the stages that are new, and those that are gone do nothing.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ensemblab.config.keys import full_key
from ensemblab.config.methods import METHODS, run_name, stage_name
from ensemblab.config.plan import LISTED, NO_JOB, grids, read_plan, write_if_changed, write_plan
from ensemblab.config.specs import Job, Plan
from ensemblab.errors import UserError, plain_errors, warn
from ensemblab.runs.folder import read_run
from ensemblab.runs.handover import hold
from ensemblab.stages.parent import dvc_process, tie_to_dvc
from ensemblab.study import Study

TEACHERS = "teacher"  # the target that stands for these groups:
TEACHER_GROUPS = ("baseline", "sgd_teacher")


class Changes(BaseModel):
    """The stages that the running DVC lacks or has wrong, and the runs of those that it has and the plan has not."""

    new: list[str]
    gone: list[str]


def _changes_file(study: Study) -> Path:
    """Each DVC process has its own, so none acts on what an interrupted one left."""
    dvc = dvc_process()
    return study.state / "changes" / f"{dvc.pid}-{dvc.create_time():.0f}.json"


def _read_changes(study: Study) -> Changes:
    path = _changes_file(study)
    return Changes.model_validate_json(path.read_bytes()) if path.exists() else Changes(new=[], gone=[])


def write_plan_under_dvc(plan: Plan, study: Study) -> None:
    """A stage that is gone keeps its run if it has one, and otherwise gets what it needs to end at once."""
    known = _loaded_stages(study, plan)
    planned = {job.stage: job.name for job in (*plan.trials, *plan.jobs, *plan.skipped)}
    before, after = _listed(json.loads(study.grids.read_bytes())["grids"]), _listed(grids(plan))
    changes = Changes(
        new=[name for name in planned if name not in known or before.get(name) != after.get(name)],
        gone=sorted({*known.values()} - {*planned.values()}),
    )
    specs = {run: study.job_spec(run) for run in changes.gone}
    keys = {run: path.read_bytes() for run, path in specs.items() if path.exists() and study.run(run).exists()}
    write_plan(plan, study)
    for run, path in specs.items():
        write_if_changed(path, keys.get(run, NO_JOB))
        (study.data(run.partition("/")[0]) / "arrays").mkdir(parents=True, exist_ok=True)
    if changes.new or changes.gone:
        write_if_changed(_changes_file(study), changes.model_dump_json().encode())
    if named := {name.partition("@")[0] for name in changes.new}.intersection(dvc_process().cmdline()):
        warn(f"{', '.join(sorted(named))} has new stages, which DVC has not loaded. Run this command again for them.")


def _listed(grids: dict[str, Any]) -> dict[str, dict[str, str]]:
    return {f"{group}@{name}": item for group in LISTED for name, item in grids.get(group, {}).items()}


def _loaded_stages(study: Study, plan: Plan) -> dict[str, str]:
    """The run of each stage that dvc.yaml expands to. Seeds and variants come straight from params.yaml."""
    grids = json.loads(study.grids.read_bytes())["grids"]
    stages = {name: item["run"] for name, item in _listed(grids).items()}
    for info in (info for info in METHODS.values() if info.stage):
        prefix, grid = f"variant/{info.family}/", grids[info.family]
        variants = [key.removeprefix(prefix) for key in plan.labels if key.startswith(prefix) and info.has_variants]
        for dataset, model, variant, seed in product(grid["datasets"], grid["models"], ["", *variants], plan.seeds):
            place = (dataset, model, info.id, variant, seed)
            stages[stage_name(*place)] = run_name(*place)
    return stages


def _due(plan: Plan, new: list[str], targets: list[str]) -> list[str]:
    """The new stages with those that they read, in order. The second DVC cannot walk the locked plan."""
    if TEACHERS in targets:
        new = [name for name in new if name.partition("@")[0] in (*TEACHER_GROUPS, "tune", "tune_student")]
    if not new:
        return []
    jobs = [job for job in (*plan.jobs, *plan.skipped) if job.stage in new]
    teachers = {job.teacher.run for job in jobs if job.teacher}
    jobs = [job for job in (*plan.jobs, *plan.skipped) if job.stage in new or job.name in teachers]
    used = [data for data in plan.datasets if any(job.dataset == data.name for job in (*plan.trials, *jobs))]
    prepared = [stage for data in used for stage in data.stages]
    tuning = [*(job.stage for job in plan.trials), "choose"] if plan.searches else []
    return prepared + tuning + [job.stage for job in sorted(jobs, key=lambda job: job.teacher is not None)]


def hold_new_runs(study: Study, jobs: list[Job]) -> None:
    """The first DVC may yet run one by its former definition, and would train what the second had only restored."""
    for job in jobs:
        record = read_run(study.run(job.name)).record
        hold(study, full_key(record.job, record.inputs.data, record.inputs.teacher), job.name, job.stage)


def clear_stand_ins(study: Study) -> None:
    """For the last stages, by when the stages that are gone have ended."""
    for run in _read_changes(study).gone:
        if (study.run(run) / "weights" / "SKIPPED").exists():
            shutil.rmtree(study.run(run))
        for folder in (study.run(run).parent, study.data(run.partition("/")[0]) / "arrays"):
            with suppress(OSError):  # it is in use
                os.removedirs(folder)
    _changes_file(study).unlink(missing_ok=True)


def main() -> None:
    with plain_errors():
        study = Study.here()
        tie_to_dvc()
        plan, new = read_plan(study), _read_changes(study).new
        if due := _due(plan, new, dvc_process().cmdline()):
            with subprocess.Popen([sys.executable, "-m", "dvc", "repro", "--single-item", "--", *due]) as second:
                try:
                    if second.wait():
                        raise UserError("A new stage failed, as shown above.")
                finally:
                    second.terminate()
            ran = {*new} & {*due}
            hold_new_runs(study, [job for job in (*plan.trials, *plan.jobs) if job.stage in ran])
        write_if_changed(study.run(".expanded"), b"The stages that the plan added have run.\n")
