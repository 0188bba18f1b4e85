"""Which of a network's layers give its logits."""

from torch import nn

from ensemblab.errors import UserError

Output = nn.Linear | nn.Conv2d


def dense_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """By name, in the order they were defined. Subclasses, such as attention's projection, are not replaceable."""
    return {name: module for name, module in model.named_modules() if type(module) is nn.Linear and name}


def linear_maps(module: nn.Module) -> list[Output]:
    """The dense layers and 1×1 convolutions in `module`."""
    return [
        part
        for part in module.modules()
        if isinstance(part, nn.Linear) or (isinstance(part, nn.Conv2d) and part.weight.shape[2:] == (1, 1))
    ]


def output_layers(model: nn.Module) -> list[str]:
    """Those that the network names in timm's way; otherwise its last dense layer. A distilled network has two."""
    # Each of timm's two accounts leaves out a head of some model that the other lists.
    listed = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
    given = model.get_classifier() if callable(getattr(model, "get_classifier", None)) else ()  # type: ignore[operator]
    named = [module for name, module in model.named_modules() if name in _several(listed)] + _several(given)
    heads = [head for module in named for head in _several(module) if isinstance(head, nn.Module)]
    last = {layer for head in heads for layer in linear_maps(head)[-1:]}
    layers = [name for name, module in model.named_modules() if module in last] or list(dense_layers(model))[-1:]
    if not layers:
        raise UserError("The network has no nn.Linear layer to serve as its classifier.")
    return layers


def classifier_names(model: nn.Module) -> list[str]:
    """What INE replaces: the module called `classifier` if it is dense throughout; otherwise the output layers."""
    layers = output_layers(model)
    if len(layers) == 1 and layers[0].startswith("classifier."):
        parts = list(model.get_submodule("classifier").modules())
        flat = (nn.Linear, nn.Dropout, nn.Sequential, nn.Identity)
        if all(isinstance(part, flat) or type(part).__module__ == nn.ReLU.__module__ for part in parts):
            return ["classifier"]
    return layers


def classifier_name(model: nn.Module) -> str:
    """The last of `classifier_names`, which for most networks is the only one."""
    return classifier_names(model)[-1]


def classifier_shape(classifier: nn.Module) -> tuple[int, int]:
    """(N, classes)."""
    layers = linear_maps(classifier)
    return layers[0].weight.shape[1], layers[-1].weight.shape[0]


def _several(value: object) -> list[object]:
    return list(value) if isinstance(value, (tuple, list, nn.ModuleList)) else [value]
