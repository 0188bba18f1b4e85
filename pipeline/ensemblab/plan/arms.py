"""An arm: a method with its settings and recipe, on one data set and model. Every section resolves to these."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import getitem
from typing import Any, TypeVar

from ensemblab.config.catalog import TIMM, MethodInfo
from ensemblab.config.numerics import register
from ensemblab.config.settings import Network, Recipe, Settings
from ensemblab.config.specs import PROBE, Job, Teacher, whole_model
from ensemblab.models.backbones import with_tag
from ensemblab.plan import params as schema
from ensemblab.training.method import Method

S = TypeVar("S", bound=Settings)


def narrow(settings: Settings, to: type[S], **changes: Any) -> S:
    """The part of `settings` that the class `to` has fields for."""
    return to(**{**settings.model_dump(include=set(to.model_fields)), **changes})


def overlay(base: S, top: Settings) -> S:
    """`base`, with those of its keys that the user wrote in `top`."""
    written = top.model_fields_set & set(type(base).model_fields)
    update = {key: getattr(top, key) for key in written}
    return base.model_copy(update=update | ({"rates": base.rates | top.rates} if "rates" in written else {}))  # type: ignore[attr-defined]


def teacher_epochs(alpha: float, budget: int) -> int:
    """αB to the nearest epoch, leaving teacher and student at least one each."""
    return max(1, min(int(alpha * budget + 0.5), budget - 1))


@dataclass(frozen=True)
class Cell:
    """A cell of the grid. `budget` is B, the epochs that every single-network method gets."""

    dataset: str
    model: str
    budget: int
    settings: schema.Model
    swa: schema.SwaSection
    fge: schema.FgeSection
    ine: schema.IneSettings
    ste: schema.SteSettings
    transfer: schema.TransferSettings
    overrides: dict[int, schema.Override]  # those that apply, by their place in the list

    @property
    def shrunk(self) -> bool:
        return self.budget < self.settings.epochs

    def teacher_epochs(self, alpha: float) -> int:
        return teacher_epochs(alpha, self.budget)

    def written_at(self, *path: str) -> str:
        """The key of params.yaml whose value holds here: of a section, or with one part, of the model."""
        for index, override in reversed(self.overrides.items()):
            with suppress(KeyError):
                reduce(getitem, path, override.model_dump(exclude_unset=True))
                return ".".join(["overrides", str(index), *path])
        return ".".join(path if len(path) > 1 else ["models", whole_model(self.model), *path])

    @property
    def swa_start(self) -> int:
        needed = self.teacher_epochs(self.ine.alpha)
        if self.swa.start == "auto":
            return min(self.budget // 2 + 1, needed)
        if self.shrunk:
            return min((self.swa.start - 1) * self.budget // self.settings.epochs + 1, needed)
        return self.swa.start


def resolve(params: schema.Params, dataset: str, model: str) -> Cell:
    """Later overrides win over earlier ones."""
    settings, swa, fge = params.models[whole_model(model)], params.swa, params.fge
    ine = narrow(params.ine, schema.IneSettings)
    ste = narrow(params.ste, schema.SteSettings)
    transfer = narrow(params.transfer, schema.TransferSettings)
    overrides = {
        index: override
        for index, override in enumerate(params.overrides)
        if override.dataset in (None, dataset) and override.model in (None, whole_model(model))
    }
    for override in overrides.values():
        settings = overlay(settings, override)
        swa, fge = overlay(swa, override.swa), overlay(fge, override.fge)
        ine, ste = overlay(ine, override.ine), overlay(ste, override.ste)
        transfer = overlay(transfer, override.transfer)
    budget = params.trial.cap(settings.epochs) if params.trial else settings.epochs
    if budget < settings.epochs:
        fge = fge.model_copy(update={"cycle": 2})
    return Cell(dataset, model, budget, settings, swa, fge, ine, ste, transfer, overrides)


@dataclass(frozen=True, kw_only=True)
class ArmPlan:
    """`identity` has the job's `method`, and its `variant` or `arm`. `teacher.run` lacks its seed.

    For messages, `where` is the key under which its settings are written, and `rate_key` that of its rate.
    `faults` are about its budget. A teacher is `tuned_as` the arm whose shorter run it is.
    `pinned` settings define the arm, and are not tuned. It may use only the first `seeds`.
    """

    info: MethodInfo
    identity: dict[str, Any]
    method: type[Method]
    settings: Settings
    cell: Cell
    recipe: Recipe
    teacher: Teacher | None = None
    teachers: tuple[str, ...] = ()
    seeds: int | None = None
    where: str
    rate_key: str
    tuned_as: str | None = None
    pinned: frozenset[str] = frozenset()
    faults: list[str] = field(default_factory=list)

    @cached_property
    def folder(self) -> str:
        return self.job(0).folder

    def key(self, setting: str) -> str:
        return f"{self.where}.{setting}" if setting else self.where

    def job(self, seed: int, **more: Any) -> Job:
        teacher = self.teacher and self.teacher.model_copy(update={"run": f"{self.teacher.run}/seed{seed}"})
        code = str(self.info.code)
        # A setting that no release has had is left out at its default, so that adding one changes no key.
        settings, released = self.settings.model_dump(mode="json"), register()["defaults"].get(code)
        chosen = self.settings.model_dump(exclude_defaults=True)
        return Job(
            **self.identity,
            code=code,
            dataset=self.cell.dataset,
            model=self.cell.model,
            seed=seed,
            network=self.network,
            recipe=self.recipe,
            teacher=teacher,
            teachers=list(self.teachers),
            settings={k: v for k, v in settings.items() if released is None or k in released or k in chosen},
            **more,
        )

    @cached_property
    def network(self) -> Network:
        """In a spec, `weights` is "pretrained", a file in networks/, or None, and what has no effect is left out."""
        model, timm = self.cell.settings, self.cell.settings.arch.startswith(TIMM)
        needs_weights = self.info.family == "transfer" or model.frozen or model.frozen_share
        published = model.weights is None and needs_weights and timm
        weights = "pretrained" if published else None if model.weights == "random" else model.weights
        backbone = timm and weights
        return narrow(
            model,
            Network,
            arch=with_tag(model.arch, model.tag) if backbone and model.tag else model.arch,
            tag=None,
            hidden=[] if self.info.code == PROBE else model.hidden,
            weights=weights,
            digest_in_key=model.digest_in_key and weights == "pretrained",
            crop_share=model.crop_share
            if model.crop and not model.resize and (backbone or model.crop_share != "auto")
            else None,
            interpolation=model.interpolation if backbone or model.interpolation != "auto" else "bilinear",
        )


def too_short(budget: int, key: str) -> list[str]:
    return [f"{key}: a teacher and its student need at least 2 epochs between them"] * (budget < 2)
