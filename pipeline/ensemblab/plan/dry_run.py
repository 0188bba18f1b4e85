"""Build each network that is not built in, to learn what its methods must keep and to refuse what cannot train."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ensemblab.config.catalog import ARCHITECTURES, HUB, SOURCES, TIMM
from ensemblab.config.own_networks import BY_ARCH, PINS, read_pins
from ensemblab.config.settings import Network
from ensemblab.config.specs import DataSpec, Job, Plan, fold_of, whole_model
from ensemblab.errors import UserError, warn
from ensemblab.files import write_if_changed
from ensemblab.methods import batch_ensemble, ine, method_class, mimo, ste
from ensemblab.models.build import build_network
from ensemblab.models.dry_run import dry_run_network
from ensemblab.models.weights import pin_published
from ensemblab.sources.own import PHOTO_SIZE, survey
from ensemblab.study import Study
from ensemblab.training.method import Method

Shape = tuple[int, int, tuple[int, int]]  # classes, channels, and the size that the network sees


def dry_run_networks(plan: Plan, study: Study) -> None:
    """The catalogue's facts settle the built-in ones, and `init` has run those that it timed.

    A user's own `build` may need data, so its job tries it.
    """
    timed = plan.budget.seconds if plan.budget else {}
    groups: dict[tuple[str, str, str | None], list[Job]] = {}
    for job in plan.jobs:
        known = (job.network.arch in ARCHITECTURES and not job.network.frozen) or whole_model(job.model) in timed
        if job.seed == plan.seeds[0] and fold_of(job.model) in (None, 1) and not known:
            groups.setdefault((job.dataset, whole_model(job.model), repr(job.network)), []).append(job)
    for (dataset, model, _), jobs in groups.items():
        shape = _shape(jobs[0].network, next(spec for spec in plan.datasets if spec.name == dataset), study)
        kinds = [(method_class(job, study.root), job) for job in jobs]
        built_in = {
            (kind.build, str((job.settings, job.keeps, job.recipe.body_lr))): kind.surgery(job.as_trained, shape[0])
            for kind, job in kinds
            if kind.build.__module__.startswith("ensemblab.methods.")
        }
        try:
            dry_run_network(jobs[0].network, *shape, study.networks, *built_in.values())
        except UserError as error:
            raise UserError(f"models.{model}, on {dataset}: {error}") from error


def pin_weights(plan: Plan, study: Study) -> bool:
    """Download and record the published weights that the study has not recorded yet. Returns whether it had any."""
    known = read_pins(study.networks)
    new: dict[str, Any] = {}
    for network in {job.network.model_dump_json(): job.network for job in plan.jobs}.values():
        if (network.weights == "pretrained" or network.arch.startswith(HUB)) and network.arch not in known | new:
            try:
                new[network.arch] = pin_published(network.arch)
            except UserError as error:
                if network.digest_in_key or network.arch.startswith(HUB):
                    raise
                warn(str(error))  # its finished runs need no weights
    if new:
        write_if_changed(study.networks / PINS, BY_ARCH.dump_json(known | new, indent=1, exclude_defaults=True) + b"\n")
    return bool(new)


def keeper(data: dict[str, DataSpec], study: Study) -> Callable[[Job, type[Method]], list[str]]:
    """Finds a job's `keeps`. That has only what changes its method's work, since it is part of the key."""
    seen: dict[str, tuple[bool, bool]] = {}

    def keeps(job: Job, method: type[Method]) -> list[str]:
        job = job.as_trained
        dense, given = issubclass(method, ste.Dense), bool(job.network.weights or job.teacher)
        redraws, splits = issubclass(method, batch_ensemble.BatchEnsemble | mimo.Mimo), issubclass(method, ine.Ine)
        own = job.network.is_own and not job.network.frozen
        if (key := job.dataset + repr(job.network)) not in seen and own and (dense or redraws or splits):
            with suppress(Exception):  # the dry run says what is wrong with the network
                seen[key] = _as_built(job.network, _shape(job.network, data[job.dataset], study), study.networks)
        trained, frozen = seen.get(key, (False, False))
        trained = (trained or given) if dense else trained and redraws and not given
        frozen = (frozen or job.recipe.body_lr < 1 or job.network.frozen_share > 0) if dense else frozen and splits
        return ["trained"] * trained + ["frozen"] * frozen

    return keeps


def _as_built(network: Network, shape: Shape, folder: Path) -> tuple[bool, bool]:
    """Whether a user's function gives trained weights, which no seed changes, and whether it freezes any."""
    with torch.random.fork_rng([]):
        one, other = (build_network(network.model_copy(update={"weights": None}), *shape, folder) for _ in range(2))
    layers = [(a, other.get_submodule(name)) for name, a in one.named_modules() if isinstance(a, nn.Linear | nn.Conv2d)]
    trained = any(torch.equal(a.weight, b.get_parameter("weight")) and len(a.weight.unique()) > 2 for a, b in layers)
    return trained, not all(parameter.requires_grad for parameter in one.parameters())


def _shape(network: Network, data: DataSpec, study: Study) -> Shape:
    (height, width, channels), classes, _ = outline(study, data)
    side, colour = network.crop or network.resize, network.weights and network.arch.startswith(TIMM)
    return classes, 3 if colour else channels, (side or height, side or width)


def outline(study: Study, spec: DataSpec) -> tuple[tuple[int, int, int], int, int]:
    """A data set's stored shape, classes, and images before any are held out, without preparing it."""
    if spec.source:
        source = SOURCES[spec.source]
        side = spec.size or source.size
        return (side, side, source.channels), source.classes, source.train_images
    found = survey(study.root / str(spec.path))
    height, width = found.sides if found.kind == "npz" else (PHOTO_SIZE, PHOTO_SIZE)
    return (spec.size or height, spec.size or width, found.channels), found.classes, found.train_images
