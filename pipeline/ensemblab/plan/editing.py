"""Change keys of params.yaml, and keep its comments."""

import copy
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from ensemblab.errors import UserError
from ensemblab.plan.load import read_yaml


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
