"""The built-in networks: the INE paper's three, the STE paper's three, and two small ones for a CPU."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F


class GlobalPool(nn.Module):
    """The mean over all positions. Unlike nn.AdaptiveAvgPool2d's, its gradient is channels-last, like the layers'."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).mean((1, 2))


class SlidingPool(nn.Module):
    """nn.AvgPool2d(2, stride=1) as a convolution, since on a CPU that layer's gradient is half of LeNet-5's step."""

    def forward(self, maps: Tensor) -> Tensor:
        channels = maps.shape[1]
        return F.conv2d(maps, maps.new_full((channels, 1, 2, 2), 0.25), groups=channels)


def network(features: list[nn.Module], classifier: nn.Module) -> nn.Module:
    """`features` gives (batch, N). `classifier` is the part that INE replaces."""
    return nn.Sequential(OrderedDict(features=nn.Sequential(*features), classifier=classifier))


def he_normal(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return model


def vgg16(classes: int, channels: int) -> nn.Module:
    """The CIFAR form, without BatchNorm."""
    layers: list[nn.Module] = []
    for width, convolutions in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(convolutions):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)]
            channels = width
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    hidden = [layer for _ in range(2) for layer in (nn.Dropout(0.5), nn.Linear(512, 512), nn.ReLU(inplace=True))]
    classifier = nn.Sequential(*hidden, nn.Linear(512, classes))
    return he_normal(network([*layers, GlobalPool()], classifier))


def small_cnn(classes: int, channels: int, width: int = 16) -> nn.Module:
    """Four convolutions with BatchNorm; N = 4 · width."""
    layers: list[nn.Module] = []
    for index, (inputs, outputs) in enumerate(pairwise((channels, width, 2 * width, 4 * width, 4 * width))):
        layers.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
        layers += [nn.MaxPool2d(2, ceil_mode=True)] * (index < 2) + [nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return network([*layers, GlobalPool()], nn.Linear(4 * width, classes))


def mlp(classes: int, channels: int, size: tuple[int, int], width: int = 2048) -> nn.Module:
    return network(_dense(nn.ReLU, channels * size[0] * size[1], width, width), nn.Linear(width, classes))


def lenet5(classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    """As in the STE authors' example, whose pooling has stride 1."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((channels, 6, 16)):
        layers += [nn.Conv2d(inputs, outputs, 5, padding=2), nn.Tanh(), SlidingPool()]
    return network(layers + _dense(nn.Tanh, 16 * (size[0] - 2) * (size[1] - 2), 120, 84), nn.Linear(84, classes))


def small_lenet(classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    """LeNet-5 with ReLU and max pooling of stride 2, which leaves far fewer dense weights."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((channels, 6, 16)):
        layers += [nn.Conv2d(inputs, outputs, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()]
    return network(layers + _dense(nn.ReLU, 16 * (size[0] // 4) * (size[1] // 4), 120, 84), nn.Linear(84, classes))


def alexnet(classes: int, channels: int) -> nn.Module:
    """The one-tower form. It enlarges its input to 224 pixels, which is seven times for CIFAR and SVHN."""
    layers: list[nn.Module] = [nn.Upsample(size=(224, 224), mode="bilinear")]
    for width, kernel, stride, pooled in (
        (64, 11, 4, 1),
        (192, 5, 1, 1),
        (384, 3, 1, 0),
        (256, 3, 1, 0),
        (256, 3, 1, 1),
    ):
        layers += [nn.Conv2d(channels, width, kernel, stride, padding=min(kernel // 2, 2)), nn.ReLU(inplace=True)]
        layers += [nn.MaxPool2d(3, stride=2)] * pooled
        channels = width
    return network(layers + _dense(nn.ReLU, 256 * 6 * 6, 4096, 4096), nn.Linear(4096, classes))


def _dense(activation: Callable[[], nn.Module], *widths: int) -> list[nn.Module]:
    return [nn.Flatten(), *(layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), activation()))]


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
        layers += [Block(nn.Conv2d(inputs, outputs, 3, padding=1), nn.Conv2d(outputs, outputs, 3, stride, padding=1))]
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
