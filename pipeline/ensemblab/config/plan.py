"""From valid parameters to one spec for each job, and the files that hold them."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from ensemblab.config.catalog import ARCHITECTURES, SOURCES, TIMM
from ensemblab.config.cell import Cell, narrow, overlay, resolve, wanted_methods
from ensemblab.config.methods import FAMILIES, METHODS, MethodInfo, run_name
from ensemblab.config.own_networks import network_hash
from ensemblab.config.params import Dataset, FineTuning, OwnDataset, Params, Variant
from ensemblab.config.settings import Distillation, Network, Penalty, Recipe, SteLayers
from ensemblab.config.specs import Averaging, DataSpec, Job, Plan, Teacher
from ensemblab.errors import UserError
from ensemblab.study import Study


def make_plan(params: Params, study: Study) -> Plan:
    """`params` must have passed `load.parse_params`."""
    methods = wanted_methods(params)
    jobs = list(_jobs(params, study.networks))
    datasets: dict[str, Dataset | OwnDataset] = {**params.datasets, **params.own_datasets}
    limit = params.trial.images if params.trial else None
    return Plan(
        title=params.title,
        seeds=params.seeds,
        trial=params.trial,
        score=params.score,
        methods=methods,
        labels=_labels(params, jobs),
        datasets=[narrow(dataset, DataSpec, name=name, limit=limit) for name, dataset in datasets.items()],
        jobs=[job for job in jobs if job.method in methods],
        skipped=[job for job in jobs if job.method not in methods],
    )


def write_plan(plan: Plan, study: Study) -> None:
    """A skipped job's spec is `null`: DVC's grids are always full, so its stage exists and does nothing."""
    files = {study.plan / "plan.json": plan.model_dump_json()}
    files |= {study.data_spec(data.name): data.model_dump_json(indent=1) for data in plan.datasets}
    files |= {study.job_spec(job.name): job.model_dump_json(indent=1) for job in plan.jobs}
    files |= {study.job_spec(job.name): "null" for job in plan.skipped}
    # DVC is told not to empty plan/, since it would do so before anything could object to a user's images there.
    for stale in {*study.plan.glob("data/*.json"), *study.plan.glob("jobs/**/seed*.json")} - files.keys():
        stale.unlink()
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(f"{text}\n".encode())


def read_plan(study: Study) -> Plan:
    """The plan as the `plan` stage last wrote it."""
    path = study.plan / "plan.json"
    if not path.is_file():
        raise UserError("This study has no plan yet. Run `dvc repro`, or `dvc pull` for a colleague's results.")
    return Plan.model_validate_json(path.read_bytes())


def _jobs(params: Params, networks: Path) -> Iterator[Job]:
    for family in FAMILIES:
        grid = getattr(params, family)
        trained = [info for info in METHODS.values() if info.family == family and info.stage]
        for dataset, model in product(grid.datasets, grid.models):
            cell = resolve(params, dataset, model)
            network = _network(cell, pretrained=family == "transfer")
            digest = network_hash(network, networks)
            for seed, info in product(params.seeds, trained):
                variants = {"": Variant(), **grid.variants} if info.has_variants else {"": Variant()}
                for name, variant in variants.items():
                    yield Job(
                        method=info.id,
                        code=str(info.code),
                        variant=name,
                        dataset=dataset,
                        model=model,
                        seed=seed,
                        network=network,
                        network_hash=digest,
                        precision=params.precision,
                        deterministic=params.deterministic,
                        **_method_settings(info, cell, variant, seed),
                    )


def _method_settings(info: MethodInfo, cell: Cell, variant: Variant, seed: int) -> dict[str, Any]:
    """The job's recipe, its teacher, and the settings of its method alone."""
    section = cell.transfer if info.family == "transfer" else cell.ine
    switch = cell.teacher_epochs(section.alpha)
    recipe: dict[str, Any] = {"epochs": cell.budget if info.compared else switch}
    spec: dict[str, Any] = {}
    if info.teacher:
        recipe["epochs"] = max(1, cell.budget - switch)
        run = run_name(cell.dataset, cell.model, info.teacher, "", seed)
        spec["teacher"] = Teacher(
            run=run, weights=f"epoch{switch}" if info.teacher == "swa" else "final", epochs=switch
        )
    if info.has_variants:
        tuning = overlay(narrow(section, FineTuning), variant)
        recipe["lr"] = tuning.lr or cell.settings.lr
        spec["ine"] = narrow(tuning, Distillation)
    if info.family == "ste":
        recipe |= cell.ste.model_dump(include=set(Recipe.model_fields))
        # An arm's spec leaves out what the arm ignores, so that sweeping it retrains only the others.
        unused = {} if info.id.startswith("ste_") else {"members": 1, "p": 0.0}
        spec["ste"] = narrow(cell.ste, SteLayers, **unused, **({"dropout": 0.0} if info.id == "dense" else {}))
    if info.family == "transfer":
        anchored = "l2sp" in info.id
        recipe["weight_decay"] = 0.0 if anchored else cell.transfer.weight_decay
        spec["l2sp"] = narrow(cell.transfer, Penalty) if anchored else None
    if info.id == "swa":
        kept = {cell.teacher_epochs(share) for share in (*cell.swa.keep_at, cell.ine.alpha)}
        keep = sorted(epoch for epoch in kept if epoch >= cell.swa_start)
        spec["swa"] = narrow(cell.swa, Averaging, start=cell.swa_start, keep=keep)
    if info.id == "l2_swa":
        spec["swa"] = narrow(cell.swa, Averaging, start=2 * cell.budget // 3 + 1, lr=cell.settings.lr / 2)
    if info.id == "fge":
        recipe["lr"], spec["fge"] = cell.fge.lr_max, cell.fge
    return {"recipe": narrow(cell.settings, Recipe, **recipe), **spec}


def _network(cell: Cell, pretrained: bool) -> Network:
    """In a spec, `weights` is "pretrained", a file in networks/, or None for random ones."""
    weights = cell.settings.weights
    if weights is None and pretrained and cell.settings.arch.startswith(TIMM):
        weights = "pretrained"
    return narrow(cell.settings, Network, weights=None if weights == "random" else weights)


def _labels(params: Params, jobs: list[Job]) -> dict[str, str]:
    """The user's label, else the catalogue's where that is not misleading, else the name."""
    labels = {f"dataset/{name}": own.label or name for name, own in params.own_datasets.items()}
    sources = [dataset.source for dataset in params.datasets.values()]
    for name, dataset in params.datasets.items():
        known = SOURCES[dataset.source].label if sources.count(dataset.source) == 1 else name
        labels[f"dataset/{name}"] = dataset.label or known
    archs = [model.arch for model in params.models.values()]
    for name, model in params.models.items():
        as_named = all((job.network.arch, job.network.args) == (model.arch, {}) for job in jobs if job.model == name)
        stock = model.arch in ARCHITECTURES and archs.count(model.arch) == 1 and as_named
        labels[f"model/{name}"] = model.label or (ARCHITECTURES[model.arch].label if stock else name)
    for family, variants in (("ine", params.ine.variants), ("transfer", params.transfer.variants)):
        labels |= {f"variant/{family}/{name}": variant.label or name for name, variant in variants.items()}
    return labels
