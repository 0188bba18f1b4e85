"""MIMO (Havasi et al., 2021): one network takes M images side by side, and each of M heads classifies its own."""

import copy
import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from ensemblab.config.settings import Range
from ensemblab.config.specs import Job
from ensemblab.models.members import Reduction, joint_loss
from ensemblab.models.surgery import output_layers
from ensemblab.training.method import Count, Faults, Method


class Slots(nn.Module):
    """Images to (members, batch, classes) logits, with each image in all the slots of its row."""

    def __init__(self, network: nn.Module, members: int) -> None:
        super().__init__()
        self.network, self.members = network, members

    def side_by_side(self, slots: list[Tensor]) -> Tensor:
        logits: Tensor = self.network(torch.cat(slots, dim=1))
        return torch.unflatten(logits, 1, (self.members, -1)).transpose(0, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.side_by_side([images] * self.members)


class Mimo(Method):
    """The slots hold one batch in M orders, so a step has plain training's images. `rho` is ρ of Section 3.5."""

    id = "mimo"
    label = "MIMO"
    can_teach = False
    search = {"members": [2, 3, 4], "rho": Range(0.0, 0.9)}
    model: Slots

    class Settings(Method.Settings):
        members: Count = 3
        rho: Annotated[float, Field(ge=0, le=1)] = 0.0
        repetitions: Annotated[int, Field(ge=1, le=256)] = 1
        reduction: Reduction = "sum"

    @classmethod
    def check(cls, job: Job, settings: Settings, *_: object) -> Faults:
        if settings.repetitions >= (size := job.recipe.batch_size):
            yield "repetitions", f"{settings.repetitions} leave a batch of {size} a single image"

    def build(self, network: nn.Module) -> nn.Module:
        """Pretrained, it starts with the features that it had. The first layer always learns, to tell slots apart."""
        members = self.settings.members
        first = next(layer for layer in network.modules() if isinstance(layer, (nn.Conv2d, nn.Linear)))
        weight = first.weight.detach()
        if self.pretrained:
            slots = [weight / members] * members
        else:
            shuffled = [weight.flatten()[torch.randperm(weight.numel())].view_as(weight) for _ in range(members - 1)]
            slots = [each / math.sqrt(members) for each in (weight, *shuffled)]
        first.weight = nn.Parameter(torch.cat(slots, dim=1))
        for name in output_layers(network):
            head = network.get_submodule(name)
            others = [copy.deepcopy(head).to_empty(device="cpu") for _ in range(members - 1)]
            for other in others:
                other.reset_parameters()  # type: ignore[operator]
            for key, own in list(head.named_parameters()):
                setattr(head, key, nn.Parameter(torch.cat([own, *(getattr(o, key).to(own.device) for o in others)])))
        return Slots(network, members)

    def arrange_images(self, shuffled: Tensor) -> Tensor:
        """Batch repetition. A repeat takes the place of another image, so it counts against the budget."""
        return shuffled.repeat_interleave(self.settings.repetitions)[: len(shuffled)]

    def loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.arange(len(images), device=images.device)
        same = torch.rand(len(rows), device=rows.device) < self.settings.rho
        shuffles = torch.rand(self.settings.members - 1, len(rows), device=rows.device).argsort()
        orders = [rows, *torch.where(same, rows, shuffles)]
        heads = self.model.side_by_side([images[order] for order in orders]).float()
        losses = [self.criterion(logits, labels[order]) for logits, order in zip(heads, orders, strict=True)]
        return joint_loss(losses, self.settings.reduction), heads[0]
