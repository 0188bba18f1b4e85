"""INE's classifier: M linear heads, each on its own slice of the features."""

import torch
from torch import Tensor, nn

from ensemblab.errors import require_choice


class SplitHeads(nn.Module):
    """(batch, in_features) to (heads, batch, classes).

    Head j reads the j-th contiguous slice. Where `heads` does not divide `in_features` the first slices
    are one wider. With `split=False` every head reads all the features.
    """

    def __init__(self, in_features: int, classes: int, heads: int = 2, split: bool = True) -> None:
        super().__init__()
        require_choice("split", split, True, False)
        if heads < 1 or (split and heads > in_features):
            raise ValueError(f"{in_features} features cannot be split among {heads} heads")
        self.in_features, self.classes, self.split = in_features, classes, split
        width, wider = divmod(in_features, heads)
        edges = [j * width + min(j, wider) for j in range(heads + 1)]
        self.slices = [slice(edges[j], edges[j + 1]) if split else slice(0, in_features) for j in range(heads)]
        self.heads = nn.ModuleList(nn.Linear(part.stop - part.start, classes) for part in self.slices)

    def parts(self) -> list[tuple[slice, nn.Linear]]:
        """Each head, with the features that it reads."""
        return [(part, head) for part, head in zip(self.slices, self.heads, strict=True) if isinstance(head, nn.Linear)]

    def forward(self, features: Tensor) -> Tensor:
        return torch.stack([head(features[..., part]) for part, head in self.parts()])

    @torch.no_grad()
    def start_from(self, classifier: nn.Linear | nn.Conv2d) -> None:
        """Set the heads so that the mean of their logits is `classifier`'s output."""
        for part, head in self.parts():
            head.weight.copy_(classifier.weight.flatten(1)[:, part] * (len(self.heads) if self.split else 1))
            head.bias.copy_(classifier.bias if classifier.bias is not None else torch.zeros(()))

    @torch.no_grad()
    def fold(self) -> nn.Linear | nn.Conv2d:
        """The one layer whose output is the mean of the heads' logits."""
        bias = torch.stack([head.bias for _, head in self.parts()]).mean(0)
        weight = bias.new_zeros(self.classes, self.in_features)
        for part, head in self.parts():
            weight[:, part] += head.weight / len(self.heads)
        return linear_from(weight, bias)


class PointwiseHeads(SplitHeads):
    """For a classifier that is a 1×1 convolution: (batch, in_features, h, w) to (heads, batch, classes, h, w)."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.movedim(1, -1)).movedim(-1, 2)

    def fold(self) -> nn.Conv2d:
        dense = super().fold()
        layer = nn.Conv2d(self.in_features, self.classes, 1, device="meta")
        layer.weight, layer.bias = nn.Parameter(dense.weight.detach()[..., None, None]), dense.bias
        return layer


def linear_from(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """A dense layer with these values. It draws no random numbers."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer
