"""The `decision` section of params.yaml, and the rule that it leads to."""

import math
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, model_validator
from pydantic_core import PydanticCustomError

from ensemblab.config.settings import Settings, Share
from ensemblab.errors import UserError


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
            raise UserError(
                f"decision.recall: there is no class `{self.label}`. The classes are: {', '.join(classes[:20])}."
            )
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
