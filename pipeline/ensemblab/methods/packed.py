"""Packed-Ensembles (Laurent et al., 2023): α times the widths, grouped into M independent subnetworks, with γ = 1."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from ensemblab.config.catalog import Architecture
from ensemblab.config.specs import Job
from ensemblab.models.members import Reduction, joint_loss, pool
from ensemblab.training.method import Count, Faults, Method


class GroupedLinear(nn.Conv2d):
    """Dense layers side by side: (batch, groups · inputs) to (batch, groups · outputs)."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features[..., None, None]).flatten(1)


class ByMember(nn.Module):
    """(batch, members · classes) to (members, batch, classes)."""

    def __init__(self, members: int) -> None:
        super().__init__()
        self.members = members

    def forward(self, logits: Tensor) -> Tensor:
        return torch.unflatten(logits, 1, (self.members, -1)).transpose(0, 1)


class Packed(Method):
    """`widen` is α. A subnetwork has α/M of each width, rounded up."""

    id = "packed"
    label = "Packed-Ensemble"
    can_teach = False

    class Settings(Method.Settings):
        members: Count = 4
        widen: Annotated[float, Field(ge=1, le=256)] = 2.0
        reduction: Reduction = "sum"

    @classmethod
    def check(cls, job: Job, settings: Settings, network: Architecture | None, *_: object) -> Faults:
        if network is None:
            yield "", f"only a built-in network can be packed, and {job.model} is {job.network.arch}"
        elif job.network.weights or job.teacher:
            yield "", f"packing changes every width of {job.model}, so it cannot start from trained weights"
        elif job.recipe.body_lr < 1:
            yield "body_lr", "must be 1, since packing leaves none of the starting weights to hold back"

    def build(self, network: nn.Module) -> nn.Module:
        members, layers = self.settings.members, dict(network.named_modules())
        first, *_, last = (layer for layer in layers.values() if isinstance(layer, (nn.Conv2d, nn.Linear)))

        def packed(width: int) -> int:
            return int(members * math.ceil(self.settings.widen * width / members))

        before = 1  # the last layer's width, of which a dense layer's inputs are a multiple
        for name, old in layers.items():
            if isinstance(old, nn.BatchNorm2d):
                network.set_submodule(name, nn.BatchNorm2d(packed(old.num_features)))
            elif isinstance(old, (nn.Conv2d, nn.Linear)):
                width, inputs = old.weight.shape[:2]
                if old is not first:
                    inputs = packed(inputs) if isinstance(old, nn.Conv2d) else packed(before) * (inputs // before)
                outputs = members * width if old is last else packed(width)
                network.set_submodule(name, _regrouped(old, inputs, outputs, 1 if old is first else members))
                before = width
        return network.append(ByMember(members)).to(memory_format=torch.channels_last)  # type: ignore[operator, no-any-return]

    def loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        members = self.model(images).float()
        return joint_loss([self.criterion(each, labels) for each in members], self.settings.reduction), pool(members)


def _regrouped(old: nn.Conv2d | nn.Linear, inputs: int, outputs: int, groups: int) -> nn.Conv2d:
    """Its values are drawn from `old`'s, and scaled to keep the gain that the network's own initialisation gave it."""
    bias = old.bias is not None
    if isinstance(old, nn.Conv2d):
        new = nn.Conv2d(inputs, outputs, old.kernel_size, old.stride, old.padding, groups=groups, bias=bias)  # type: ignore[arg-type]
    else:
        new = GroupedLinear(inputs, outputs, 1, groups=groups, bias=bias)
    for values, source in zip(new.to(old.weight.device).parameters(), old.parameters(), strict=True):
        values.detach().copy_(source.detach().flatten()[torch.randint(source.numel(), values.shape)])
    new.weight.detach().mul_(math.sqrt(old.weight.shape[1] / new.weight.shape[1]))
    return new
