"""INE's three objectives."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from ensemblab.errors import require_choice


def ine_loss(
    heads: Tensor,
    teacher: Tensor | None,
    labels: Tensor,
    objective: Literal["l2", "kl", "none"] = "l2",
    *,
    noise: float = 0.01,
    strength: float = 1.0,
    reduction: Literal["mean", "sum"] = "mean",
    temperature: float = 10.0,
    mix: float = 0.5,
    scale: float = 1.0,
    criterion: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
) -> Tensor:
    """The float32 loss for logits z, (heads, batch, classes), and t, (batch, classes), with ε_j ~ N(0, noise² I).

    l2 (the paper's Eq. 5-7)   CE(mean_j z_j) + strength · mean_j ‖t + ε_j - z_j‖², summed or averaged over classes
    kl (its released code)     scale · [(1 - mix) · CE(Σ_j z_j) + mix · T² · Σ_j KL(σ(t/T) + ε_j ‖ σ(z_j/T))] / M
    none (its ablation)        CE(mean_j z_j), for which `teacher` may be None

    CE is `criterion`.
    """
    require_choice("objective", objective, "l2", "kl", "none")
    require_choice("reduction", reduction, "mean", "sum")
    z = heads.float()
    if objective == "none":
        return criterion(z.mean(0), labels)
    if teacher is None:
        raise ValueError(f"the objective {objective} needs the teacher's logits")
    t = teacher.detach().float()
    epsilon = noise * torch.randn_like(z)
    if objective == "l2":
        distance = (t + epsilon - z).square().mean() * (z.shape[-1] if reduction == "sum" else 1)
        return criterion(z.mean(0), labels) + strength * distance
    # Noise can push a probability below zero, where the logarithm has no value.
    targets = ((t / temperature).softmax(-1) + epsilon).clamp(min=0)
    divergence = F.kl_div((z / temperature).log_softmax(-1), targets, reduction="sum") / len(labels)
    return scale * ((1 - mix) * criterion(z.sum(0), labels) + mix * temperature**2 * divergence) / len(z)
