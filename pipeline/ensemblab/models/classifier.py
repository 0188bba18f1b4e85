"""Which of a network's layers give its logits, and which are its body."""

from torch import Tensor, nn

from ensemblab.errors import UserError
from ensemblab.models.ste import STELinear


def dense_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """By name, in the order they were defined. Subclasses, such as attention's projection, are not replaceable."""
    return {name: module for name, module in model.named_modules() if type(module) is nn.Linear and name}


def linear_maps(module: nn.Module) -> list[nn.Linear | nn.Conv2d]:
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


def classifier_shape(classifier: nn.Module) -> tuple[int, int]:
    """(N, classes)."""
    layers = linear_maps(classifier)
    return layers[0].weight.shape[1], layers[-1].weight.shape[0]


def _several(value: object) -> list[object]:
    return list(value) if isinstance(value, (tuple, list, nn.ModuleList)) else [value]


class Body:
    """All but the classifier. It is known by its starting values, however a method copies, wraps or renames it."""

    def __init__(self, network: nn.Module) -> None:
        head = {each for name in classifier_names(network) for each in network.get_submodule(name).parameters()}
        self._marks = {_mark(parameter) for parameter in network.parameters() if parameter not in head}

    def within(self, model: nn.Module) -> list[Tensor]:
        """Ask before `model` has trained. One bias of zeros is like another, so a bias goes with its weights."""
        found: dict[Tensor, None] = {}
        for module in model.modules():
            own = list(module.parameters(recurse=False))
            known = [each for each in own if _mark(each[0] if isinstance(module, STELinear) else each) in self._marks]
            if any(each.ndim > 1 for each in known) or all(each.ndim <= 1 for each in own):
                found |= dict.fromkeys(known)
        return list(found)


def _mark(parameter: Tensor) -> int:
    return hash((parameter.shape, parameter.detach().cpu().numpy().tobytes()))
