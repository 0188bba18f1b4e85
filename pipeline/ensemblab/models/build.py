"""From an architecture's name to a network."""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import nn

from ensemblab.config.catalog import TIMM
from ensemblab.config.settings import Network
from ensemblab.errors import UserError
from ensemblab.models import architectures
from ensemblab.models.backbones import build_backbone
from ensemblab.models.weights import described, load_body, pretrained_args

BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "small-cnn": architectures.small_cnn,
    "small-lenet": architectures.small_lenet,
    "vgg16": architectures.vgg16,
    "preresnet164": architectures.preresnet,
    "wrn28x10": architectures.wide_resnet,
    "mlp": architectures.mlp,
    "lenet5": architectures.lenet5,
    "alexnet": architectures.alexnet,
}


def build_model(
    arch: str, classes: int = 10, channels: int = 3, size: int | tuple[int, int] = 32, **args: Any
) -> nn.Module:
    """A network from (batch, channels, height, width) images to logits, with random weights.

    `arch` is a built-in name, `timm/NAME` or `module:function`. Such a function is called with the number
    of classes, with `args`, and with `channels` and `size` (height, width) if it has those parameters.
    """
    network = Network(arch=arch).model_copy(update={"args": args})
    return build_network(network, classes, channels, (size, size) if isinstance(size, int) else size)


def build_network(
    network: Network, classes: int, channels: int, size: tuple[int, int], folder: Path | None = None
) -> nn.Module:
    """The network of a spec, with its starting weights. `folder` is the study's networks/."""
    if network.is_own and folder and sys.path[0] != str(folder):  # ahead of any other study's modules
        sys.path.insert(0, str(folder))
    if network.arch.startswith(TIMM):
        name, args = described(network.arch, folder)
        loading = pretrained_args(network.arch, folder) if folder and network.weights == "pretrained" else {}
        shape = {"num_classes": classes, "in_chans": channels}
        model = build_backbone(name, size, args | shape | network.args | loading)
    else:
        model = _call(network.arch, classes, channels, size, network.args)
    if folder and network.weights not in (None, "pretrained"):
        load_body(model, folder / str(network.weights))
    return model


def _call(arch: str, classes: int, channels: int, size: tuple[int, int], args: dict[str, Any]) -> nn.Module:
    module, own, name = arch.partition(":")
    builder = getattr(import_module(module), name, None) if own else BUILDERS.get(arch)
    if not callable(builder):
        choices = f"Unknown architecture `{arch}`. Choose from {', '.join(BUILDERS)}, {TIMM}NAME, module:function."
        raise UserError(f"The module {module} has no function {name}." if own else choices)
    signature = inspect.signature(builder)
    offered = {"channels": channels, "size": size}
    arguments = {name: value for name, value in offered.items() if name in signature.parameters} | args
    try:
        signature.bind(classes, **arguments)
    except TypeError as error:
        raise UserError(f"{arch}{signature} cannot be called with the number of classes and {args}: {error}") from error
    model = builder(classes, **arguments)
    if not isinstance(model, nn.Module):
        raise UserError(f"{arch} returned {type(model).__name__}, not a torch.nn.Module.")
    return model
