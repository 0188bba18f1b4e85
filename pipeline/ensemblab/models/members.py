"""Networks that predict together."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

Reduction = Literal["sum", "mean"]


class Members(nn.ModuleList):
    """Images to (members, batch, classes) logits."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([network(images) for network in self])


def pool(logits: Tensor) -> Tensor:
    """The logits of the mean probabilities of (members, batch, classes) logits. One network's stay as they are."""
    return logits.log_softmax(-1).logsumexp(0) - math.log(logits.shape[0]) if logits.ndim == 3 else logits


def joint_loss(losses: list[Tensor], reduction: Reduction) -> Tensor:
    """The members' mean loss, as the curves show it. With `sum`, each member gets the gradient that it would alone."""
    mean = torch.stack(losses).mean()
    return mean + (len(losses) - 1) * (mean - mean.detach()) if reduction == "sum" else mean
