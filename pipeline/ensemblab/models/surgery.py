"""Find any network's classifier and hidden layers, put split heads or STE layers there, and fold them out again."""

import copy
from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from ensemblab.errors import UserError, require_choice
from ensemblab.models.heads import PointwiseHeads, SplitHeads
from ensemblab.models.ste import Noise, STELinear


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


def split_classifier(
    teacher: nn.Module,
    heads: int = 2,
    split: bool = True,
    head_init: Literal["random", "teacher"] = "random",
    classifier: str | Sequence[str] | None = None,
    *,
    keep_frozen: bool = False,
) -> nn.Module:
    """INE's student: a trainable copy of `teacher` whose output is (heads, batch, classes).

    `classifier` names the module or modules to replace, where `classifier_names` would choose others. Where
    there are several, each is split. With `keep_frozen`, what is frozen in the teacher's body stays so.
    """
    require_choice("head_init", head_init, "random", "teacher")
    require_choice("keep_frozen", keep_frozen, True, False)
    names = [classifier] if isinstance(classifier, str) else classifier
    student, modules = copy.deepcopy(teacher), dict(teacher.named_modules(remove_duplicate=False))
    for name in names if classifier and names else classifier_names(teacher):
        if name not in modules or not (layers := linear_maps(modules[name])):
            raise UserError(f"classifier: the network has no dense layer at `{name}`.")
        features, classes = classifier_shape(modules[name])
        if split and heads > features:
            raise UserError(f"heads: {heads} is more than the network's {features} features.")
        kind = SplitHeads if isinstance(layers[0], nn.Linear) else PointwiseHeads
        new = kind(features, classes, heads, split).to(layers[0].weight.device, layers[0].weight.dtype)
        if head_init == "teacher":
            if len(layers) > 1:
                raise UserError(f"head_init: `teacher` needs a classifier of one linear layer; this has {len(layers)}.")
            new.start_from(layers[0])
        student.set_submodule(name, new)
        flatten = getattr(student.get_submodule(name.rpartition(".")[0]), "flatten", None)
        if kind is PointwiseHeads and isinstance(flatten, nn.Flatten):
            flatten.start_dim = -3  # counted from the end, it is right with and without a dimension for the heads
    return (student if keep_frozen else student.requires_grad_(True)).train()


def shape_as_folded(model: nn.Module) -> None:
    """Give a network as built the classifier that `fold` leaves in its INE student, so that those weights load."""
    for name in classifier_names(model):
        old = model.get_submodule(name)
        shape = classifier_shape(old)
        model.set_submodule(name, nn.Conv2d(*shape, 1) if isinstance(old, nn.Conv2d) else nn.Linear(*shape))


def use_ste(
    model: nn.Module,
    members: int = 8,
    p: float = 0.5,
    noise: Noise = "dropout",
    *,
    member_init: Literal["random", "copy"] = "random",
    keep_frozen: bool = False,
) -> nn.Module:
    """A copy of `model` with an STE layer for each dense layer but its output layers.

    The first member takes over the dense layer's values. The others start afresh, as the paper's do, or with
    `member_init="copy"` from the same values, so that in eval mode the copy equals `model`.
    With `keep_frozen`, a frozen layer stays as it is.
    """
    require_choice("member_init", member_init, "random", "copy")
    require_choice("keep_frozen", keep_frozen, True, False)
    model = copy.deepcopy(model)
    hidden = hidden_layers(model)
    if keep_frozen:
        hidden = {name: dense for name, dense in hidden.items() if all(w.requires_grad for w in dense.parameters())}
        if not hidden:
            raise UserError("Every hidden dense layer is frozen, which leaves none for STE to replace.")
    copied = members if member_init == "copy" else 1
    for name, dense in hidden.items():
        layer = STELinear(dense.in_features, dense.out_features, members, p, noise, dense.bias is not None)
        layer.to(dense.weight).train(dense.training)
        layer.weight.detach()[:copied].copy_(dense.weight.detach())
        if layer.bias is not None:
            layer.bias.detach()[:copied].copy_(dense.bias.detach())
        model.set_submodule(name, layer)
        _make_owner_call(model.get_submodule(name.rpartition(".")[0]), layer)
    return model


def _make_owner_call(owner: nn.Module, layer: STELinear) -> None:
    """Some modules hand a dense layer's weight to a fused kernel, and never call the layer."""
    if hasattr(owner, "qkv_bias_separate"):  # timm's switch, in BEiT, EVA and Swin V2
        owner.qkv_bias_separate = True  # type: ignore[assignment]
    if isinstance(owner, nn.TransformerEncoderLayer):  # a hook rules out its kernel, and goes when the layer is folded
        layer.register_forward_pre_hook(_do_nothing)


def _do_nothing(layer: nn.Module, inputs: tuple[Tensor]) -> None:
    """Not a lambda, so that the network can be pickled."""


def hidden_layers(model: nn.Module) -> dict[str, nn.Linear]:
    dense = dense_layers(model)
    outputs = output_layers(model) if dense else []
    hidden = {name: layer for name, layer in dense.items() if name not in outputs}
    if not hidden:
        raise UserError("STE replaces hidden dense layers, and this network has none before its output layer.")
    return hidden


def replace_dropout(model: nn.Module, p: float) -> None:
    """Turn the network's own dropout off, and drop what each hidden dense layer passes to the next, if that learns.

    That is dropout after the activation, done without changing the names of the network's weights.
    """

    def drop(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return nn.functional.dropout(inputs[0], p, layer.training)

    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    outputs = [model.get_submodule(name) for name in output_layers(model)]
    layers = [module for module in model.modules() if type(module) in (nn.Linear, STELinear) or module in outputs]
    for layer in layers[1:] if p else []:
        if any(parameter.requires_grad for parameter in layer.parameters()):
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
