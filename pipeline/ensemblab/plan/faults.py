"""Mistakes in params.yaml, each as one line that starts with its key."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel
from pydantic_core import ErrorDetails


def unknown(key: str, name: str, known: Iterable[str]) -> str:
    known = list(known)
    nearest = get_close_matches(name, known, n=1)
    hint = f"Did you mean `{nearest[0]}`?" if nearest else f"The choices are: {', '.join(known) or 'none yet'}"
    return f"{key}: `{name}` is unknown. {hint}"


def describe(details: Iterable[ErrorDetails], schema: type[BaseModel], also: Iterable[str] = ()) -> list[str]:
    """A line for each key that `schema` refused. `also` are keys that may stand beside its own."""
    return list(dict(_describe(detail, schema, also) for detail in details).values())


def location(detail: ErrorDetails) -> list[Any]:
    """Where the error is, without the names that pydantic gives to the branches of a union."""
    path = list(detail["loc"])
    if len(path) > 1 and re.search(r"\[.+\]|^constrained-", str(path[-1])) and path[-1] != "[key]":
        return path[:-1]
    return path[:3] if path[2:3] == ["args"] else path


def _describe(detail: ErrorDetails, schema: type[BaseModel], also: Iterable[str]) -> tuple[str, str]:
    path = location(detail) or ["settings"]
    key = ".".join(str(part) for part in path if part != "[key]")
    shown = repr(detail["input"])[:60]
    if detail["type"] == "extra_forbidden":
        known = [*_keys_at(schema, path[:-1]), *also]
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


def _keys_at(model: type[BaseModel], path: list[Any]) -> list[str]:
    parts = iter(path)
    for part in parts:
        annotation = model.model_fields[part].annotation
        candidates = (annotation, *get_args(annotation))
        model = next(kind for kind in candidates if isinstance(kind, type) and issubclass(kind, BaseModel))
        if getattr(annotation, "__origin__", None) in (dict, list):
            next(parts)
    return list(model.model_fields)
