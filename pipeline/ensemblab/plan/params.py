"""The schema of params.yaml. docs/parameters.md explains each key, and a test keeps the two in step."""

import math
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, PlainValidator, field_validator
from pydantic_core import PydanticCustomError

from ensemblab.config.sections import Budget, Decision, Evaluate
from ensemblab.config.settings import (
    CropShare,
    Epochs,
    Fitting,
    Intensity,
    Interpolation,
    Network,
    Pixels,
    Point,
    Positive,
    Precision,
    Range,
    Rate,
    Recipe,
    Seed,
    Settings,
    Share,
    Space,
    Weight,
)
from ensemblab.config.specs import Score, Trial
from ensemblab.methods import fge, ine, ste, transfer


class Labelled(Settings):
    label: Annotated[str, Field(min_length=1, max_length=200)] | None = None


class Splitting(Labelled):
    validation: Rate = 0.1
    train_images: Annotated[int, Field(ge=16)] | None = None
    split_seed: Seed = 0
    size: Pixels | None = None
    unfamiliar: list[str | int] = Field(default_factory=list)


class Dataset(Splitting):
    source: str
    test_curves: bool = False
    label_noise: Rate = 0.0


class OwnDataset(Splitting):
    path: Annotated[str, Field(min_length=1, max_length=4096)]
    test: Share = 0.2
    skip_unreadable: bool = False
    fit: Fitting = "pad"
    intensity: Intensity = None


class Model(Labelled, Network, Recipe):
    arch: str
    digest_in_key: bool = True
    crop_share: CropShare = "auto"
    interpolation: Interpolation = "auto"


class SwaSection(Settings):
    start: Epochs | Literal["auto"] = "auto"
    lr: Positive = 0.01
    keep_at: list[Share] = Field(default_factory=lambda: [0.6, 0.7, 0.8, 0.9])
    evaluate_every: Epochs = 5


class FgeSection(fge.Fge.Settings):
    lr_max: Positive = 1e-2
    lr_min: Positive = 5e-4


class Rates(Settings):
    """A rate of its own for any of a section's methods."""

    rates: dict[str, Positive] = Field(default_factory=dict)


class Grid(Settings):
    datasets: list[str] = Field(default_factory=list)
    models: list[str] = Field(default_factory=list)


class FineTuning(ine.Ine.Settings):
    """INE at a rate of its own; in transfer, null stands for the model's."""

    lr: Positive | None = None


class Variant(Labelled, FineTuning):
    pass


class IneSettings(Rates, FineTuning):
    lr: Positive | None = 0.05
    alpha: Share = 0.8


class IneSection(Grid, IneSettings):
    variants: dict[str, Variant] = Field(default_factory=dict)


class SteSettings(Rates, ste.Ste.Settings):
    """The last four replace the model's own, since the STE paper has its own protocol."""

    nesterov: bool = True
    weight_decay: Weight = 0.0
    pad: Annotated[int, Field(ge=0, le=256)] = 0
    flip: bool = False


class SteSection(Grid, SteSettings):
    pass


class TransferSettings(Rates, FineTuning, transfer.L2Sp.Settings):
    alpha: Share = 0.8
    weight_decay: Weight = 1e-4


class TransferSection(Grid, TransferSettings):
    variants: dict[str, Variant] = Field(default_factory=dict)


class ArmEntry(Labelled, Recipe):
    """Only the keys that are written apply. Any other key is a setting of its method, which checks it."""

    model_config = ConfigDict(extra="allow")

    method: str | None = None
    models: Annotated[list[str], Field(min_length=1)] | None = None
    seeds: Annotated[int, Field(ge=1)] | None = None


class StudentEntry(ArmEntry):
    name: str
    teacher: str | Annotated[list[str], Field(min_length=1, max_length=64)] | None = None
    alpha: Share = 0.8


class Compare(Grid):
    joins: Literal["ine", "transfer"] | None = None
    arms: dict[str, ArmEntry] = Field(default_factory=dict)
    students: list[StudentEntry] = Field(default_factory=list)

    @field_validator("arms", mode="before")
    @classmethod
    def _bare(cls, arms: object) -> object:
        """`plain:` with nothing after it is `plain: {}`."""
        return {name: {} if arm is None else arm for name, arm in arms.items()} if isinstance(arms, dict) else arms


class Override(Network, Recipe):
    """Only the keys that are written apply. Without `dataset` or `model` they apply to all."""

    dataset: str | None = None
    model: str | None = None
    swa: SwaSection = SwaSection()
    fge: FgeSection = FgeSection()
    ine: IneSettings = IneSettings()
    ste: SteSettings = SteSettings()
    transfer: TransferSettings = TransferSettings()


def _space(written: object) -> Space | None:
    """None for `pinned`."""
    if written == "pinned" or (isinstance(written, list) and written):
        return written if isinstance(written, list) else None
    ends = written if isinstance(written, dict) else {}
    numbers = all(type(ends.get(end)) in (int, float) and math.isfinite(ends[end]) for end in ("low", "high"))
    if not numbers or ends.keys() - {"low", "high", "log"} or not isinstance(ends.get("log", False), bool):
        raise PydanticCustomError("range", "should be {low: A, high: B, log: true}, a list of values, or `pinned`")
    if ends["low"] >= ends["high"] or (ends.get("log") and ends["low"] <= 0):
        raise PydanticCustomError("range", "`low` should be below `high`, and with `log` above 0")
    return Range(**ends)


class Tuning(Settings):
    """`ranges` has, for an arm, a method or `all`, what to search in place of a setting's own range.

    `points` has, for an arm's folder, the trials that follow its first.
    """

    trials: Annotated[int, Field(ge=0, le=256)] = 0
    share: Annotated[float, Field(gt=0, le=1)] = 1.0
    ranges: dict[str, dict[str, Annotated[Space | None, PlainValidator(_space)]]] = Field(default_factory=dict)
    points: dict[str, list[Point]] = Field(default_factory=dict)


class Params(Settings):
    title: Annotated[str, Field(min_length=1, max_length=200)] = "ensemblab study"
    seeds: Annotated[list[Seed], Field(min_length=1)]
    folds: Annotated[int, Field(ge=2, le=20)] | None = None
    trial: Trial | None = None
    skip: list[str] = Field(default_factory=list)
    precision: Precision = "auto"
    deterministic: bool = False
    score: Score = "accuracy"
    margin: Annotated[float, Field(gt=0, le=100)] = 1.0
    second_look: bool = False
    datasets: dict[str, Dataset] = Field(default_factory=dict)
    own_datasets: dict[str, OwnDataset] = Field(default_factory=dict)
    models: dict[str, Model]
    swa: SwaSection = SwaSection()
    fge: FgeSection = FgeSection()
    ine: IneSection = IneSection()
    ste: SteSection = SteSection()
    transfer: TransferSection = TransferSection()
    compare: Compare = Compare()
    evaluate: Evaluate = Evaluate()
    tuning: Tuning = Tuning()
    budget: Budget | None = None
    decision: Decision | None = None
    overrides: Annotated[list[Override], Field(max_length=1000)] = Field(default_factory=list)

    @field_validator("trial", mode="before")
    @classmethod
    def _switch(cls, value: object) -> object:
        return (Trial() if value else None) if isinstance(value, bool) else value
