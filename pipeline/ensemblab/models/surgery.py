"""Put split heads or STE layers into any network, and fold them out again."""

import copy
from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from ensemblab.errors import UserError, require_choice
from ensemblab.models.classifier import classifier_names, classifier_shape, dense_layers, linear_maps, output_layers
from ensemblab.models.heads import PointwiseHeads, SplitHeads
from ensemblab.models.ste import Noise, STELinear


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
