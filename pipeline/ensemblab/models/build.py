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
from ensemblab.models import plain, residual
from ensemblab.models.backbones import build_backbone
from ensemblab.models.weights import load_body

BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "small-cnn": plain.small_cnn,
    "small-lenet": plain.small_lenet,
    "vgg16": plain.vgg16,
    "preresnet164": residual.preresnet,
    "wrn28x10": residual.wide_resnet,
    "mlp": plain.mlp,
    "lenet5": plain.lenet5,
    "alexnet": plain.alexnet,
}


def build_model(
    arch: str, classes: int = 10, channels: int = 3, size: int | tuple[int, int] = 32, **args: Any
) -> nn.Module:
    """A network from (batch, channels, height, width) images to logits, with random weights.

    `arch` is a built-in name, `timm/NAME` or `module:function`. Such a function is called with the number
    of classes, with `args`, and with `channels` and `size` (height, width) if it has those parameters.
    """
    return _build(arch, classes, channels, (size, size) if isinstance(size, int) else size, args)


def _build(arch: str, classes: int, channels: int, size: tuple[int, int], args: dict[str, Any]) -> nn.Module:
    if arch.startswith(TIMM):
        return build_backbone(arch.removeprefix(TIMM), size, {"num_classes": classes, "in_chans": channels, **args})
    builder = _own_function(arch) if ":" in arch else BUILDERS.get(arch)
    if builder is None:
        raise UserError(
            f"Unknown architecture `{arch}`. Choose from {', '.join(BUILDERS)}, {TIMM}NAME, module:function."
        )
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


def build_network(network: Network, classes: int, channels: int, size: tuple[int, int], folder: Path) -> nn.Module:
    """The network of a spec, with its starting weights. `folder` is the study's networks/."""
    if ":" in network.arch and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    args: dict[str, Any] = {**network.args, **({"pretrained": True} if network.weights == "pretrained" else {})}
    model = _build(network.arch, classes, channels, size, args)
    if network.weights not in (None, "pretrained"):
        load_body(model, folder / str(network.weights))
    return model


def _own_function(arch: str) -> Callable[..., nn.Module]:
    module, _, name = arch.partition(":")
    function: Callable[..., nn.Module] | None = getattr(import_module(module), name, None)
    if not callable(function):
        raise UserError(f"The module {module} has no function {name}.")
    return function
