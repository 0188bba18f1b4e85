"""The params.yaml that `ensemblab init --data` writes for a user's images."""

import io
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from ensemblab.config.methods import FAMILIES
from ensemblab.sources.survey import Survey

PHOTO = 64  # pixels; ImageNet's features help little below this


def pick_recipe(default: str, path: Path, data: Survey, gpu: bool) -> tuple[str, list[str]]:
    """`default`'s text with a recipe for these images and this machine, and that recipe in words.

    These are rules of thumb from the images' count and size alone. Nothing is tuned.
    """
    params, name = _parse(default), _name(path)
    own: dict[str, Any] = {"path": str(path), "validation": 0.1}
    if data.side >= PHOTO:
        backbone, largest, seen = ("resnet50", 224, 100_000) if gpu else ("resnet18", 128, 20_000)
        crop = min(largest, data.side // 32 * 32)
        epochs = min(max(round(seen / data.train_images), 5), 30)
        own["size"] = crop * 8 // 7
        family, model = "transfer", backbone
        settings = {"arch": f"timm/{backbone}.a1_in1k", "epochs": epochs, "lr": 0.05, "batch_size": 32, "crop": crop}
        settings |= {"pad": 0, "flip": True}
        picked = f"Fine-tune an ImageNet {backbone} at {crop} pixels for {epochs} epochs: L², SWA, L²-SP and INE."
    else:
        epochs = min(max(round((5_000_000 if gpu else 500_000) / data.train_images), 10), 100 if gpu else 30)
        own |= {} if data.kind == "npz" else {"size": max(data.side, 8)}
        family, model = "ine", "cnn"
        settings = {"arch": "small-cnn", "args": {"width": 64 if gpu else 16}, "epochs": epochs, "lr": 0.1}
        settings |= {"weight_decay": 5e-4, "batch_size": 128 if data.train_images > 2000 else 32}
        settings |= {"pad": data.side // 16, "flip": True}
        picked = f"Train a small CNN from scratch for {epochs} epochs: SGD, SWA, FGE and INE."
    params["title"] = f"Ensembles on {name}"
    params["models"] = {model: settings}
    params["ine"]["alpha"] = 0.8
    for section in FAMILIES:
        params[section]["datasets"], params[section]["models"] = [], [model] * (section == family)
    _use_only(params, name, own, [family])
    words = [
        f"{data.train_images:,} images of about {data.side} pixels in {data.classes} classes; "
        f"{'a' if gpu else 'no'} GPU found.",
        picked,
        f"Images are cropped and mirrored at random. Where that changes their meaning, set models.{model}.flip "
        f"to false, or {'crop to null' if family == 'transfer' else 'pad to 0'}.",
    ]
    return _dump(params, words), words


def swap_data(preset: str, path: Path, data: Survey) -> tuple[str, list[str]]:
    """A preset's text with the user's images in place of its own data sets."""
    params, name = _parse(preset), _name(path)
    own: dict[str, Any] = {"path": str(path), "validation": 0.1}
    first = next(iter(params["datasets"]))
    if size := params["datasets"][first].get("size", None if data.kind == "npz" else 32):
        own["size"] = size
    # The first data set's own settings, such as its number of epochs, pass to the user's.
    params["overrides"] = [entry for entry in params.get("overrides", ()) if entry.get("dataset", first) == first]
    for entry in params["overrides"]:
        entry.pop("dataset", None)
    _use_only(params, name, own, [each for each in (*FAMILIES, "compare") if params.get(each, {}).get("datasets")])
    params.get("evaluate", {}).pop("ood", None)  # they were unfamiliar beside the preset's images
    words = [f"The preset's recipe for {first}, on {data.train_images:,} images in {data.classes} classes."]
    return _dump(params, words), words


def _use_only(params: CommentedMap, name: str, own: dict[str, Any], families: list[str]) -> None:
    params["datasets"], params["own_datasets"] = {}, {name: own}
    for key in ("datasets", "own_datasets"):
        params.ca.items.pop(key, None)  # their comments describe what was there before
    for family in families:
        params[family]["datasets"] = [name]


def _name(path: Path) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", path.stem).strip("_")[:40]
    return name if name[:1].isalpha() else f"images{name}"


def _parse(text: str) -> CommentedMap:
    """Without the opening comment, which describes the study as it was shipped."""
    params: CommentedMap = YAML().load(text.partition("\n\n")[2])
    return params


def _dump(params: CommentedMap, words: list[str]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.dump(params, text)
    return "".join(f"# {line}\n" for line in words) + "\n" + text.getvalue()
