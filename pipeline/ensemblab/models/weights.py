"""A network's starting weights: published ones, pinned by their digest, or a file's."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ensemblab.config.catalog import HUB, TIMM
from ensemblab.config.own_networks import PINS, Published, read_pins
from ensemblab.errors import UserError
from ensemblab.files import file_digest
from ensemblab.models.backbones import SET_FOR_TIMM, pretrained_cfg
from ensemblab.models.surgery import classifier_names


def described(arch: str, folder: Path | None) -> tuple[str, dict[str, Any]]:
    """The name and arguments with which timm builds `arch`. A pinned one needs no connection."""
    if not arch.startswith(HUB):
        return arch.removeprefix(TIMM).partition("@")[0], {}
    config = pin.config if folder and (pin := read_pins(folder).get(arch)) else _hub_config(arch)
    return config["architecture"], config["args"]


def licence(arch: str, folder: Path) -> str:
    pin = read_pins(folder).get(arch)
    name = pin.licence if pin else pretrained_cfg(*described(arch, folder)).license or "not stated"
    return name + ", which forbids commercial use" * bool(re.search(r"\bnc\b|non.?commercial", name))


def pin_published(arch: str) -> Published:
    """Downloads the weights. Like timm, it prefers a safetensors file."""
    cfg, (name, _, revision) = pretrained_cfg(*described(arch, None)), arch.partition("@")
    source = name.removeprefix(HUB) if arch.startswith(HUB) else cfg.hf_hub_id
    with _downloading(arch):
        if source:
            source, file = f"{source}@{revision}" if revision else source, cfg.hf_hub_filename or "pytorch_model.bin"
            safe = file.replace("pytorch_model.bin", "model.bin").replace(".bin", ".safetensors")
            try:
                path, file = _fetch(source, safe), safe
            except _missing():
                path = _fetch(source, file)
            source = f"{source.partition('@')[0]}@{path.parents[file.count('/')].name}"  # the cache's name for a commit
        else:
            source, path = cfg.url, _fetch(cfg.url, file := cfg.url.rpartition("/")[2])
    config = _hub_config(arch) if arch.startswith(HUB) else {}
    stated = cfg.license or "not stated"
    return Published(source=source, file=file, sha256=file_digest(path), licence=stated, config=config)


def pretrained_args(arch: str, folder: Path) -> dict[str, Any]:
    """Those that make timm load the pinned file, once it is checked."""
    pin = read_pins(folder).get(arch) or pin_published(arch)
    with _downloading(arch):
        path = _fetch(pin.source, pin.file)
    if file_digest(path) != pin.sha256:
        raise UserError(
            f"{path} is not the file that networks/{PINS} records for {arch}. Delete it to download it again. "
            "To accept other weights, and train again, delete that entry instead."
        )
    return {"pretrained": True, "pretrained_cfg_overlay": {"file": str(path), "custom_load": path.suffix == ".npz"}}


@cache
def _hub_config(arch: str) -> dict[str, Any]:
    from huggingface_hub import metadata_load
    from timm.models import load_model_config_from_hf

    with _downloading(arch):
        cfg, name, args = load_model_config_from_hf(arch.removeprefix(HUB))
        with suppress(_missing()):
            card = metadata_load(_fetch(arch.removeprefix(HUB), "README.md")) or {}
            cfg["license"] = str(card.get("license_name") or card.get("license") or cfg.get("license") or "")
    cfg = {key: value for key, value in cfg.items() if not key.startswith(("source", "label_names", "label_desc"))}
    args = {key: value for key, value in args.items() if not SET_FOR_TIMM.match(key) and key != "img_size"}
    return {"architecture": name, "args": args | {"pretrained_cfg": cfg}}


def _fetch(source: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download
    from timm.models._hub import download_cached_file

    if "://" in source:
        return Path(download_cached_file(source, check_hash=False))
    repository, _, revision = source.partition("@")
    return Path(hf_hub_download(repository, file, revision=revision or None))


def _missing() -> type[Exception]:
    from huggingface_hub.errors import EntryNotFoundError

    return EntryNotFoundError


@contextmanager
def _downloading(arch: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # of the Hub's client, of its HTTP library, or of timm's reading of a config
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"{arch} cannot be fetched ({type(error).__name__}: {reason}). Without a connection, put its "
            "model.safetensors into the study's networks/ folder, and name that as the `weights` of timm/NAME.TAG."
        ) from error


def load_body(model: nn.Module, path: Path) -> None:
    """Everything but the classifier, which belongs to another task and starts afresh."""
    try:
        stored = load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is not a readable safetensors file: {error}") from error
    heads = tuple(f"{name}." for name in classifier_names(model))
    body = {
        key: value
        for key, value in model.state_dict().items()
        if not key.startswith(heads) and not key.endswith("num_batches_tracked")
    }
    # A timm family's filter resizes position embeddings, and translates the names of its authors' checkpoints.
    adapt = getattr(sys.modules.get(type(model).__module__), "checkpoint_filter_fn", None)
    if (wrong := _misfits(body, stored)) and adapt:
        with suppress(Exception):  # it fails in any way on another network's file, which is refused below
            stored = adapt(stored, model)
            wrong = min(wrong, _misfits(body, stored), key=len)
    if wrong:
        cfg = getattr(model, "pretrained_cfg", {})
        fixed = cfg.get("fixed_input_size")
        hint = f" Its published weights fit with the model's `resize` at {cfg['input_size'][-1]}." if fixed else ""
        raise UserError(
            f"{path.name} does not fit the network: {len(wrong)} of its {len(body)} tensors are missing or have "
            f"another shape, such as {', '.join(wrong[:3])}.{hint}"
        )
    model.load_state_dict({key: stored[key] for key in body}, strict=False)


def _misfits(body: dict[str, Tensor], stored: dict[str, Tensor]) -> list[str]:
    return [key for key, value in body.items() if key not in stored or stored[key].shape != value.shape]
