"""The stochastically trained ensemble layer (Labach et al., 2019)."""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ensemblab.errors import require_choice
from ensemblab.models.heads import linear_from

Noise = Literal["dropout", "dropconnect"]


class STELinear(nn.Module):
    """y = mean over i = 1..A of noise_i(W_i x + b_i) (Eq. 2, before the activation), with A = `members`.

    `dropout` (Eq. 5) masks each member's output anew for every input and unit. `dropconnect` (Eq. 6)
    masks each W_i once a batch. `p` is the drop rate, and kept values are scaled by 1 / (1 - p), so in
    eval mode this is a dense layer with the mean weight and the mean bias (Theorem 1).
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        members: int = 8,
        p: float = 0.5,
        noise: Noise = "dropout",
        bias: bool = True,
    ) -> None:
        super().__init__()
        if members < 1 or not 0 <= p < 1 or noise not in ("dropout", "dropconnect"):
            raise ValueError(f"need members ≥ 1, 0 ≤ p < 1 and noise dropout or dropconnect: {members}, {p}, {noise!r}")
        require_choice("bias", bias, True, False)
        self.in_features, self.out_features = in_features, out_features
        self.members, self.p, self.noise = members, p, noise
        self.weight = nn.Parameter(torch.empty(members, out_features, in_features))
        self.bias = nn.Parameter(torch.zeros(members, out_features)) if bias else None
        for member in self.weight:
            nn.init.xavier_uniform_(member.detach())

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return F.linear(x, self.weight.mean(0), self._mean_bias())
        scale = 1 / (self.members * (1 - self.p))
        if self.noise == "dropout":
            outputs = self.member_outputs(x)
            return (outputs * keep_mask(outputs, self.p)).sum(-2) * scale
        # The mean of A products is one product with the mean of the masked weights.
        return F.linear(x, (self.weight * keep_mask(self.weight, self.p)).sum(0) * scale, self._mean_bias())

    def member_outputs(self, x: Tensor) -> Tensor:
        """(..., in_features) to (..., members, out_features), without noise."""
        outputs = F.linear(x, self.weight.flatten(0, 1), None if self.bias is None else self.bias.flatten())
        return outputs.reshape(*x.shape[:-1], self.members, self.out_features)

    @torch.no_grad()
    def fold(self) -> nn.Linear:
        """The dense layer that this one equals in eval mode."""
        return linear_from(self.weight.mean(0), self._mean_bias())

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, members={self.members}, p={self.p}, noise={self.noise!r}"

    def _mean_bias(self) -> Tensor | None:
        return None if self.bias is None else self.bias.mean(0)


def keep_mask(like: Tensor, p: float) -> Tensor:
    """Bytes in `like`'s shape, each 0 with probability `p` and otherwise 1. A CPU multiplies by bools more slowly."""
    if not float(p * 256).is_integer():
        return torch.rand(like.shape, device=like.device).ge_(p).byte()
    # Drawing dominates dropconnect's cost. A byte is enough for such a rate, and one draw gives eight.
    words = torch.randint(-(2**63), 2**63 - 1, (math.ceil(like.numel() / 8),), device=like.device)
    return words.view(torch.uint8)[: like.numel()].view(like.shape).ge_(int(p * 256))
