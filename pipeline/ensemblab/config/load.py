"""Read params.yaml, and report everything that is wrong with it at once."""

import copy
from contextlib import suppress
from difflib import get_close_matches
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import AliasEvent

from ensemblab.config.checks import problems
from ensemblab.config.methods import FAMILIES
from ensemblab.config.params import Params
from ensemblab.errors import UserError
from ensemblab.study import Study

MAX_BYTES = 200_000
# DVC expands dvc.yaml before any stage runs, so these can have no default.
READ_BY_DVC = [f"{family}.{axis}" for family in FAMILIES for axis in ("datasets", "models")]


def load_params(study: Study) -> Params:
    return parse_params(read_yaml(study.params), study)


def read_yaml(path: Path) -> Any:
    """YAML 1.2, as DVC reads and writes it: `1e-3` is a number."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path.name} is larger than the limit of {MAX_BYTES:,} bytes.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        for event in YAML(typ="safe", pure=True).parse(text):
            if isinstance(event, AliasEvent):
                raise UserError(
                    f"{path.name}, line {event.start_mark.line + 1}: write *{event.anchor} out in full. "
                    "YAML anchors silently break `dvc exp run -S`; `overrides` shares settings instead."
                )
        return YAML(typ="safe", pure=True).load(text)
    except UnicodeDecodeError as error:
        raise UserError(f"{path.name} is not UTF-8. Save it again with that encoding.") from error
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path.name} is not valid YAML: {error}") from error


def parse_params(raw: Any, study: Study) -> Params:
    """Validate the content of params.yaml. One UserError lists every problem, each with its key."""
    if not isinstance(raw, dict):
        raise UserError("params.yaml must be a mapping, with keys such as `seeds` and `models`.")
    found = [f"{key}: missing. dvc.yaml reads it; write [] for none" for key in READ_BY_DVC if _lacks(raw, key)]
    params = None
    try:
        params = Params.model_validate(raw)
        found += problems(params, study)
    except ValidationError as error:
        details = error.errors()
        found += dict(map(_describe, details)).values()
        found += _remaining_problems(raw, details, study)
    if found or params is None:
        count = f"{len(found)} problem{'s' * (len(found) > 1)}"
        raise UserError("\n  ".join([f"params.yaml has {count}:", *found]))
    return params


def _lacks(raw: dict[Any, Any], key: str) -> bool:
    family, axis = key.split(".")
    section = raw.get(family, {})
    return isinstance(section, dict) and axis not in section


def _remaining_problems(raw: dict[Any, Any], details: list[ErrorDetails], study: Study) -> list[str]:
    """Run the checks between keys as well, with defaults in place of the values that were refused."""
    pruned = copy.deepcopy(raw)
    refused = [_path(detail) for detail in details]
    for path in refused:
        *parents, last = path[:-1] if isinstance(path[-1], int) and len(path) > 1 else path  # a list goes whole
        with suppress(LookupError, TypeError):
            del reduce(getitem, parents, pruned)[last]
    # A missing entry would make every mention of it look wrong, and a default budget every schedule.
    if any(len(path) <= 2 and path[0] in ("datasets", "own_datasets", "models") for path in refused):
        return []
    budget_unknown = any(path[0] in ("models", "overrides", "trial") or path[-1] == "alpha" for path in refused)
    with suppress(ValidationError):
        return problems(Params.model_validate(pruned), study, budget_unknown)
    return []


def _path(detail: ErrorDetails) -> list[Any]:
    """Where the error is, without the names that pydantic gives to the branches of a union."""
    path = list(detail["loc"])
    if path[-3:-1] == ["swa", "start"]:
        return path[:-1]
    return path[:3] if path[2:3] == ["args"] else path


def _describe(detail: ErrorDetails) -> tuple[str, str]:
    path = _path(detail)
    key = ".".join(str(part) for part in path if part != "[key]")
    shown = repr(detail["input"])[:60]
    if detail["type"] == "extra_forbidden":
        known = _keys_at(path[:-1])
        nearest = get_close_matches(str(path[-1]).lower(), known, n=1, cutoff=0.5)
        hint = f"Did you mean `{nearest[0]}`?" if nearest else f"The keys here are {', '.join(known)}"
        return key, f"{key}: unknown key. {hint}"
    if detail["type"] == "missing":
        return key, f"{key}: missing"
    if path[-1] == "[key]":
        return key, f"{key}: a name must be text. Put {shown} in quotes"
    if detail["type"] in ("model_type", "dict_type"):
        return key, f"{key}: should be a mapping ({{}} for an empty one), not {shown}"
    return key, f"{key}: {detail['msg'].removeprefix('Input ')}, not {shown}"


def _keys_at(path: list[Any]) -> list[str]:
    model: type[BaseModel] = Params
    parts = iter(path)
    for part in parts:
        annotation = model.model_fields[part].annotation
        candidates = (annotation, *get_args(annotation))
        model = next(kind for kind in candidates if isinstance(kind, type) and issubclass(kind, BaseModel))
        if getattr(annotation, "__origin__", None) in (dict, list):
            next(parts)
    return list(model.model_fields)
