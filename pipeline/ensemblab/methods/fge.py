"""Fast geometric ensembling (Garipov et al., 2018): p = the mean of the probabilities of one network a cycle."""

import copy
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from ensemblab.config.settings import Positive, Range, Recipe
from ensemblab.config.specs import Job
from ensemblab.models.members import Members
from ensemblab.runs.folder import Row
from ensemblab.training.method import Delivery, Faults, Method
from ensemblab.training.metrics import accuracy, scores
from ensemblab.training.optimizer import triangle


class Fge(Method):
    """The rate goes from the recipe's down to `lr_min`, by default a twentieth of it, and back."""

    id = "fge"
    label = "FGE"
    starts_from = "plain"
    search = {"lr_min_factor": Range(0.1, 10.0, log=True)}
    rate_settings = ("lr_min",)

    class Settings(Method.Settings):
        cycle: Annotated[int, Field(ge=2, le=100_000, multiple_of=2)] = 2
        lr_min: Positive | None = None
        lr_min_factor: Positive = 1.0  # so that one range suits any recipe

    @classmethod
    def check(cls, job: Job, settings: Settings, *_: object) -> Faults:
        if (epochs := job.recipe.epochs) < settings.cycle // 2:
            yield "cycle", f"{job.model} on {job.dataset} has {epochs} epochs after its teacher, less than half a cycle"

    @classmethod
    def inert(cls, settings: Settings, recipe: Recipe) -> set[str]:
        return {"schedule", "warmup"}

    def __post_init__(self) -> None:
        cycle = self.settings.cycle
        # A member is taken at the lowest rate, which an even cycle reaches at the end of an epoch.
        self.members = {epoch: f"epoch{epoch}" for epoch in self.bench.job.epochs[cycle // 2 - 1 :: cycle]}
        self.votes: Tensor = torch.zeros(len(self.bench.heldout_labels), self.classes, device=self.bench.runtime.device)
        self.state.register_buffer("votes", self.votes)

    def rate(self, step: int) -> float:
        cycles = step / (self.settings.cycle * self.bench.steps_per_epoch)
        low = (self.settings.lr_min or self.recipe.lr / 20) * self.settings.lr_min_factor
        return triangle(cycles, self.recipe.lr, low)

    def evaluate(self, epoch: int) -> Row:
        logits, labels = self.bench.heldout_logits(self.model), self.bench.heldout_labels
        row = scores("heldout", logits, labels)
        if epoch in self.members:
            self.bench.shelf.put(self.members[epoch], self.model)
            self.votes += logits.softmax(-1)
            row["ensemble_accuracy"] = accuracy(self.votes, labels)
        return row

    def finish(self) -> Delivery:
        return self.score(list(self.members.values()))

    def predictor(self, names: list[str]) -> nn.Module:
        return Members(self.bench.shelf.load(name, copy.deepcopy(self.model)) for name in names)  # even of one
