"""Try a network on three images, so that what cannot train is refused before anything does."""

import copy
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from ensemblab.config.settings import Network
from ensemblab.errors import UserError, refusing
from ensemblab.models.backbones import require_published
from ensemblab.models.build import build_network
from ensemblab.models.frozen import Backbone, build_head
from ensemblab.models.heads import SplitHeads
from ensemblab.models.ste import STELinear
from ensemblab.models.surgery import classifier_shape, fold, output_layers
from ensemblab.models.weights import described

Surgery = Callable[[nn.Module], nn.Module]
NAME_THEM = "A network of your own names its output layers by returning them from a method get_classifier()."


def dry_run_network(
    network: Network, classes: int, channels: int, size: tuple[int, int], folder: Path, *surgeries: Surgery
) -> None:
    """Raise UserError unless the network runs, and so does what each of `surgeries` makes of a copy of it.

    Nothing is downloaded, and the random state is left as it was. The tensors are real: a wrong split
    often has the right shape, so the meta device would pass it.
    """
    published = network.weights == "pretrained"
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        with refusing(f"{network.arch} cannot be built"):
            start = network.model_copy(update={"weights": None}) if published else network
            model = build_network(start, classes, channels, size, folder)
            if published:
                name, args = described(network.arch, folder)
                require_published(name, classes, size, args | network.args)
        images = torch.randn(3, channels, *size)
        try_model(model, network.arch, classes, images, *surgeries * (not network.frozen))
        if network.frozen:
            features = Backbone(start, channels, size, folder)(images)
            head = build_head(features, network.hidden, classes)
            try_model(head, f"the head of {network.arch}", classes, features, *surgeries)


@torch.no_grad()
def try_model(model: nn.Module, name: str, classes: int, images: Tensor, *surgeries: Surgery) -> None:
    """`dry_run_network` for one that is built. Its BatchNorm statistics change."""
    made_for = getattr(model, "pretrained_cfg", {}).get("input_size")
    hint = f"It was made for {made_for}; see the model's `resize`." if made_for else ""
    with refusing(f"{name} cannot take images of shape {tuple(images.shape[1:])}", hint):
        outputs = [model.train(training)(images) for training in (True, False)]
    for output in outputs:
        if not isinstance(output, Tensor) or output.shape != (len(images), classes):
            found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise UserError(f"{name} must return logits of shape (batch, {classes}), not {found}.")
    for surgery in surgeries:
        method = getattr(surgery, "__qualname__", "this method").partition(".")[0]
        with refusing(f"{name} cannot be altered for this method"):
            altered = surgery(copy.deepcopy(model))
        if any(isinstance(module, SplitHeads) for module in altered.modules()):
            _try_heads(altered, f"INE cannot split {name}", classes, images)
        elif any(isinstance(module, STELinear) for module in altered.modules()):
            _try_ste(altered, f"STE layers do not fit {name}", classes, images)
        else:
            with refusing(f"{method} does not fit {name}"):
                for logits in (altered.train(training)(images) for training in (True, False)):
                    if logits.shape[-2:] != (len(images), classes):
                        raise ValueError(f"its logits would have the shape {tuple(logits.shape)}")


def _try_heads(student: nn.Module, fault: str, classes: int, images: Tensor) -> None:
    splits = {name: module for name, module in student.named_modules() if isinstance(module, SplitHeads)}
    fault += f" at `{'`, `'.join(splits)}`"
    rule = "The logits must be the classifier's output, or a weighted sum of several classifiers'."
    rule += "" if hasattr(student, "pretrained_cfg") else f" {NAME_THEM}"
    shape = (len(next(iter(splits.values())).heads), len(images), classes)
    with refusing(fault, rule):
        trained, scored = (student.train(training)(images) for training in (True, False))
        whole = trained.shape == scored.shape == shape and all(split.classes == classes for split in splits.values())
        whole = whole and _agree(fold(student)(images), scored.mean(0))
        for split in splits.values():
            for parameter in split.parameters():
                parameter.zero_()
        # Whatever still tells the images apart has gone round the heads.
        rest = student(images)
        whole = whole and _agree(rest, rest[:, :1])
    if not whole:
        raise UserError(f"{fault}. {rule}")


def _try_ste(model: nn.Module, fault: str, classes: int, images: Tensor) -> None:
    kept = output_layers(model)[-1]
    if classifier_shape(model.get_submodule(kept))[1] != classes:
        for name, module in model.named_modules():
            if isinstance(module, STELinear) and module.out_features == classes:
                raise UserError(f"{fault}: `{name}` would become one, and `{kept}` is not its output. {NAME_THEM}")
    rule = "A network must call its dense layers, and not read their weights."
    with refusing(fault, rule):
        trained, scored = (model.train(training)(images) for training in (True, False))
        whole = trained.shape == scored.shape == (len(images), classes) and _agree(fold(model)(images), scored)
    if not whole:
        raise UserError(f"{fault}. {rule}")


def _agree(first: Tensor, second: Tensor) -> bool:
    """Whether two sets of logits give the same probabilities. An untrained network's can be of any size."""
    first, second = (logits - logits.mean(-1, keepdim=True) for logits in (first, second))
    return not ((first - second).abs() > 1e-6 + 1e-3 * first.abs().max()).any()
