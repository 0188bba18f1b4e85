"""From valid parameters to the plan: a job for each arm and seed."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby

from ensemblab.config.catalog import ARCHITECTURES, FAMILIES, SOURCES, TIMM
from ensemblab.config.numerics import Numerics
from ensemblab.config.own_networks import network_hash
from ensemblab.config.specs import DataSpec, Job, Plan, Trial, fold_models, whole_model
from ensemblab.errors import UserError
from ensemblab.models.weights import licence
from ensemblab.plan import compare, evaluation, papers, searches
from ensemblab.plan.arms import ArmPlan, narrow
from ensemblab.plan.dry_run import keeper
from ensemblab.plan.params import Dataset, OwnDataset, Params
from ensemblab.study import Study


def planned_arms(params: Params, study: Study) -> list[ArmPlan]:
    return [*papers.arms(params), *compare.arms(params, study)]


class _Shortened(Trial):
    share: float

    def cap(self, budget: int) -> int:
        budget = super().cap(budget)
        return min(budget, max(2, int(self.share * budget + 0.5)))


def shortened_arms(params: Params, study: Study) -> list[ArmPlan]:
    """The arms as tuning tries them, at its share of the budget. Schedules shrink with it."""
    if not params.tuning.trials:
        return []
    caps = _Shortened(epochs=params.trial.epochs if params.trial else 100_000, share=params.tuning.share)
    return planned_arms(params.model_copy(update={"trial": caps}), study)


def make_plan(params: Params, study: Study) -> Plan:
    """`params` must have passed `load.parse_params`."""
    params = _by_fold(params.model_copy(update={"decision": None} if params.trial else {}))  # too few images for one
    arms = planned_arms(params, study)
    datasets: dict[str, Dataset | OwnDataset] = {**params.datasets, **params.own_datasets}
    limit = params.trial.images if params.trial else None
    specs = {
        name: narrow(dataset, DataSpec, name=name, limit=limit, **evaluation.storage(params, name))
        for name, dataset in datasets.items()
    }
    job_of = _job_maker(params, specs, study)
    jobs = list(_jobs(arms, params.seeds, job_of))
    found, trial_teachers = searches.lay_out(arms, shortened_arms(params, study), params, job_of)
    tuned = {heir: f"tuning.ranges.{s.arm.rpartition('/')[2]}.lr" for s in found if "lr" in s.space for heir in s.heirs}
    return Plan(
        title=params.title,
        seeds=params.seeds,
        folds=params.folds,
        trial=params.trial,
        score=params.score,
        margin=params.margin,
        second_look=params.second_look,
        evaluate=params.evaluate,
        decision=params.decision,
        budget=params.budget,
        methods=papers.wanted_methods(params),
        arms={arm.identity["arm"]: arm.info for arm in arms if "arm" in arm.identity} | compare.ensemble(params),
        labels=_labels(params, [job for _, job in jobs]),
        licences=_licences(arms, study),
        datasets=list(specs.values()),
        rate_keys={job.folder: tuned.get(job.folder, arm.rate_key) for arm, job in jobs},
        jobs=[job for _, job in jobs],
        searches=found,
        trial_teachers=trial_teachers,
        tuning_share=params.tuning.share,
    )


def _by_fold(params: Params) -> Params:
    grids = {}
    for section in (*FAMILIES, "compare"):
        grid = getattr(params, section)
        models = [name for model in grid.models for name in fold_models(model, params.folds)]
        grids[section] = grid.model_copy(update={"models": models})
    return params.model_copy(update=grids)


def _licences(arms: list[ArmPlan], study: Study) -> dict[str, str]:
    found = {}
    for arch in {arm.network.arch: None for arm in arms if arm.network.weights and arm.network.arch.startswith(TIMM)}:
        with suppress(UserError):  # the dry run says what is wrong with the name
            found[arch] = licence(arch, study.networks)
    return found


def _job_maker(params: Params, data: dict[str, DataSpec], study: Study) -> Callable[[ArmPlan, int], Job]:
    numerics, digests = Numerics.cached(study), dict[str, str | None]()
    keeps_of = keeper(data, study)

    def job_of(arm: ArmPlan, seed: int) -> Job:
        if (network := arm.network.model_dump_json()) not in digests:
            digests[network] = network_hash(arm.network, study.networks)
        job = arm.job(seed, network_hash=digests[network], **params.model_dump(include={"precision", "deterministic"}))
        return job.model_copy(update={"revisions": numerics.of(job), "keeps": keeps_of(job, arm.method)})

    return job_of


def _jobs(
    arms: list[ArmPlan], seeds: list[int], job_of: Callable[[ArmPlan, int], Job]
) -> Iterator[tuple[ArmPlan, Job]]:
    """A seed at a time within each section and cell, teachers before their students."""
    for _, group in groupby(arms, lambda arm: (arm.info.family, arm.cell.dataset, arm.cell.model)):
        together = list(group)
        yield from ((arm, job_of(arm, seed)) for seed in seeds for arm in together if seed in seeds[: arm.seeds])


def _labels(params: Params, jobs: list[Job]) -> dict[str, str]:
    """The user's label, else the catalogue's where that is not misleading, else the name."""
    labels = {f"dataset/{name}": own.label or name for name, own in params.own_datasets.items()}
    sources = [dataset.source for dataset in params.datasets.values()]
    for name, dataset in params.datasets.items():
        known = SOURCES[dataset.source].label if sources.count(dataset.source) == 1 else name
        labels[f"dataset/{name}"] = dataset.label or known
    archs = [model.arch for model in params.models.values()]
    for name, model in params.models.items():
        as_named = all(
            (job.network.arch, job.network.args) == (model.arch, {}) for job in jobs if whole_model(job.model) == name
        )
        stock = model.arch in ARCHITECTURES and archs.count(model.arch) == 1 and as_named
        labels[f"model/{name}"] = model.label or (ARCHITECTURES[model.arch].label if stock else name)
        for fold, in_fold in enumerate(fold_models(name, params.folds) if params.folds else (), 1):
            labels[f"model/{in_fold}"] = f"{labels[f'model/{name}']}, fold {fold}"
    for family, variants in (("ine", params.ine.variants), ("transfer", params.transfer.variants)):
        labels |= {f"variant/{family}/{name}": variant.label or name for name, variant in variants.items()}
    return labels
