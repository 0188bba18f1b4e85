"""Model soups (Wortsman et al., 2022): M fine-tunings of B/M from one start, and the mean of their weights."""

import copy
from collections.abc import Iterator

from torch import nn
from torch.optim.swa_utils import AveragedModel

from ensemblab.config.catalog import Architecture
from ensemblab.config.specs import Job
from ensemblab.errors import UserError
from ensemblab.methods.stretches import Stretches
from ensemblab.runs.record import Row
from ensemblab.training.context import JobContext
from ensemblab.training.method import Delivery, Fault
from ensemblab.training.metrics import accuracy, scores
from ensemblab.training.optimizer import Optimizer


class Soup(Stretches):
    id = "soup"
    label = "Model soup"
    can_teach = True

    class Settings(Stretches.Settings):
        greedy: bool = False

    @classmethod
    def check(cls, job: Job, settings: Settings, network: Architecture | None, validated: bool) -> Iterator[Fault]:
        if settings.greedy and not validated:
            yield "greedy", f"needs validation images, and datasets.{job.dataset}.validation is 0"

    def __init__(self, bench: JobContext) -> None:
        super().__init__(bench)
        if self.settings.greedy and bench.heldout != "val":
            raise UserError(f"A greedy soup needs validation images, and {bench.job.dataset} has none.")
        self.start = copy.deepcopy(self.model)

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
        logits = self.bench.heldout_logits(self.mix(chosen))
        return scores("average", logits, self.bench.heldout_labels) | {"ingredients": len(chosen)}

    def batchnorm_passes(self) -> int:
        return 1 + len(self.members) if self.settings.greedy else 1

    def finish(self) -> Delivery:
        soup = self.mix(self.ingredients(self.members))
        for name in self.members:
            self.bench.shelf.forget(name)
        return self.deliver(soup)

    def _accuracy(self, model: nn.Module) -> float:
        return accuracy(self.bench.heldout_logits(model), self.bench.heldout_labels)
