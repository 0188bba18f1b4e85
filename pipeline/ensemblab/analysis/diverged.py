"""Arms with a seed that diverged. They get no mean, since the seeds that survived are the lucky ones."""

from collections.abc import Mapping

from ensemblab.analysis.arms import Arm, Setting, arm_label, grouped
from ensemblab.config.folds import whole_model
from ensemblab.config.specs import Plan
from ensemblab.runs.ensembles import ensembles
from ensemblab.runs.folder import Run


def diverged_arms(plan: Plan, runs: Mapping[str, Run]) -> list[Arm]:
    """Those that pool such a run are among them."""
    used = [(plan.info(job), job) for job in plan.jobs if plan.info(job).compared]
    for ensemble in (ensemble for ensemble in ensembles(plan).values() if len(ensemble.members) > 1):
        members = ensemble.members if ensemble.info.pools == "seeds" else ensemble.members[:1]
        used += [(ensemble.info, member.job) for member in members]
    lost = [(info, job) for info, job in used if runs[job.name].record.divergence]
    return [
        Arm(
            Setting.of(plan, dataset, model),
            info,
            variant,
            arm_label(plan, info, variant),
            results=(),
            order=list(plan.infos).index(info.id),
            diverged=tuple(runs[job.name].record for _, job in found),
        )
        for (info, dataset, model, variant), found in grouped(
            lost, lambda each: (each[0], each[1].dataset, whole_model(each[1].model), each[1].variant)
        ).items()
    ]
