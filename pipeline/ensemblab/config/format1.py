"""A job of format 1 had a field for each of the papers' methods, where it now has `settings`."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field

from ensemblab.config.methods import METHODS
from ensemblab.config.settings import Recipe

_INE = "heads split head_init objective noise strength reduction temperature mix scale"
SECTIONS = {  # each field's keys, and the setting that each has become
    "ine": {name: name for name in _INE.split()},
    "l2sp": {"sp_body": "sp_body", "sp_head": "sp_head"},
    "swa": {"start": "start", "lr": "swa_lr", "keep": "keep", "evaluate_every": "evaluate_every"},
    "fge": {"cycle": "cycle", "lr_min": "lr_min"},
    "ste": {name: name for name in ("decay", "restore_best", "dropout", "members", "p")},
}
_UNUSED = {"dense": ("dropout", "members", "p"), "dropout": ("members", "p")}


class Section(BaseModel, extra="allow", frozen=True):
    """One of those fields, as programs written for format 1 read it."""


class Averaging(Section, frozen=True):
    start: int
    lr: float
    keep: list[int] = Field(default_factory=list)
    evaluate_every: int = 5


def migrated(job: dict[str, Any]) -> dict[str, Any]:
    if not SECTIONS.keys() & job.keys():
        return job
    method, settings = job.get("method", ""), dict[str, Any]()
    for field, names in SECTIONS.items():
        settings |= {names.get(key, key): value for key, value in dict(job.get(field) or {}).items()}
    for name in (*_UNUSED.get(method, ()), "lr_max"):  # that is the recipe's rate
        settings.pop(name, None)
    code = {"code": METHODS[method].code} if method in METHODS else {}
    return {key: value for key, value in job.items() if key not in SECTIONS} | code | {"settings": settings}


def changes(update: Mapping[str, Any], settings: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """The changes to a job that a change to those fields stands for."""
    found = {key: value for key, value in update.items() if key not in SECTIONS}
    for field in SECTIONS.keys() & update.keys():
        given = dict(update[field] or {})
        renamed = {new: given[old] for old, new in SECTIONS[field].items() if old in given and new in settings}
        found["settings"] = found.get("settings", settings) | renamed
        if "lr_max" in given:
            found["recipe"] = found.get("recipe", recipe).model_copy(update={"lr": given["lr_max"]})
    return found


def section(field: str, settings: dict[str, Any], lr: float) -> Section | None:
    """`lr` is the recipe's."""
    found = {old: settings[new] for old, new in SECTIONS[field].items() if new in settings}
    rest: dict[str, dict[str, Any]] = {"fge": {"lr_max": lr}, "ste": {"members": 1, "p": 0.0, "dropout": 0.0}}
    return Section(**rest.get(field, {}) | found) if found else None
