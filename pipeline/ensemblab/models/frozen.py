"""Frozen networks: the backbone that gives features, the head that trains on them, and freezing only some blocks."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from ensemblab.config.catalog import TIMM
from ensemblab.config.settings import Network
from ensemblab.errors import UserError
from ensemblab.models import architectures
from ensemblab.models.build import build_network
from ensemblab.models.surgery import output_layers


class Backbone(nn.Module):
    """Images to (batch, width, 1, 1) features: what the classifier read, and for a ViT also the mean of its patches."""

    def __init__(self, spec: Network, channels: int, size: tuple[int, int], folder: Path) -> None:
        super().__init__()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # all seeds share the features, even those of random weights
            self.network = build_network(spec, 2, channels, size, folder)
        name, *others = output_layers(self.network)
        if others or not isinstance(self.network.get_submodule(name), nn.Linear):
            raise UserError(f"{spec.arch} cannot be frozen, since its logits do not come from one dense layer.")
        self.network.set_submodule(name, nn.Identity())
        is_vit = spec.arch.startswith(TIMM) and type(self.network).__name__ == "VisionTransformer"
        self.patches = is_vit and self.network.global_pool == "token"
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        if not self.patches:
            return self.network(images).flatten(1)[..., None, None]  # type: ignore[no-any-return]
        tokens = self.network.forward_features(images)  # type: ignore[operator]
        return torch.cat([tokens[:, 0], tokens[:, self.network.num_prefix_tokens :].mean(1)], 1)[..., None, None]


def freeze_blocks(network: nn.Module, share: float) -> None:
    """That share of a timm network's blocks, from its input on."""
    from timm.models import group_parameters

    blocks = group_parameters(network, network.group_matcher(coarse=False))  # type: ignore[operator]
    for number in sorted(blocks)[: min(round(share * len(blocks)), len(blocks) - 1)]:
        for name in blocks[number]:
            network.get_parameter(name).requires_grad_(False)


class Standardise(nn.Module):
    """One scale for all features: a scale for each would blow up one that is almost never active."""

    mean: Tensor
    scale: Tensor

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        variance, mean = torch.var_mean(features.flatten(1).float(), 0, correction=0)
        self.register_buffer("mean", mean)
        self.register_buffer("scale", variance.mean().sqrt().clamp(min=1e-6))

    def forward(self, features: Tensor) -> Tensor:
        each = features.flatten(1).unflatten(1, (-1, len(self.mean)))  # MIMO puts several images side by side
        return torch.flatten((each - self.mean) / self.scale, 1)


def build_head(features: Tensor, hidden: list[int], classes: int) -> nn.Module:
    """For inputs like `features`, which are the training images'."""
    widths = [features[0].numel(), *hidden]
    layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU())]
    return architectures.network([Standardise(features), *layers], nn.Linear(widths[-1], classes))
