"""The `budget` section of params.yaml: the hours, and the speeds of the machine that `init` timed."""

from typing import Annotated

from pydantic import Field

from ensemblab.config.settings import Network, Positive, Settings, Weight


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
