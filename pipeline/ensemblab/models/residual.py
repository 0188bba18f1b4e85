"""The INE paper's two pre-activation residual networks."""

from torch import Tensor, nn

from ensemblab.models.plain import GlobalPool, he_normal, network


class Block(nn.Module):
    """BatchNorm and ReLU come before each convolution. The shortcut reads the block's raw input."""

    def __init__(self, *convolutions: nn.Conv2d) -> None:
        super().__init__()
        steps = [(nn.BatchNorm2d(conv.in_channels), nn.ReLU(inplace=True), conv) for conv in convolutions]
        self.residual = nn.Sequential(*(layer for step in steps for layer in step))
        inputs, outputs = convolutions[0].in_channels, convolutions[-1].out_channels
        stride = max(conv.stride[0] for conv in convolutions)
        projection = stride > 1 or inputs != outputs
        bias = convolutions[0].bias is not None
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=bias) if projection else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.residual(x)
        return out.add_(self.shortcut(x))


def preresnet(classes: int, channels: int, depth: int = 164, width: int = 1) -> nn.Module:
    """Three stages of (depth - 2) / 9 bottlenecks."""
    layers: list[nn.Module] = [nn.Conv2d(channels, 16, 3, padding=1, bias=False)]
    inputs = 16
    for inner, stride in _blocks(depth, 9, 2, width):
        layers.append(
            Block(
                nn.Conv2d(inputs, inner, 1, bias=False),
                nn.Conv2d(inner, inner, 3, stride, padding=1, bias=False),
                nn.Conv2d(inner, 4 * inner, 1, bias=False),
            )
        )
        inputs = 4 * inner
    return he_normal(_pooled(layers, inputs, classes))


def wide_resnet(classes: int, channels: int, depth: int = 28, width: int = 10) -> nn.Module:
    """Three stages of (depth - 4) / 6 blocks, with the stride on a block's second convolution."""
    layers: list[nn.Module] = [nn.Conv2d(channels, 16, 3, padding=1)]
    inputs = 16
    for outputs, stride in _blocks(depth, 6, 4, width):
        layers.append(
            Block(nn.Conv2d(inputs, outputs, 3, padding=1), nn.Conv2d(outputs, outputs, 3, stride, padding=1))
        )
        inputs = outputs
    return _pooled(layers, inputs, classes)


def _blocks(depth: int, step: int, rest: int, width: int) -> list[tuple[int, int]]:
    """Each block's width and stride."""
    count, over = divmod(depth - rest, step)
    if count < 1 or over:
        raise ValueError(f"depth must be {step}n + {rest}, not {depth}")
    return [(base * width, 2 if base > 16 and block == 0 else 1) for base in (16, 32, 64) for block in range(count)]


def _pooled(layers: list[nn.Module], features: int, classes: int) -> nn.Module:
    tail = [nn.BatchNorm2d(features), nn.ReLU(inplace=True), GlobalPool()]
    return network([*layers, *tail], nn.Linear(features, classes))
