"""What `dvc repro` would train, worked out without changing anything, and what the store need not keep."""

import json
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from ensemblab.commands import dvc
from ensemblab.config.specs import DataSpec, Job, Plan
from ensemblab.errors import UserError
from ensemblab.runs.store import run_key
from ensemblab.schedule.policy import Policy
from ensemblab.study import Study


def is_prepared(study: Study, spec: DataSpec) -> bool:
    """With this spec, as far as the last plan tells."""
    written = study.data_spec(spec.name)
    there = written.exists() and (study.data(spec.name) / "arrays" / "info.json").exists()
    return there and DataSpec.model_validate_json(written.read_bytes()) == spec


def current_data(study: Study, plan: Plan) -> list[DataSpec]:
    """The data sets that are prepared, and whose inputs are unchanged but for ensemblab's own code."""
    prepared, status = [spec for spec in plan.datasets if is_prepared(study, spec)], {}
    if stages := [stage for spec in prepared if spec.path for stage in spec.stages]:
        with suppress(UserError):  # DVC does not answer while it runs a stage
            status = json.loads(dvc(study.root, "status", "--json", "--", *stages))

    def changed(stage: str) -> bool:
        deps = (change.get("changed deps", {}) for change in status.get(stage, ()) if isinstance(change, dict))
        inputs = [path for each in deps for path, state in each.items() if (path[:6], state) != ("links/", "deleted")]
        return not all(path.startswith(("pipeline/", "stages/")) for path in inputs)

    return [spec for spec in prepared if not any(map(changed, spec.stages))]


def stale_jobs(study: Study, plan: Plan) -> list[Job]:
    """With the trials. `plan` may be newer than plan/.

    Whatever waits for a stale job or data set is stale too, though it will be spared if that comes out the same.
    """
    stale_data = {spec.name for spec in plan.datasets} - {spec.name for spec in current_data(study, plan)}
    return Policy(study, plan, read_only=True, stale_data=stale_data).look_up(plan.jobs)


def unused(study: Study, plan: Plan) -> list[Path]:
    """The stored runs and checkpoints that the plan has no use for, and that no process is training."""
    policy = Policy(study, plan, read_only=True)
    policy.look_up([*plan.jobs, *plan.second_jobs])
    needed = {*(run_key(run.record) for run in policy.runs.values()), *(key for _, key in policy.due.values())}
    found = []
    for folder in (*policy.store.folder.glob("*"), *study.state.glob("work/*")):
        with suppress(Timeout), policy.store.lock(folder.name).acquire(timeout=0):
            found += [folder] * (folder.name not in needed)
    return found
