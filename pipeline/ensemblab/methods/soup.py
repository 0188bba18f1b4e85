"""Model soups (Wortsman et al., 2022): M fine-tunings of B/M from one start, and the mean of their weights."""

import copy
from bisect import bisect_right
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from ensemblab.config.catalog import Architecture
from ensemblab.config.settings import Range
from ensemblab.config.specs import Job
from ensemblab.errors import UserError
from ensemblab.methods.restarts import Restarts
from ensemblab.runs.folder import Row
from ensemblab.training.method import Delivery, Faults
from ensemblab.training.optimizer import Optimizer


class Soup(Restarts):
    """With v = `variety`, the members' rates span 4⁻ᵛ to 4ᵛ times the recipe's, and every second one has mixup."""

    id = "soup"
    label = "Model soup"
    can_teach = True
    search = {**Restarts.search, "variety": Range(0.0, 1.0)}

    class Settings(Restarts.Settings):
        greedy: bool = False
        variety: Annotated[float, Field(ge=0, le=1)] = 0.5

    @classmethod
    def check(cls, job: Job, settings: Settings, network: Architecture | None, validated: bool) -> Faults:
        if settings.greedy and not validated:
            yield "greedy", f"needs validation images, and datasets.{job.dataset}.validation is 0"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.settings.greedy and self.bench.heldout != "val":
            raise UserError(f"A greedy soup needs validation images, and {self.bench.job.dataset} has none.")
        self.start = copy.deepcopy(self.model)
        self.ends = torch.tensor(self.edges[1:], device=self.bench.runtime.device)

    def rate(self, step: int) -> float:
        place = 2 * (bisect_right(self.edges, step) - 1) / max(len(self.members) - 1, 1) - 1
        return float(super().rate(step) * 4 ** (self.settings.variety * place))

    def loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Up to v/2 of each image is the one before it in the batch."""
        if not self.settings.variety:
            return super().loss(images, labels)
        member = (self.steps_done >= self.ends).sum()
        other = member % 2 * self.settings.variety / 2 * torch.rand((), device=images.device)
        logits = self.model(images.lerp(images.roll(1, 0), other)).float()
        return self.criterion(logits, labels).lerp(self.criterion(logits, labels.roll(1, 0)), other), logits

    def restart(self, member: int, optimizer: Optimizer) -> None:
        self.model.load_state_dict(self.start.state_dict())
        optimizer.reset()

    def mix(self, names: list[str]) -> nn.Module:
        average = AveragedModel(self.model)
        for name in names:
            average.update_parameters(self.predictor([name]))
        self.bench.refresh_batchnorm(average.module, 0)
        return average.module

    def ingredients(self, names: list[str]) -> list[str]:
        """All of them, or by Recipe 1: best first, each is kept unless it lowers the soup's validation accuracy."""
        if not self.settings.greedy:
            return names
        kept, best = list[str](), 0.0
        for name in sorted(names, key=lambda name: -self._accuracy(self.predictor([name]))):
            if (reached := self._accuracy(self.mix([*kept, name]))) >= best:
                kept, best = [*kept, name], reached
        return kept

    def together(self, names: list[str]) -> Row:
        chosen = self.ingredients(names)
        return self.heldout_scores(self.mix(chosen), "average") | {"ingredients": len(chosen)}

    def batchnorm_passes(self) -> int:
        return 1 + len(self.members) if self.settings.greedy else 1

    def finish(self) -> Delivery:
        soup = self.mix(self.ingredients(self.members))
        for name in self.members:
            self.bench.shelf.forget(name)
        return self.deliver(soup)

    def _accuracy(self, model: nn.Module) -> float:
        return self.heldout_scores(model)["heldout_accuracy"]
