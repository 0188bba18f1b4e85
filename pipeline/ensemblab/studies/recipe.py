"""The params.yaml that `ensemblab init --data` writes for a user's images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from ensemblab.config.methods import FAMILIES
from ensemblab.plan.editing import as_text
from ensemblab.sources.own import Survey

PHOTO = 64  # pixels; ImageNet's features help little below this
UNEVEN = "The classes are uneven, so training draws them equally often, and the score is balanced accuracy."
FINE_TUNING = {
    "optimizer": "adamw",
    "lr": 1e-3,
    "weight_decay": 0.05,
    "decay_all": False,
    "schedule": "cosine",
    "warmup": 0.1,
    "label_smoothing": 0.1,
    "batch_size": 32,
    "pad": 0,
}


@dataclass(frozen=True)
class Size:
    """All that the hours decide. `crop` is a pretrained network's, and `arms` come on top of the section's own."""

    epochs: int
    crop: int | None = None
    seeds: int = 3
    trials: int = 3
    share: float = 0.5
    arms: tuple[str, ...] = ()


def usual_size(data: Survey, gpu: bool) -> Size:
    """A rule of thumb, from the images' count and size."""
    if data.side < PHOTO:
        return Size(min(max(round((5_000_000 if gpu else 500_000) / data.train_images), 10), 100 if gpu else 30))
    largest, seen = (224, 100_000) if gpu else (128, 20_000)
    return Size(min(max(round(seen / data.train_images), 5), 30), min(largest, data.side // 32 * 32))


def further_arms(data: Survey) -> tuple[str, ...]:
    """Those that suit these images, with the cheapest to deploy first.

    A soup needs a pretrained start. Packing cannot have one, and SWAG would keep 30 copies of a backbone a seed.
    MIMO needs a far wider network and a longer budget than either recipe has.
    """
    if data.side >= PHOTO:
        return ("ema", "soup", "mc_dropout", "snapshot", "split_ensemble", "batch_ensemble")
    return ("ema", "mc_dropout", "packed", "snapshot", "split_ensemble", "batch_ensemble", "swag")


def pick_recipe(
    default: str, path: Path, data: Survey, gpu: bool, size: Size | None = None, notes: Sequence[str] = ()
) -> tuple[str, list[str]]:
    """`default`'s text with a recipe for these images and this machine, and that recipe in words, then `notes`."""
    params, name, size = _parse(default), _name(path), size or usual_size(data, gpu)
    own: dict[str, Any] = {"path": str(path), "validation": 0.1}
    settings: dict[str, Any]
    if size.crop:
        family, model, arms = "transfer", "resnet50" if gpu else "resnet18", ["probe", *size.arms]
        own["size"] = int(size.crop / 0.95)  # the crop share of these weights, so that no batch is resized
        settings = {"arch": f"timm/{model}.a1_in1k", "weights": "pretrained", "epochs": size.epochs, "crop": size.crop}
        settings |= FINE_TUNING
        params["transfer"]["weight_decay"] = settings["weight_decay"]
        picked = f"Fine-tune an ImageNet {model} at {size.crop} pixels for {size.epochs} epochs, with AdamW"
        methods = ["plain fine-tuning (l2)", "SWA", "L²-SP", "INE"]
    else:
        family, model, arms = "ine", "cnn", list(size.arms)
        own |= {} if data.kind == "npz" else {"size": max(data.side, 8)}
        settings = {"arch": "small-cnn", "args": {"width": 64 if gpu else 16}, "epochs": size.epochs, "lr": 0.1}
        settings |= {"weight_decay": 5e-4, "batch_size": 128 if data.train_images > 2000 else 32}
        settings |= {"pad": data.side // 16}
        picked = f"Train a small CNN from scratch for {size.epochs} epochs"
        methods = ["plain training (sgd)", "SWA", "FGE", "INE", "INE+"]
    params["title"], params["seeds"][:] = f"Ensembles on {name}", range(1, size.seeds + 1)
    params["models"] = {model: settings | {"flip": True, "balanced": data.uneven}}
    params["ine"]["alpha"] = 0.8
    for section in FAMILIES:
        params[section]["datasets"], params[section]["models"] = [], [model] * (section == family)
        params[section].pop("rates", None)  # those of the default study's data
    _use_only(params, name, own, [family])
    params["compare"] = {"joins": family, "datasets": [name], "models": [model], "arms": {arm: {} for arm in arms}}
    params["score"] = "balanced_accuracy" if data.uneven else "accuracy"
    params["tuning"].update(trials=size.trials, share=size.share)
    methods += [*arms, *["the deep ensemble of the seeds"] * (size.seeds > 1)]
    tuning = f"each arm tuned in {size.trials} trials at {size.share:.0%} of the epochs" if size.trials else "not tuned"
    words = [
        f"{data.train_images:,} images of about {data.side} pixels in {data.classes} classes; "
        f"{'a' if gpu else 'no'} GPU found.",
        *[UNEVEN] * data.uneven,
        f"{picked}: {size.seeds} seed{'s' * (size.seeds > 1)}, {tuning}.",
        f"Arms: {', '.join(methods)}.",
        f"Images are cropped and mirrored at random. Where that changes their meaning, set models.{model}.flip "
        f"to false, or {'crop to null' if size.crop else 'pad to 0'}.",
        *notes,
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
    words = [
        f"Your {data.train_images:,} images in {data.classes} classes get the preset's settings for {first}.",
        "Training may take days on a CPU. `ensemblab check --time` estimates the time on this machine.",
    ]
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
    return "".join(f"# {line}\n" for line in words) + "\n" + as_text(params)
