"""The schema of params.yaml. docs/parameters.md explains each key, and a test keeps the two in step."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from ensemblab.config.pixels import Fit, Intensity
from ensemblab.config.settings import (
    Distillation,
    Epochs,
    Fge,
    Network,
    Penalty,
    Pixels,
    Positive,
    Precision,
    Rate,
    Recipe,
    Seed,
    Settings,
    Share,
    SteLayers,
    Weight,
)
from ensemblab.config.specs import Score, Trial


class Labelled(Settings):
    label: Annotated[str, Field(min_length=1, max_length=200)] | None = None


class Splitting(Labelled):
    validation: Rate = 0.1
    split_seed: Seed = 0
    size: Pixels | None = None


class Dataset(Splitting):
    source: str


class OwnDataset(Splitting):
    path: Annotated[str, Field(min_length=1, max_length=4096)]
    test: Share = 0.2
    skip_unreadable: bool = False
    fit: Fit = "crop"
    intensity: Intensity = None


class Model(Labelled, Network, Recipe):
    arch: str


class Swa(Settings):
    start: Epochs | Literal["auto"] = "auto"
    lr: Positive = 0.01
    keep_at: list[Share] = Field(default_factory=lambda: [0.6, 0.7, 0.8, 0.9])
    evaluate_every: Epochs = 5


class Grid(Settings):
    datasets: list[str] = Field(default_factory=list)
    models: list[str] = Field(default_factory=list)


class FineTuning(Distillation):
    """INE at a rate of its own; in transfer, null stands for the model's."""

    lr: Positive | None = None


class Variant(Labelled, FineTuning):
    pass


class IneSettings(FineTuning):
    lr: Positive | None = 0.05
    alpha: Share = 0.8


class Ine(Grid, IneSettings):
    variants: dict[str, Variant] = Field(default_factory=dict)


class SteSettings(SteLayers):
    """The last four replace the model's own, since the STE paper has its own protocol."""

    nesterov: bool = True
    weight_decay: Weight = 0.0
    pad: Annotated[int, Field(ge=0, le=256)] = 0
    flip: bool = False


class Ste(Grid, SteSettings):
    pass


class TransferSettings(FineTuning, Penalty):
    alpha: Share = 0.8
    weight_decay: Weight = 1e-4


class Transfer(Grid, TransferSettings):
    variants: dict[str, Variant] = Field(default_factory=dict)


class Override(Network, Recipe):
    """Only the keys that are written apply. Without `dataset` or `model` they apply to all."""

    dataset: str | None = None
    model: str | None = None
    swa: Swa = Swa()
    fge: Fge = Fge()
    ine: IneSettings = IneSettings()
    ste: SteSettings = SteSettings()
    transfer: TransferSettings = TransferSettings()


class Params(Settings):
    title: Annotated[str, Field(min_length=1, max_length=200)] = "ensemblab study"
    seeds: Annotated[list[Seed], Field(min_length=1)]
    trial: Trial | None = None
    skip: list[str] = Field(default_factory=list)
    precision: Precision = "auto"
    deterministic: bool = False
    score: Score = "accuracy"
    datasets: dict[str, Dataset] = Field(default_factory=dict)
    own_datasets: dict[str, OwnDataset] = Field(default_factory=dict)
    models: dict[str, Model]
    swa: Swa = Swa()
    fge: Fge = Fge()
    ine: Ine = Ine()
    ste: Ste = Ste()
    transfer: Transfer = Transfer()
    overrides: Annotated[list[Override], Field(max_length=1000)] = Field(default_factory=list)

    @field_validator("trial", mode="before")
    @classmethod
    def _switch(cls, value: object) -> object:
        return (Trial() if value else None) if isinstance(value, bool) else value
