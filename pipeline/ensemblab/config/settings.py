"""The settings that params.yaml and the jobs' specs have in common, and the ranges in which they are tuned."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, WrapValidator, field_validator
from pydantic_core import PydanticCustomError

from ensemblab.config.catalog import TIMM

Share = Annotated[float, Field(gt=0, lt=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0, le=1e6)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
Epochs = Annotated[int, Field(ge=1, le=100_000)]
Pixels = Annotated[int, Field(ge=8, le=4096)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Interpolation = Literal["auto", "bilinear", "bicubic"]
CropShare = Annotated[float, Field(gt=0, le=1)] | Literal["auto"] | None
Precision = Literal["auto", "float32", "bf16", "fp16"]
UNAUGMENTED = {"pad": 0, "flip": False, "vertical_flip": False, "min_area": 1.0, "jitter": 0.0, "cutmix": 0.0}


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class Network(Settings):
    """Which network to build, and the size at which it sees an image.

    Of a `frozen` one only a new head trains, on its stored features. `hidden` are the widths of that head's layers.
    Of any other, the first `frozen_share` of the blocks stay as they are.
    """

    arch: str = "small-cnn"
    args: dict[str, JsonValue] = Field(default_factory=dict)
    weights: str | None = None
    tag: str | None = None
    digest_in_key: bool = False
    resize: Pixels | None = None
    crop: Pixels | None = None
    crop_share: CropShare = None
    interpolation: Interpolation = "bilinear"
    frozen: bool = False
    hidden: Annotated[list[Annotated[int, Field(ge=1, le=65_536)]], Field(max_length=16)] = Field(default_factory=list)
    frozen_share: Rate = 0.0

    @field_validator("arch")
    @classmethod
    def _of_timm(cls, arch: str) -> str:
        return TIMM + arch if arch.startswith("hf-hub:") else arch

    @property
    def is_own(self) -> bool:
        return ":" in self.arch and not self.arch.startswith(TIMM)

    @property
    def backbone(self) -> "Network":
        """What a frozen network's features depend on."""
        return self.model_copy(update={"hidden": []})


class Recipe(Settings):
    """How a network is optimised, and how its batches are augmented."""

    epochs: Epochs = 10
    lr: Positive = 0.1
    momentum: Rate = 0.9
    nesterov: bool = False
    weight_decay: Weight = 5e-4
    batch_size: Annotated[int, Field(ge=2, le=65_536)] = 128
    pad: Annotated[int, Field(ge=0, le=256)] = 4
    flip: bool = True
    optimizer: Literal["sgd", "adamw"] = "sgd"
    schedule: Literal["auto", "plateau", "cosine", "step", "constant"] = "auto"
    warmup: Rate = 0.0
    body_lr: Annotated[float, Field(ge=0, le=1)] = 1.0
    decay_all: bool = True
    clip_norm: Positive | None = None
    label_smoothing: Rate = 0.0
    balanced: bool = False
    min_area: Annotated[float, Field(gt=0, le=1)] = 1.0
    vertical_flip: bool = False
    jitter: Annotated[float, Field(ge=0, le=1)] = 0.0
    mixup: Weight = 0.0
    cutmix: Weight = 0.0
    seed_offset: Seed = 0


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, whole ones if both ends are. `log` spreads them evenly over the magnitudes."""

    low: int | float
    high: int | float
    log: bool = False

    def at(self, share: float) -> float:
        """The value that far from `low` to `high`, to three digits, and never outside them."""
        low, high = self.low, self.high
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        whole = isinstance(low, int) and isinstance(high, int)
        return min(max(round(value) if whole else float(f"{value:.3g}"), low), high)

    def share_of(self, value: float) -> float:
        """The inverse of `at`. A value outside the range lies a quarter beyond its nearer end."""
        if not self.low <= value <= self.high:
            return -0.25 if value < self.low else 1.25
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


Space = Range | list[JsonValue]  # a list is of values to choose from
Point = dict[str, JsonValue]  # a value for each of some settings
ANY_RATE = Range(1e-12, 1e6, log=True)


def _ascending(value: object, validate: Callable[[object], object]) -> object:
    """One message, where the union would give one for each of its branches."""
    refusal = PydanticCustomError("intensity", "should be auto, or two numbers [black, white] with the lower first")
    try:
        valid = validate(value)
    except ValidationError:
        raise refusal from None
    if isinstance(valid, list) and (len(valid) != 2 or valid[0] >= valid[1]):
        raise refusal
    return valid


# How a user's image becomes stored pixels. At their defaults these keys are left out of every file that has them.
_UNLESS_NONE = Field(exclude_if=lambda value: value is None)

Fitting = Literal["crop", "pad", "squash"]
Fit = Annotated[Fitting, Field(exclude_if=lambda fit: fit == "crop")]
# The values of a 16-bit or float image that are stored as 0 and as 255: as asked for, and as settled.
Intensity = Annotated[Literal["auto"] | list[float] | None, WrapValidator(_ascending), _UNLESS_NONE]
Window = Annotated[tuple[float, float] | None, _UNLESS_NONE]
