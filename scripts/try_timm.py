"""Try the smallest timm model of each family, and of each kind of classifier in it. Nothing is downloaded.

    python scripts/try_timm.py [NAME ...]

Each use of a model either works or is refused, as `ensemblab check` would refuse it. One that is let through
and then fails is WRONG, and the exit status is 1.
Models see 64 pixels, or 84, or their own size: the first that they take.
"""

import argparse
import copy
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ensemblab import build_model, fold, split_classifier, use_ste
from ensemblab.errors import UserError
from ensemblab.models.dry_run import try_model
from ensemblab.models.surgery import linear_maps, shape_as_folded
from ensemblab.models.weights import load_body

CLASSES, IMAGES = 7, 3
USES = ("plain", "ine", "ste", "file")
SPLIT = partial(split_classifier, heads=2, head_init="teacher")
STE = partial(use_ste, members=2, member_init="copy")


class NoInitialising(TorchFunctionMode):
    """Filling meta tensors is most of the time that it takes to count a model's parameters."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        in_place = func.__name__.endswith("_") and not func.__name__.endswith("__")
        return target if in_place and getattr(target, "is_meta", False) else func(*args, **(kwargs or {}))


def outline(name: str, **args: Any) -> nn.Module:
    with torch.device("meta"), NoInitialising():
        return timm.create_model(name, **args)


def shortened(name: str) -> dict[str, int]:
    """A transformer's blocks are all alike, so two of them show as much as all."""
    alike = ("beit", "deepseek_vit", "gemma4_vit", "naflexvit", "qwen3_vit", "vision_transformer_sam")
    return {"depth": 2} if timm.models.is_model_in_modules(name, alike) else {}


def smallest_models() -> list[str]:
    kinds: dict[tuple[str, str], list[tuple[int, str]]] = {}
    for family in timm.list_modules():
        for name in timm.list_models(module=family):
            model = outline(name, num_classes=CLASSES)
            size = sum(parameter.numel() for parameter in model.parameters())
            kind = model.pretrained_cfg.get("classifier") if hasattr(model, "get_classifier") else None
            kinds.setdefault((family, str(kind)), []).append((size, name))
    return [min(models)[1] for models in kinds.values()]


def prepare(name: str, size: tuple[int, int]) -> tuple[nn.Module, Tensor]:
    """A stand-in for a trained model: with zero heads or unset BatchNorm statistics, any two outputs would agree."""
    model, images = build_model(f"timm/{name}", CLASSES, 3, size, **shortened(name)), torch.randn(IMAGES, 3, *size)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 0.9
    for layer in linear_maps(model):
        if len(layer.weight) == CLASSES:
            layer.reset_parameters()
    try_model(model, name, CLASSES, images)
    return model.eval(), images


def train_step(model: nn.Module, images: Tensor) -> None:
    logits = model.train()(images).reshape(-1, IMAGES, CLASSES).mean(0)
    nn.functional.cross_entropy(logits, torch.arange(IMAGES)).backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    assert all(gradient.isfinite().all() for gradient in gradients), "a gradient is not finite"
    assert any(gradient.any() for gradient in gradients[: len(gradients) // 2]), "no gradient reaches the body"
    model.zero_grad()


@torch.no_grad()
def assert_same(found: Tensor, model: nn.Module, images: Tensor) -> None:
    expected = model.eval()(images)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))


def ine(name: str, teacher: nn.Module, images: Tensor) -> None:
    try_model(teacher, name, CLASSES, images, SPLIT)
    student, stock = SPLIT(teacher), copy.deepcopy(teacher)
    with torch.no_grad():
        assert_same(student.eval()(images).mean(0), teacher, images)
        shape_as_folded(stock)
        stock.load_state_dict(fold(student).state_dict())
        assert_same(stock(images), teacher, images)
    train_step(student, images)


def ste(name: str, model: nn.Module, images: Tensor) -> None:
    try_model(model, name, CLASSES, images, STE)
    network, stock = STE(model), copy.deepcopy(model)
    with torch.no_grad():
        assert_same(network.eval()(images), model, images)
        stock.load_state_dict(fold(network).state_dict())
        assert_same(stock(images), model, images)
    train_step(network, images)


def from_file(name: str, model: nn.Module, images: Tensor) -> None:
    """Weights for 1,000 classes and the model's own size, as published ones are. Each tensor holds its index."""
    shapes = outline(name, num_classes=1000, **shortened(name)).state_dict()
    published = {key: torch.full(like.shape, k, dtype=like.dtype) for k, (key, like) in enumerate(shapes.items())}
    with tempfile.TemporaryDirectory() as folder:
        save_file(published, Path(folder) / "model.safetensors")
        load_body(model, Path(folder) / "model.safetensors")
    for key, value in model.named_parameters():
        assert value.shape != published[key].shape or torch.equal(value, published[key]), f"{key} was not loaded"


def outcome(use: Callable[[], None]) -> str:
    try:
        use()
    except UserError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"WRONG: {error!r}"
    return "works"


def try_uses(name: str) -> dict[str, str]:
    """Each use's outcome."""
    torch.manual_seed(0)
    for size in ((64, 64), (84, 84), timm.get_pretrained_cfg(name).input_size[1:]):
        try:
            model, images = prepare(name, size)
        except UserError as error:
            refusal = f"refused: {error}"
            if "must return logits" in refusal:  # as an encoder does at every size
                break
        else:
            found = {"plain": outcome(partial(train_step, model, images))}
            others = {"ine": ine, "ste": ste, "file": from_file}
            return found | {use: outcome(partial(check, name, model, images)) for use, check in others.items()}
    return dict.fromkeys(USES, refusal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    counts: dict[str, Counter[str]] = {use: Counter() for use in USES}
    for name in parser.parse_args().names or smallest_models():
        for use, result in try_uses(name).items():
            counts[use][result.partition(":")[0]] += 1
            print(f"{name:36} {use:6} {result}", flush=True)
    for use, count in counts.items():
        print(f"{use}: {count['works']} work, {count['refused']} are refused, {count['WRONG']} are wrong")
    sys.exit(any(count["WRONG"] for count in counts.values()))


if __name__ == "__main__":
    main()
