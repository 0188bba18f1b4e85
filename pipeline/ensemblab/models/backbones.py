"""timm's networks. Importing timm takes seconds, so only the studies that use it pay."""

import re
from difflib import get_close_matches
from typing import Any

import torch
from torch import nn

from ensemblab.config.catalog import TIMM
from ensemblab.errors import UserError, explain

SET_FOR_TIMM = re.compile("pretrained|checkpoint_path|num_classes|in_chans|model_name")


def build_backbone(name: str, size: tuple[int, int], args: dict[str, Any]) -> nn.Module:
    """A network that is tied to one size of image, as a ViT is, is built for `size`."""
    if name.startswith("local-dir:") or "img_size" in args or not _other_size(pretrained_cfg(name, args), size):
        return _create(name, args)
    # Some that timm calls fixed resize their input or their embedding as they run. Those keep their stock shapes.
    with torch.random.fork_rng([]), torch.no_grad():
        stock = _create(name, args | {"pretrained": False}).eval()
        try:
            stock(torch.zeros(1, args.get("in_chans", 3), *size))
        except (RuntimeError, AssertionError, ValueError) as error:
            if explain(error):
                raise
            args = args | {"img_size": size}
    return _create(name, args)


def require_published(name: str, classes: int, size: tuple[int, int], args: dict[str, Any]) -> None:
    """Refuse `pretrained` where timm has no weights, or cannot resize them. Nothing is downloaded."""
    cfg, args = pretrained_cfg(name, args), {"num_classes": classes} | args
    if not cfg.has_weights:
        raise UserError(f"timm has no published weights for {name}. Set the model's `weights` to random, or to a file.")
    if not _other_size(cfg, size):
        return
    # Random weights in the published shapes take the same way through timm's loader.
    published = _create(name, {key: value for key, value in args.items() if key != "img_size"}).state_dict()
    overlay = {"state_dict": published, "num_classes": classes, "label_offset": 0}
    try:
        build_backbone(name, size, args | {"pretrained": True, "pretrained_cfg_overlay": overlay})
    except UserError as error:
        raise UserError(
            f"timm cannot adapt the published weights of {name} to {size[0]}×{size[1]} pixels. "
            f"Set the model's `resize` to {cfg.input_size[-1]}."
        ) from error


def pretrained_cfg(name: str, args: dict[str, Any]) -> Any:
    """What timm knows of a model's weights and inputs."""
    import timm

    if not timm.is_model(name) or ("." in name and name not in timm.models.get_arch_pretrained_cfgs(name)):
        known = timm.list_models(include_tags="." in name)
        hint = "".join(f" Did you mean `{nearest}`?" for nearest in get_close_matches(name, known, n=1))
        raise UserError(f"timm could not build {name}: it has no such model.{hint}")
    return timm.models.resolve_pretrained_cfg(name, args.get("pretrained_cfg"))


def ambiguous_tags(arch: str) -> list[str]:
    """The tags of an `arch` that names none, the default first, if their weights expect different normalisations."""
    import timm

    cfgs = {} if "." in arch or ":" in arch else timm.models.get_arch_pretrained_cfgs(arch.removeprefix(TIMM))
    if len({(*cfg.mean, *cfg.std) for cfg in cfgs.values()}) < 2:
        return []
    return list(dict.fromkeys(str(cfg.tag) for cfg in (pretrained_cfg(arch.removeprefix(TIMM), {}), *cfgs.values())))


def with_tag(arch: str, tag: str) -> str:
    """The default tag goes without saying, so that stating it trains nothing again."""
    return arch if "." in arch or ambiguous_tags(arch)[:1] == [tag] else f"{arch}.{tag}"


def _other_size(cfg: Any, size: tuple[int, int]) -> bool:
    return bool(cfg.fixed_input_size) and size != tuple(cfg.input_size[1:])


def _create(name: str, args: dict[str, Any]) -> nn.Module:
    import timm

    try:
        return timm.create_model(name, **args)
    except Exception as error:  # timm checks its arguments with assertions, look-ups and arithmetic
        reason = str(error).partition("\n")[0] or type(error).__name__
        sized = f" for images of {args['img_size']}" if "img_size" in args else ""
        raise UserError(f"timm could not build {name}{sized}: {reason}") from error
