"""Stochastic weight averaging (Izmailov et al., 2018): w = the mean of the weights over epochs start..B."""

import math
from typing import Literal

from pydantic import Field
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ensemblab.config.settings import Epochs, Positive, Range
from ensemblab.config.specs import Job
from ensemblab.runs.folder import Row
from ensemblab.training.method import Delivery, Faults, Method
from ensemblab.training.optimizer import Optimizer


class Swa(Method):
    """By default it averages from after half the budget, at half the rate. The average is saved at each of `keep`.

    It takes the weights at each epoch's end, and within epochs too where it needs that to reach `points`.
    """

    id = "swa"
    label = "SWA"
    search = {"swa_lr_factor": Range(0.1, 2.0, log=True)}
    rate_settings = ("swa_lr",)

    class Settings(Method.Settings):
        start: Epochs | Literal["auto"] = "auto"
        swa_lr: Positive | None = None
        swa_lr_factor: Positive = 1.0  # so that one range suits any recipe
        points: Epochs = 30
        keep: list[int] = Field(default_factory=list)
        evaluate_every: Epochs = 5

    @classmethod
    def check(cls, job: Job, settings: Settings, *_: object) -> Faults:
        if settings.start != "auto" and settings.start > job.epochs[-1]:
            yield "start", f"epoch {settings.start} is after the last of {job.model} on {job.dataset}, {job.epochs[-1]}"

    def __post_init__(self) -> None:
        epochs, start = self.bench.job.epochs, self.settings.start
        self.start: int = epochs[len(epochs) // 2] if start == "auto" else start
        self.swa_lr: float = (self.settings.swa_lr or self.recipe.lr / 2) * self.settings.swa_lr_factor
        self.state["average"] = self.average = AveragedModel(self.model)
        length = self.bench.steps_per_epoch
        self.steps_before = (self.start - epochs.start) * length
        starts = range(max(self.steps_before, 0), self.steps, length)
        each = min(math.ceil(self.settings.points / max(len(starts), 1)), length)
        self.collected = {first + length * k // each for first in starts for k in range(1, each + 1)}
        self.has_batchnorm = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in self.model.modules())

    def rate(self, step: int) -> float:
        return self.schedule(step, self.steps_before, self.swa_lr) if step < self.steps_before else self.swa_lr

    def between_steps(self, done: int, optimizer: Optimizer) -> None:
        if done in self.collected:
            self.average.update_parameters(self.model)

    def evaluate(self, epoch: int) -> Row:
        row, kept = super().evaluate(epoch), epoch in self.settings.keep
        # With BatchNorm, each look at the average costs a pass over the training set.
        looked_at = not self.has_batchnorm or (epoch - self.start) % self.settings.evaluate_every == 0
        if epoch >= self.start and (looked_at or kept or epoch == self.bench.job.epochs[-1]):
            self.bench.refresh_batchnorm(self.average.module, epoch)
            row |= self.heldout_scores(self.average.module, "average")
        if kept:
            self.bench.shelf.put(f"epoch{epoch}", self.average.module)
        return row

    def batchnorm_passes(self) -> int:
        return 1

    def finish(self) -> Delivery:
        return self.deliver(self.average.module)
