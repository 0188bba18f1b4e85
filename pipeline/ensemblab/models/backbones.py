"""timm's networks. Importing timm takes seconds, so only the studies that use it pay."""

from difflib import get_close_matches
from typing import Any

import torch
from torch import nn

from ensemblab.errors import UserError, explain


def build_backbone(name: str, size: tuple[int, int], args: dict[str, Any]) -> nn.Module:
    """A network that is tied to one size of image, as a ViT is, is built for `size`."""
    return _create(name, args | _size_argument(name, size, args))


def require_published(name: str, model: nn.Module, size: tuple[int, int], args: dict[str, Any]) -> None:
    """Refuse `pretrained` where timm has no weights for `model`, or cannot resize them. Nothing is downloaded."""
    cfg = _cfg(name)
    if not cfg.has_weights:
        raise UserError(f"timm has no published weights for {name}. Set the model's `weights` to random, or to a file.")
    if not cfg.fixed_input_size or size == cfg.input_size[1:]:
        return
    # Random weights in the published shapes take the same way through timm's loader.
    args = {"num_classes": model.num_classes} | args
    published = _create(name, {key: value for key, value in args.items() if key != "img_size"}).state_dict()
    overlay = {"state_dict": published, "num_classes": args["num_classes"], "label_offset": 0}
    try:
        build_backbone(name, size, args | {"pretrained": True, "pretrained_cfg_overlay": overlay})
    except UserError as error:
        raise UserError(
            f"timm cannot adapt the published weights of {name} to {size[0]}×{size[1]} pixels. "
            f"Set the model's `resize` to {cfg.input_size[-1]}."
        ) from error


def _cfg(name: str) -> Any:
    import timm

    try:
        cfg = timm.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag
        cfg = None
    if cfg is None and (not timm.is_model(name) or "." in name):
        known = timm.list_models(include_tags="." in name)
        hint = "".join(f" Did you mean `{nearest}`?" for nearest in get_close_matches(name, known, n=1))
        raise UserError(f"timm could not build {name}: it has no such model.{hint}")
    return cfg or timm.models.PretrainedCfg()


def _size_argument(name: str, size: tuple[int, int], args: dict[str, Any]) -> dict[str, Any]:
    if ":" in name:  # hf-hub: and local-dir: are not in timm's registry
        return {}
    cfg = _cfg(name)
    if not cfg.fixed_input_size or "img_size" in args or size == cfg.input_size[1:]:
        return {}
    # Some that timm calls fixed resize their input or their embedding as they run. Those keep their stock shapes.
    with torch.random.fork_rng([]), torch.no_grad():
        stock = _create(name, args | {"pretrained": False}).eval()
        try:
            stock(torch.zeros(1, args.get("in_chans", 3), *size))
        except (RuntimeError, AssertionError, ValueError) as error:
            if explain(error):
                raise
            return {"img_size": size}
    return {}


def _create(name: str, args: dict[str, Any]) -> nn.Module:
    import timm

    try:
        return timm.create_model(name, **args)
    except Exception as error:  # timm checks its arguments with assertions, look-ups and arithmetic
        offline = (
            f" Without a network, put model.safetensors from huggingface.co/timm/{name} into the study's "
            "networks/ folder, and name it as the model's `weights`."
        )
        reason = str(error).partition("\n")[0] or type(error).__name__
        sized = f" for images of {args['img_size']}" if "img_size" in args else ""
        hint = offline if args.get("pretrained") else ""
        raise UserError(f"timm could not build {name}{sized}: {reason}{hint}") from error
