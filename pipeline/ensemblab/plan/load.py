"""Read params.yaml, reporting all that is wrong with it at once, and change its keys without losing its comments."""

import copy
import io
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import AliasEvent

from ensemblab.errors import UserError
from ensemblab.plan.checks import problems
from ensemblab.plan.faults import describe, location
from ensemblab.plan.params import Params
from ensemblab.study import Study

MAX_BYTES = 200_000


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
    found: list[str] = []
    params = None
    try:
        params = Params.model_validate(raw)
        found += problems(params, study)
    except ValidationError as error:
        details = error.errors()
        found += describe(details, Params)
        found += _remaining_problems(raw, details, study)
    if found or params is None:
        count = f"{len(found)} problem{'s' * (len(found) > 1)}"
        raise UserError("\n  ".join([f"params.yaml has {count}:", *found]))
    return params


def _remaining_problems(raw: dict[Any, Any], details: list[ErrorDetails], study: Study) -> list[str]:
    """Run the checks between keys as well, with defaults in place of the values that were refused."""
    pruned = copy.deepcopy(raw)
    refused = [location(detail) for detail in details]
    for path in refused:
        *parents, last = path[:-1] if isinstance(path[-1], int) and len(path) > 1 else path  # a list goes whole
        with suppress(LookupError, TypeError):
            del reduce(getitem, parents, pruned)[last]
    # A missing entry would make every mention of it look wrong, and a default budget every schedule.
    if any(
        path[0] == "compare" or (len(path) <= 2 and path[0] in ("datasets", "own_datasets", "models"))
        for path in refused
    ):
        return []
    budget_unknown = any(path[0] in ("models", "overrides", "trial") or path[-1] == "alpha" for path in refused)
    with suppress(ValidationError):
        return problems(Params.model_validate(pruned), study, budget_unknown)
    return []


def editable(path: Path) -> Any:
    if not isinstance(read_yaml(path), dict):
        raise UserError(f"{path.name} must be a mapping, with keys such as `seeds` and `models`.")
    yaml = YAML()
    yaml.preserve_quotes = True
    return yaml.load(path.read_text(encoding="utf-8-sig"))


def as_text(params: Any) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.indent(sequence=4, offset=2)
    yaml.representer.ignore_aliases = lambda _: True
    yaml.representer.add_representer(type(None), lambda out, _: out.represent_scalar("tag:yaml.org,2002:null", "null"))
    yaml.dump(params, text)
    return text.getvalue()


def with_keys(params: Any, values: Mapping[str, Any]) -> str:
    """The text with each dotted key set to its value."""
    params = copy.deepcopy(params)
    for key, value in values.items():
        holder, parts = params, key.split(".")
        for depth, part in enumerate(parts, 1):
            place: Any = part
            if isinstance(holder, list) and part.isdecimal() and int(part) < len(holder):
                place = int(part)
            elif not isinstance(holder, dict):
                parent = ".".join(parts[: depth - 1])
                whole = f" It is a single value, so set it whole: '{parent}={{{part}: ...}}'"
                raise UserError(f"{key}: {parent} has no entry `{part}`." + whole * (not isinstance(holder, list)))
            if depth == len(parts):
                holder[place] = copy.deepcopy(value)
            else:
                holder = holder[place] if isinstance(holder, list) else holder.setdefault(place, {})
    return as_text(params)
