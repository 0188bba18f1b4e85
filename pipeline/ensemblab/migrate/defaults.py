"""What an upgrade writes into an earlier version's params.yaml, so that it still means what it meant."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from ruamel.yaml.comments import CommentedMap

from ensemblab.config.catalog import TIMM
from ensemblab.config.numerics import read_pin
from ensemblab.config.plan import read_written_plan
from ensemblab.config.specs import OWN
from ensemblab.methods import batch_ensemble, built_in, ema, load, mimo, packed, snapshot, soup, swa
from ensemblab.models.backbones import ambiguous_tags
from ensemblab.plan.evaluation import storage, trained_on
from ensemblab.plan.load import as_text, editable
from ensemblab.plan.params import Params
from ensemblab.study import Study
from ensemblab.training.method import Method


def _tried_points(params: Any, study: Study) -> Iterator[str]:
    """Before 0.3 an arm's trials were a fixed list."""
    searches = read_written_plan(study).searches if (study.plan / "plan.json").exists() else []
    if searches and params.get("tuning", {}).get("trials") and "points" not in params["tuning"]:
        params["tuning"]["points"] = {search.arm: list(map(_on_one_line, search.points[1:])) for search in searches}
        yield "tuning.points: the trials that have run, so that their winners stand"


# By the class that has them, the defaults that `compare` gave before 0.3.
EARLIER: dict[type[Method], dict[str, Any]] = {
    batch_ensemble.BatchEnsemble: {"spread": 0.5},
    ema.Ema: {"decay": 0.999},
    mimo.Mimo: {"reduction": "mean"},
    packed.Packed: {"reduction": "mean"},
    snapshot.Snapshot: {"warm_cycles": False},
    soup.Soup: {"variety": 0.0},
    swa.Swa: {"points": 1},
}


def _method_defaults(params: Any, study: Study) -> Iterator[str]:
    section = params.get("compare") or {}
    arms, students = section.get("arms") or {}, section.get("students") or []

    def earlier(method: str) -> dict[str, Any]:
        kind = load(OWN + method, study.root) if ":" in method else built_in().get(method, Method)
        return {key: value for base in kind.__mro__ for key, value in EARLIER.get(base, {}).items()}

    for student in students:  # only a listed arm has settings, so such a teacher is listed, and skipped
        if (name := student.get("teacher")) in ("ema", "soup") and name not in arms:
            section["arms"], params["skip"] = (arms := {**arms, name: None}), [*params.get("skip", ()), name]
    for name in [name for name in arms if arms[name] is None and earlier(name)]:
        arms[name] = _on_one_line({})
    entries = [(f"arms.{name}", name, entry) for name, entry in arms.items() if entry is not None]
    for where, name, entry in (*entries, *((f"students.{n}", each["name"], each) for n, each in enumerate(students))):
        yield from _filled(entry, f"compare.{where}", earlier(entry.get("method") or name), "its earlier default")


def _backbone_inputs(params: Any, study: Study) -> Iterator[str]:
    """Before 0.3 a backbone's own interpolation and crop share were not used, and its weights not pinned."""
    for name, model in (params.get("models") or {}).items():
        overrides = [each for each in params.get("overrides") or () if each.get("model") in (None, name)]
        for holder in (model, *(each for each in overrides if {"arch", "weights"} & each.keys())):
            arch, weights = (str(holder.get(key, model.get(key))) for key in ("arch", "weights"))
            if arch.startswith(TIMM) and weights != "random":
                keys = {"interpolation": "bilinear", "crop_share": None, "digest_in_key": False}
                yield from _filled(model, f"models.{name}", keys, "as its runs were trained")
                for tag in ambiguous_tags(arch)[:1] if weights.endswith(".safetensors") else ():
                    why = "whose normalisation it has had. If the file holds other weights, write their tag"
                    yield from _filled(holder, f"models.{name}", {"tag": tag}, why)


def _filled(holder: Any, where: str, values: dict[str, Any], why: str) -> Iterator[str]:
    for key in [key for key in values if key not in holder]:
        holder[key] = values[key]
        yield f"{where}.{key}: {json.dumps(values[key])}, {why}"


def _on_one_line(values: dict[str, Any]) -> CommentedMap:
    (mapping := CommentedMap(values)).fa.set_flow_style()
    return mapping


def _cropped(params: Any, study: Study) -> Iterator[str]:
    """Before 0.3 `fit` was `crop` by default. Photos that are only evaluated on still follow the training images."""
    with suppress(ValidationError):  # planning reports those
        trained = trained_on(checked := Params.model_validate(params))
        for name in sorted(checked.own_datasets, key=lambda name: name not in trained):
            if "fit" not in params["own_datasets"][name] and "fit" not in storage(Params.model_validate(params), name):
                params["own_datasets"][name]["fit"] = "crop"
                yield f"own_datasets.{name}.fit: crop, the earlier default. With `pad`, images would keep their edges"


# Each changes `params` in place, says what it wrote, and does nothing the second time.
STEPS: list[Callable[[Any, Study], Iterator[str]]] = [_tried_points, _method_defaults, _backbone_inputs, _cropped]


def predates_0_3(study: Study) -> bool:
    """A checkout of this repository has no pin, so its last plan tells."""
    if pin := read_pin(study):
        return pin.version.startswith("0.2.")
    return not study.is_checkout or ((study.plan / "plan.json").exists() and read_written_plan(study).format < 3)


def migrated_params(study: Study) -> tuple[str, list[str]]:
    """The text of params.yaml, and a line for each key that has been added to it."""
    params = editable(study.params)
    added = [line for step in STEPS for line in step(params, study)] if predates_0_3(study) else []
    return as_text(params), added
