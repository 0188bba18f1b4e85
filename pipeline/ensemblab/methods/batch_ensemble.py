"""BatchEnsemble (Wen et al., 2020): member i of each layer has the weights W ⊙ r_i s_iᵀ, with W shared (Eq. 1-5)."""

from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from ensemblab.config.settings import Range, Recipe, Weight
from ensemblab.config.specs import Job
from ensemblab.models.members import pool
from ensemblab.runs.folder import Row
from ensemblab.training.method import Count, Faults, Method


class RankOne(nn.Module):
    """((x ⊙ r_i) W) ⊙ s_i + b_i, where row n of the batch belongs to member n mod M.

    r and s are trained as offsets from `start`'s draws, so that weight decay does not shrink W three times over.
    """

    r_start: Tensor
    s_start: Tensor

    def __init__(self, layer: nn.Conv2d | nn.Linear, members: int, start: Callable[[int, int], Tensor]) -> None:
        super().__init__()
        inputs, outputs = layer.weight.shape[1] * getattr(layer, "groups", 1), len(layer.weight)
        self.register_buffer("r_start", start(members, inputs))
        self.register_buffer("s_start", start(members, outputs))
        self.r, self.s = nn.Parameter(torch.zeros(members, inputs)), nn.Parameter(torch.zeros(members, outputs))
        self.bias = None if layer.bias is None else nn.Parameter(layer.bias.detach().repeat(members, 1))
        self.layer, layer.bias = layer, None

    def forward(self, x: Tensor) -> Tensor:
        member = torch.arange(x.shape[0], device=x.device) % len(self.r)
        shape = (-1, 1, 1) if isinstance(self.layer, nn.Conv2d) else (*[1] * (x.ndim - 2), -1)

        def each(vectors: Tensor, like: Tensor) -> Tensor:
            return torch.unflatten(vectors, 1, shape).index_select(0, member).to(like.dtype)

        y: Tensor = self.layer(x * each(self.r_start + self.r, x))
        y = y * each(self.s_start + self.s, y)
        return y if self.bias is None else y + each(self.bias, y)


class EveryMember(nn.Module):
    """Images to (members, batch, classes) logits."""

    def __init__(self, network: nn.Module, members: int) -> None:
        super().__init__()
        self.network, self.members = network, members

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.network(torch.stack([images] * self.members, dim=1).flatten(0, 1))
        return torch.unflatten(logits, 0, (-1, self.members)).transpose(0, 1)


class BatchEnsemble(Method):
    """r and s start N(1, deviation²), or with `spread` as signs, that share of them negative.

    On trained weights they start normal, with a tenth of either number as their deviation.
    """

    id = "batch_ensemble"
    label = "BatchEnsemble"
    can_teach = False
    search = {"deviation": Range(0.05, 1.0, log=True), "spread": Range(0.02, 0.5, log=True)}

    class Settings(Method.Settings):
        members: Count = 4
        deviation: Weight = 0.5
        spread: Annotated[float, Field(ge=0, le=0.5)] | None = None
        repeat: bool = False

    @classmethod
    def check(cls, job: Job, settings: Settings, *_: object) -> Faults:
        if not settings.repeat and settings.members > (size := job.recipe.batch_size):
            yield "members", f"a batch of {size} cannot be divided among {settings.members}. Set `repeat: true`"

    @classmethod
    def inert(cls, settings: Settings, recipe: Recipe) -> set[str]:
        return {"spread" if settings.spread is None else "deviation"}

    def build(self, network: nn.Module) -> nn.Module:
        for name, layer in list(network.named_modules()):
            if isinstance(layer, (nn.Conv2d, nn.Linear)):
                network.set_submodule(name, RankOne(layer, self.settings.members, self._start))
        return network

    def _start(self, members: int, width: int) -> Tensor:
        if (spread := self.settings.spread) is not None and not self.pretrained:
            return torch.where(torch.rand(members, width) < spread, -1.0, 1.0)
        deviation: float = self.settings.deviation if spread is None else spread
        return 1 + deviation / (10 if self.pretrained else 1) * torch.randn(members, width)

    def loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if not self.settings.repeat:
            return super().loss(images, labels)
        members = EveryMember(self.model, self.settings.members)(images).float()
        return torch.stack([self.criterion(logits, labels) for logits in members]).mean(), pool(members)

    def evaluate(self, epoch: int) -> Row:
        return self.heldout_scores(EveryMember(self.model, self.settings.members))

    def predictor(self, names: list[str]) -> nn.Module:
        return EveryMember(super().predictor(names), self.settings.members)

    @classmethod
    def surgery(cls, job: Job, classes: int) -> Callable[[nn.Module], nn.Module]:
        """Also refuses a network whose rows are not images, such as Swin's windows: they would mix the members."""
        build, rows = super().surgery(job, classes), list[int]()

        def compare(module: nn.Module, inputs: tuple[Tensor]) -> None:
            rows.append(len(inputs[0]))
            if rows[-1] != rows[0]:
                raise ValueError("one of its layers does not take the images as the rows of its input")

        def guarded(network: nn.Module) -> nn.Module:
            for module in build(network).modules():
                if module is network or isinstance(module, RankOne):
                    module.register_forward_pre_hook(compare)
            return network

        return guarded
