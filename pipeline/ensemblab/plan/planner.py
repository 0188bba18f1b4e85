"""From valid parameters to the plan: a job for each arm and seed."""

from collections.abc import Iterator
from itertools import groupby

from ensemblab.config.catalog import ARCHITECTURES, SOURCES
from ensemblab.config.folds import fold_models, whole_model
from ensemblab.config.methods import FAMILIES
from ensemblab.config.numerics import Numerics
from ensemblab.config.own_networks import network_hash
from ensemblab.config.specs import DataSpec, Job, Plan
from ensemblab.plan import compare, evaluation, papers
from ensemblab.plan.arms import ArmPlan
from ensemblab.plan.cell import narrow
from ensemblab.plan.params import Dataset, OwnDataset, Params
from ensemblab.study import Study


def planned_arms(params: Params, study: Study) -> list[ArmPlan]:
    return [*papers.arms(params), *compare.arms(params, study)]


def make_plan(params: Params, study: Study) -> Plan:
    """`params` must have passed `load.parse_params`."""
    params = _by_fold(params)
    arms = planned_arms(params, study)
    jobs = list(_jobs(arms, params, study))
    datasets: dict[str, Dataset | OwnDataset] = {**params.datasets, **params.own_datasets}
    limit = params.trial.images if params.trial else None
    return Plan(
        title=params.title,
        seeds=params.seeds,
        folds=params.folds,
        trial=params.trial,
        score=params.score,
        evaluate=params.evaluate,
        methods=papers.wanted_methods(params),
        arms={arm.identity["arm"]: arm.info for arm in arms if "arm" in arm.identity} | compare.ensemble(params),
        labels=_labels(params, [job for _, job in jobs]),
        rate_keys={job.name.rpartition("/")[0]: arm.rate_key for arm, job in jobs if not arm.skipped},
        datasets=[
            narrow(dataset, DataSpec, name=name, limit=limit, folds=params.folds, **evaluation.storage(params, name))
            for name, dataset in datasets.items()
        ],
        jobs=[job for arm, job in jobs if not arm.skipped],
        skipped=[job for arm, job in jobs if arm.skipped],
    )


def _by_fold(params: Params) -> Params:
    grids = {}
    for section in (*FAMILIES, "compare"):
        grid = getattr(params, section)
        models = [name for model in grid.models for name in fold_models(model, params.folds)]
        grids[section] = grid.model_copy(update={"models": models})
    return params.model_copy(update=grids)


def _jobs(arms: list[ArmPlan], params: Params, study: Study) -> Iterator[tuple[ArmPlan, Job]]:
    """A seed at a time within each section and cell, teachers before their students."""
    numerics = Numerics.cached(study)
    for _, group in groupby(arms, lambda arm: (arm.info.family, arm.cell.dataset, arm.cell.model)):
        together = list(group)
        digest = network_hash(together[0].network, study.networks)
        for seed in params.seeds:
            for arm in together:
                job = arm.job(seed, network_hash=digest, precision=params.precision, deterministic=params.deterministic)
                yield arm, job.model_copy(update={"revisions": numerics.of(job)})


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
