"""The groups of settings that params.yaml and the jobs' specs have in common."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

Share = Annotated[float, Field(gt=0, lt=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0, le=1e6)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
Epochs = Annotated[int, Field(ge=1, le=100_000)]
Pixels = Annotated[int, Field(ge=8, le=4096)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Precision = Literal["auto", "float32", "bf16"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class Network(Settings):
    """Which network to build, and the size at which it sees an image."""

    arch: str = "small-cnn"
    args: dict[str, JsonValue] = Field(default_factory=dict)
    weights: str | None = None
    resize: Pixels | None = None
    crop: Pixels | None = None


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


class Distillation(Settings):
    """INE's heads, and the loss that ties them to the teacher."""

    heads: Annotated[int, Field(ge=1, le=4096)] = 2
    split: bool = True
    head_init: Literal["random", "teacher"] = "random"
    objective: Literal["l2", "kl", "none"] = "l2"
    noise: Weight = 0.01
    strength: Weight = 1.0
    reduction: Literal["mean", "sum"] = "mean"
    temperature: Positive = 10.0
    mix: Annotated[float, Field(ge=0, le=1)] = 0.5
    scale: Positive = 1.0


class Fge(Settings):
    cycle: Annotated[int, Field(ge=2, le=100_000, multiple_of=2)] = 2
    lr_max: Positive = 1e-2
    lr_min: Positive = 5e-4


class SteLayers(Settings):
    """What the four arms of the STE comparison share, beside their recipe."""

    members: Annotated[int, Field(ge=1, le=256)] = 8
    p: Rate = 0.5
    dropout: Rate = 0.5
    decay: Weight = 3e-4
    restore_best: bool = True


class Penalty(Settings):
    """The two coefficients of L²-SP."""

    sp_body: Weight = 0.01
    sp_head: Weight = 0.01
