"""Put split heads or STE layers into any network, and fold them out again."""

import copy
from typing import Literal

from torch import Tensor, nn

from ensemblab.errors import UserError
from ensemblab.models.heads import SplitHeads
from ensemblab.models.ste import Noise, STELinear


def dense_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """By name, in the order they were defined. Subclasses, such as attention's projection, are not replaceable."""
    return {name: module for name, module in model.named_modules() if type(module) is nn.Linear and name}


def classifier_name(model: nn.Module) -> str:
    """The module called `classifier` if it is dense throughout; otherwise the last dense layer."""
    layers = list(dense_layers(model))
    if not layers:
        raise UserError("The network has no nn.Linear layer to serve as its classifier.")
    if layers[-1].startswith("classifier."):
        parts = list(model.get_submodule("classifier").modules())
        flat = (nn.Linear, nn.Dropout, nn.Sequential, nn.Identity)
        if all(isinstance(part, flat) or type(part).__module__ == nn.ReLU.__module__ for part in parts):
            return "classifier"
    return layers[-1]


def classifier_shape(classifier: nn.Module) -> tuple[int, int]:
    """(N, classes)."""
    layers = [module for module in classifier.modules() if isinstance(module, nn.Linear)]
    return layers[0].in_features, layers[-1].out_features


def split_classifier(
    teacher: nn.Module,
    heads: int = 2,
    split: bool = True,
    head_init: Literal["random", "teacher"] = "random",
    classifier: str | None = None,
) -> nn.Module:
    """INE's student: a trainable copy of `teacher` whose output is (heads, batch, classes).

    `classifier` names the module to replace, where `classifier_name` would choose another.
    """
    name = classifier or classifier_name(teacher)
    old = teacher.get_submodule(name)
    features, classes = classifier_shape(old)
    if split and heads > features:
        raise UserError(f"heads: {heads} is more than the network's {features} features.")
    new = SplitHeads(features, classes, heads, split).to(next(old.parameters()))
    if head_init == "teacher":
        layers = [module for module in old.modules() if isinstance(module, nn.Linear)]
        if len(layers) > 1:
            raise UserError(f"head_init: `teacher` needs a classifier of one linear layer; this has {len(layers)}.")
        new.start_from(layers[0])
    student = copy.deepcopy(teacher)
    student.set_submodule(name, new)
    return student.requires_grad_(True).train()


def use_ste(model: nn.Module, members: int = 8, p: float = 0.5, noise: Noise = "dropout") -> nn.Module:
    """A copy of `model` with an STE layer for each dense layer but the last.

    The first member takes over the dense layer's values; the others start afresh, as the paper's do.
    """
    model = copy.deepcopy(model)
    for name, dense in hidden_layers(model).items():
        layer = STELinear(dense.in_features, dense.out_features, members, p, noise, dense.bias is not None)
        layer.to(dense.weight).train(dense.training)
        layer.weight.detach()[0].copy_(dense.weight.detach())
        if layer.bias is not None:
            layer.bias.detach()[0].copy_(dense.bias.detach())
        model.set_submodule(name, layer)
    return model


def hidden_layers(model: nn.Module) -> dict[str, nn.Linear]:
    hidden = dict(list(dense_layers(model).items())[:-1])
    if not hidden:
        raise UserError("STE replaces hidden dense layers, and this network has none before its output layer.")
    return hidden


def replace_dropout(model: nn.Module, p: float) -> None:
    """Turn the network's own dropout off, and drop what each hidden dense layer passes to the next.

    That is dropout after the activation, done without changing the names of the network's weights.
    """

    def drop(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return nn.functional.dropout(inputs[0], p, layer.training)

    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    layers = [module for module in model.modules() if type(module) in (nn.Linear, STELinear)]
    for layer in layers[1:] if p else []:
        layer.register_forward_pre_hook(drop)


def fold(model: nn.Module) -> nn.Module:
    """A copy of `model` in eval mode, with a plain dense layer for its split heads and for each STE layer."""
    if isinstance(model, (SplitHeads, STELinear)):
        return model.fold().eval()
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, (SplitHeads, STELinear)):
            model.set_submodule(name, module.fold())
    return model.eval()
