"""The results that pool several runs, put together once for the report and the export."""

from dataclasses import dataclass

from ensemblab.config.methods import MethodInfo, run_name
from ensemblab.config.specs import Job, Plan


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
