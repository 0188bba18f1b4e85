"""The settings of one data set and model, after overrides and a trial's shrinking."""

from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any, TypeVar

from ensemblab.config.folds import whole_model
from ensemblab.config.settings import Settings
from ensemblab.plan.params import (
    FgeSection,
    IneSettings,
    Model,
    Override,
    Params,
    SteSettings,
    SwaSection,
    TransferSettings,
)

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
    settings: Model
    swa: SwaSection
    fge: FgeSection
    ine: IneSettings
    ste: SteSettings
    transfer: TransferSettings
    overrides: dict[int, Override]  # those that apply, by their place in the list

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


def resolve(params: Params, dataset: str, model: str) -> Cell:
    """Later overrides win over earlier ones."""
    settings, swa, fge = params.models[whole_model(model)], params.swa, params.fge
    ine = narrow(params.ine, IneSettings)
    ste = narrow(params.ste, SteSettings)
    transfer = narrow(params.transfer, TransferSettings)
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
