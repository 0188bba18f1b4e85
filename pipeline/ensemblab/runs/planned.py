"""The runs and ensembles that a plan calls for: whether they are still its runs, and which diverged."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ensemblab.config.catalog import MethodInfo, run_name
from ensemblab.config.keys import digest, same_settings
from ensemblab.config.specs import Job, Plan
from ensemblab.data.store import read_info
from ensemblab.errors import UserError, warn
from ensemblab.runs.folder import Record, Run, read_run
from ensemblab.study import Study


@dataclass(frozen=True)
class Member:
    """A job's predictor or, with `weights`, that one network of it. `scored_in` is the run and array of its logits.

    Members' probabilities are averaged. Those of `best` have a `scale`, and their scaled logits are added instead.
    """

    job: Job
    scored_in: tuple[str, str]
    weights: str | None = None
    scale: float | None = None

    @classmethod
    def whole(cls, job: Job, scale: float | None = None) -> "Member":
        return cls(job, (job.name, "logits"), None, scale)


@dataclass(frozen=True)
class Ensemble:
    """A result that averages its members' probabilities, and trains nothing."""

    info: MethodInfo
    members: list[Member]


def ensembles(plan: Plan) -> dict[str, Ensemble]:
    """By their names in runs.csv."""
    jobs, found = {job.name: job for job in plan.jobs}, dict[str, Ensemble]()
    for info in (info for info in plan.infos.values() if info.pools):
        for job in (job for job in plan.jobs if plan.info(job).id == info.teacher):
            if info.pools == "seeds" and job.seed not in plan.seeds:
                continue  # test scores allotted a second look's seeds, so they join nothing that can be exported
            if info.pools == "seeds":
                name = f"{job.dataset}/{job.model}/{info.id}"
                found.setdefault(name, Ensemble(info, [])).members.append(Member.whole(job))
            elif job.teacher:
                teacher = Member(jobs[job.teacher.run], (job.name, "teacher"), job.teacher.weights)
                name = run_name(job.dataset, job.model, info.id, job.variant, job.seed)
                found[name] = Ensemble(info, [Member.whole(job), teacher])
    return found


def read_planned(study: Study, plan: Plan) -> dict[str, Run]:
    """Every job's run, by name. Refuses if one is missing, or came from another spec, data or teacher."""
    fingerprints = {name: read_info(study.data(name)).fingerprint for name in {job.dataset for job in plan.jobs}}
    runs = {job.name: read_run(study.run(job.name)) for job in plan.jobs if (study.run(job.name) / "run.json").exists()}
    faults = [f"{job.name}: {fault}" for job in plan.jobs if (fault := _fault(job, runs, fingerprints[job.dataset]))]
    if faults:
        shown = faults[:20] + [f"and {len(faults) - 20} more"] * (len(faults) > 20)
        raise UserError("\n  ".join([f"{len(faults)} of {len(plan.jobs)} planned runs need `dvc repro`:", *shown]))
    return runs


def require_finished(plan: Plan, runs: Iterable[Run]) -> None:
    for record in (run.record for run in runs if run.record.divergence):
        raise UserError(f"{record.job.name} diverged, so it has no network. {remedy(plan, record)}")


def teachers_digest(job: Job, teachers: Sequence[Run]) -> str | None:
    """Of the weights that the job takes from the runs that it is `taught_by`. One that diverged goes by its uid."""
    for run in teachers:
        if run.record.divergence or job.teacher:
            return run.outcome.weights.get(job.teacher.weights if job.teacher else "", run.record.uid)
    weights = [run.outcome.weights[name] for run in teachers for name in run.outcome.networks]
    return digest(*weights) if teachers else None


def _fault(job: Job, runs: dict[str, Run], data: str) -> str | None:
    if job.name not in runs:
        return "not trained"
    record = runs[job.name].record
    if not same_settings(record.job, job):
        return "trained with other settings"
    if record.inputs.data != data:
        return "trained on other data"
    teachers = [runs[name] for name in job.taught_by if name in runs]
    if teachers and record.inputs.teacher != (
        None if any(run.record.divergence for run in teachers) else teachers_digest(job, teachers)
    ):
        return "trained from another teacher"
    return None


def remedy(plan: Plan, record: Record) -> str:
    """Names the key of params.yaml that sets the rate at fault, which for a student may be its teacher's."""
    at_fault = record.divergence.run if record.divergence else record.job.name
    return f"Lower {plan.rate_keys.get(at_fault.rpartition('/')[0], 'its rate')}."


def account(plan: Plan, records: Iterable[Record]) -> list[str]:
    """A sentence or two for each arm whose own training diverged, with the students that could not start."""
    causes: dict[str, list[Record]] = {}
    for record in records:
        if record.divergence:
            causes.setdefault(record.divergence.run.rpartition("/")[0], []).append(record)
    lines = []
    for arm, found in causes.items():
        ends = list(dict.fromkeys(record.divergence for record in found if record.divergence))
        first = min(ends, key=lambda end: end.step)
        students = dict.fromkeys(name for r in found if (name := r.job.name.rpartition("/")[0]) != arm)
        count = sum(job.folder == arm for job in plan.jobs)
        seeds = f"in {len(ends)} of {count} seeds, first " * (count > 1)
        lines.append(
            f"{arm} diverged {seeds}at step {first.step} (epoch {first.epoch})"
            + f", so {', '.join(name.rpartition('/')[2] for name in students)} could not start" * bool(students)
            + f". {remedy(plan, found[0])}"
        )
    return lines


def warn_of_divergence(study: Study, plan: Plan) -> None:
    """For a command's last lines, once every planned job has ended."""
    for line in account(plan, (read_run(study.run(job.name)).record for job in plan.jobs)):
        warn(line)
