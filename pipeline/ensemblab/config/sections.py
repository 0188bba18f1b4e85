"""The sections of params.yaml that the plan keeps as they are written: `budget`, `decision` and `evaluate`."""

import math
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, model_validator
from pydantic_core import PydanticCustomError

from ensemblab.config.settings import Network, Positive, Settings, Share, Weight
from ensemblab.errors import UserError

CORRUPTIONS = ("gaussian", "impulse", "defocus", "motion", "brightness", "fog", "contrast", "pixelate")
SEVERITIES = (1, 2, 3, 4, 5)
ENOUGH = 4_000  # corrupted images at each severity


class Speed(Settings):
    """One worker's seconds: to build a network, and for each image to predict, to take a step, and to fit a probe."""

    start: Weight = 0.0
    predict: Positive
    train: Positive
    probe: Weight = 0.0


class Budget(Settings):
    """It decides which jobs of the models in `seconds` are trained. `overhead` seconds go to all but training.
    Whatever the `planned` hours buy is also bought by any more.

    `workers` jobs run at once, and fewer may `share_cores`. Scouting sees `sample` training images.
    """

    hours: Positive
    planned: Positive | None = None
    overhead: Weight = 0.0
    workers: Annotated[int, Field(ge=1, le=4096)] = 1
    share_cores: bool = True
    sample: Annotated[int, Field(ge=16)] = 1000
    seconds: Annotated[dict[str, Speed], Field(min_length=1)]


def first_arm(network: Network) -> str:
    """The arm whose run the hours buy first, for a model with this network."""
    return "probe" if network.frozen else "finetune"


class Decision(Settings):
    """The share of one class to find, or how often a set of labels must hold the true one."""

    recall: Annotated[dict[str | int, Share], Field(max_length=1)] = Field(default_factory=dict)
    coverage: Share | None = None
    calibration: Annotated[float, Field(gt=0, le=0.5)] = 0.15

    @model_validator(mode="after")
    def _one_aim(self) -> Self:
        if bool(self.recall) == bool(self.coverage):
            raise PydanticCustomError("decision", "takes either `recall`, such as {defective: 0.95}, or `coverage`")
        return self

    @property
    def label(self) -> str | None:
        return next(map(str, self.recall), None)

    @property
    def target(self) -> float:
        return self.coverage or next(iter(self.recall.values()))

    def about(self, classes: list[str], labels: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which calibration images the target is about. Refuses a class that is unknown, or too few of them."""
        if self.label not in (None, *classes):
            known = ", ".join(classes[:20])
            raise UserError(f"decision.recall: there is no class `{self.label}`. The classes are: {known}.")
        about = np.ones(len(labels), bool) if self.label is None else labels == classes.index(self.label)
        if about.sum() < (needed := math.ceil(round(self.target / (1 - self.target), 9))):
            whose = f" of `{self.label}`" * bool(self.label)
            raise UserError(
                f"decision: {self.target:g} needs at least {needed} calibration images{whose}, "
                f"and there are {about.sum()}. Ask for less, or add images. They are half of any validation split "
                "of your own, or else the share of the training images in decision.calibration."
            )
        return about


class Rule(BaseModel, frozen=True):
    """With a `label`, answer that class wherever its log-probability reaches `threshold`, and else the likeliest.

    Without one, answer with the likeliest class and every other that reaches it. It was set on `images` images.
    """

    label: str | None
    target: float
    threshold: float
    images: int


class Evaluate(Settings):
    shift: bool = False
    corruptions: Annotated[int, Field(ge=1, le=len(CORRUPTIONS))] | Literal["auto"] = "auto"
    shifted: list[str] = Field(default_factory=list)
    ood: list[str] = Field(default_factory=list)

    def copies(self, images: int) -> int:
        """How many of the corruptions each test image gets at each severity.

        For one cost, more images say more than more corruptions of the same ones, so no image is left out.
        """
        return min(max(1, ENOUGH // images), len(CORRUPTIONS)) if self.corruptions == "auto" else self.corruptions
