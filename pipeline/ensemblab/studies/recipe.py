"""The params.yaml that `ensemblab init --data` writes for a user's images."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from ensemblab.config.catalog import FAMILIES
from ensemblab.plan.load import as_text
from ensemblab.sources.own import Survey

SEEDS, HIDDEN = 20, 256
ADAMW = {"optimizer": "adamw", "weight_decay": 0.05, "decay_all": False, "schedule": "cosine", "warmup": 0.1}
ADAMW |= {"label_smoothing": 0.1}
HEAD = {"frozen": True, "hidden": [HIDDEN], "epochs": 12, "lr": 3e-3, **ADAMW}
FINE_TUNING = {"lr": 1e-3, **ADAMW, "batch_size": 32, "pad": 0, "min_area": 0.5, "flip": True}
COMMENTS = {
    "seeds": "As many as the hours allow.",
    "models": "A frozen model trains only a head, on features that are computed once.",
    "compare": "A model's first run is `probe` or `finetune`. The other arms are compared if the hours allow.",
    "budget": "Raise `hours` to add to the study. The rest is this machine's speed, as `ensemblab init` measured it.",
}


def own_params(
    path: Path, data: Survey, side: int, models: Mapping[str, Any], budget: dict[str, Any]
) -> dict[str, Any]:
    """A study of these models, which hold the images at `side` pixels."""
    name, frozen = _name(path), [model for model in models if models[model].get("frozen")]
    others = [model for model in models if model not in frozen]
    arms: dict[str, Any] = {"plain": {"models": list(models)}}
    if frozen:
        last = {"models": frozen, "restore_best": False}  # the last epoch, as plain training has
        arms |= {"probe": {"models": frozen, "seeds": 1}, "dropout": last, "ste_dropout": last}
    if others:
        arms |= {"finetune": {"method": "plain", "label": "Default recipe", "models": others, "seeds": 5}}
        arms |= {"ema": {"models": others, "seeds": 5}}
    return {
        "title": f"Ensembles on {name}",
        "seeds": list(range(1, SEEDS + 1)),
        "score": "balanced_accuracy" if data.uneven else "accuracy",
        "own_datasets": {name: {"path": str(path), "validation": 0.1} | ({"size": side} if side else {})},
        "models": {model: own | ({"balanced": True} if data.uneven else {}) for model, own in models.items()},
        "compare": {
            "datasets": [name],
            "models": list(models),
            "arms": arms,
            "students": [{"name": "ine", "alpha": 0.7, "models": list(models)}],
        },
        "tuning": {"trials": 6} | ({"ranges": {"finetune": {"lr": "pinned"}}} if others else {}),
        "budget": budget,
    }


def own_text(params: dict[str, Any], words: list[str]) -> str:
    tree = _compact(params)
    for key, comment in COMMENTS.items():
        tree.yaml_set_comment_before_after_key(key, f"\n{comment}")
    return _dump(tree, words)


def _compact(value: Any) -> Any:
    """A line for each model, arm and speed."""
    if isinstance(value, list):
        found: Any = CommentedSeq(_compact(each) for each in value)
    elif isinstance(value, dict):
        found = CommentedMap({key: _compact(each) for key, each in value.items()})
    else:
        return value
    nested = any(isinstance(each, dict) for each in (value.values() if isinstance(value, dict) else value))
    found.fa.set_block_style() if nested else found.fa.set_flow_style()
    return found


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
