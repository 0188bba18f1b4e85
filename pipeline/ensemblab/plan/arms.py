"""An arm: a method with its settings and recipe, on one data set and model. Every section resolves to these."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ensemblab.config.catalog import TIMM
from ensemblab.config.methods import MethodInfo
from ensemblab.config.numerics import register
from ensemblab.config.settings import Network, Recipe, Settings
from ensemblab.config.specs import PROBE, Job, Teacher
from ensemblab.models.backbones import with_tag
from ensemblab.plan.cell import Cell, narrow
from ensemblab.training.method import Method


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
