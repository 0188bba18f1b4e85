"""What a method gives the loop: a model, a loss, a schedule, and its steps at the end of an epoch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ensemblab.models.surgery import fold
from ensemblab.results.record import Row
from ensemblab.training.metrics import scores
from ensemblab.training.workbench import Workbench

T = TypeVar("T")


@dataclass
class Result:
    """`networks` names the weights on the shelf that predict. `arrays` go into the run's logits file."""

    networks: list[str]
    parameters: int
    arrays: dict[str, Tensor] = field(default_factory=dict)
    selected_epoch: int | None = None


class Method(ABC):
    """Whatever must survive a restart goes into `state`, as a module or buffer. Steps count from 0 in each job."""

    def __init__(self, bench: Workbench, model: nn.Module | None = None) -> None:
        self.bench, self.recipe = bench, bench.job.recipe
        self.steps = self.recipe.epochs * bench.steps_per_epoch
        self.model = bench.network if model is None else model
        self.state = nn.ModuleDict({"model": self.model})
        self.steps_done = torch.zeros((), dtype=torch.int64, device=bench.runtime.device)

    def can_be_captured(self) -> bool:
        """A subclass does not inherit the declaration, since it may add Python that a graph would leave out."""
        return bool(vars(type(self)).get("capturable", type(self).__module__.startswith("ensemblab.")))

    @abstractmethod
    def rate(self, step: int) -> float: ...

    def loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The float32 loss, and the (batch, classes) logits. This runs under autocast."""
        logits = self.model(images).float()
        return F.cross_entropy(logits, labels), logits

    def end_step(self) -> None:  # noqa: B027
        """After each update, without gradients. It is part of the step, so count with the tensor `steps_done`."""

    def end_epoch(self, epoch: int) -> None:  # noqa: B027
        """Work that is part of training, and so on its clock."""

    def evaluate(self, epoch: int) -> Row:
        """The epoch's held-out metrics. The clock is stopped, so weights are put on the shelf here too."""
        return scores("heldout", self.bench.heldout_logits(self.model), self.bench.heldout_labels)

    def finish(self) -> Result:
        return self.deliver(self.model)

    def deliver(self, model: nn.Module) -> Result:
        """The result of a method that ends with one network. What is scored is what is saved: its folded form."""
        network = fold(model)
        self.bench.shelf.put("final", network)
        return Result(["final"], count_parameters(network), self.bench.final_logits(network))


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def required(settings: T | None) -> T:
    """The part of a job's spec that its method cannot do without."""
    if settings is None:
        raise ValueError("the job's spec lacks its method's settings")
    return settings
