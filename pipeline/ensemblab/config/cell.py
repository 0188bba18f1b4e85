"""The settings of one data set and model, after overrides and a trial's shrinking."""

from dataclasses import dataclass
from typing import Any, TypeVar

from ensemblab.config.methods import METHODS
from ensemblab.config.params import IneSettings, Model, Params, SteSettings, Swa, TransferSettings
from ensemblab.config.settings import Fge, Settings

S = TypeVar("S", bound=Settings)


def narrow(settings: Settings, to: type[S], **changes: Any) -> S:
    """The part of `settings` that the class `to` has fields for."""
    return to(**{**settings.model_dump(include=set(to.model_fields)), **changes})


def overlay(base: S, top: Settings) -> S:
    """`base`, with those of its keys that the user wrote in `top`."""
    written = top.model_fields_set & set(type(base).model_fields)
    return base.model_copy(update={key: getattr(top, key) for key in written})


@dataclass(frozen=True)
class Cell:
    """A cell of the grid. `budget` is B, the epochs that every single-network method gets."""

    dataset: str
    model: str
    budget: int
    settings: Model
    swa: Swa
    fge: Fge
    ine: IneSettings
    ste: SteSettings
    transfer: TransferSettings

    @property
    def shrunk(self) -> bool:
        return self.budget < self.settings.epochs

    def teacher_epochs(self, alpha: float) -> int:
        """αB to the nearest epoch, leaving teacher and student at least one each."""
        return max(1, min(int(alpha * self.budget + 0.5), self.budget - 1))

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
    settings, swa, fge = params.models[model], params.swa, params.fge
    ine = narrow(params.ine, IneSettings)
    ste = narrow(params.ste, SteSettings)
    transfer = narrow(params.transfer, TransferSettings)
    for override in params.overrides:
        if override.dataset in (None, dataset) and override.model in (None, model):
            settings = overlay(settings, override)
            swa, fge = overlay(swa, override.swa), overlay(fge, override.fge)
            ine, ste = overlay(ine, override.ine), overlay(ste, override.ste)
            transfer = overlay(transfer, override.transfer)
    budget = min(settings.epochs, params.trial.epochs) if params.trial else settings.epochs
    if budget < settings.epochs:
        fge = fge.model_copy(update={"cycle": 2})
    return Cell(dataset, model, budget, settings, swa, fge, ine, ste, transfer)


def wanted_methods(params: Params) -> list[str]:
    """The methods to train or derive: those not skipped, and the teachers that they need."""

    def available(method: str) -> bool:
        teacher = METHODS[method].teacher
        return method not in params.skip and (teacher is None or available(teacher))

    def has_grid(method: str) -> bool:
        grid = getattr(params, METHODS[method].family)
        return bool(grid.datasets and grid.models)

    compared = {method for method, info in METHODS.items() if info.compared and has_grid(method) and available(method)}
    teachers = {METHODS[method].teacher for method in compared}
    return [method for method in METHODS if method in compared or method in teachers]
