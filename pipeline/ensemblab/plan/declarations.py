"""Mistakes in a user's method that would otherwise pass in silence."""

import inspect
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import ValidationError

from ensemblab.config.own_networks import python_files
from ensemblab.config.settings import Range, Recipe
from ensemblab.config.source import SourceTree
from ensemblab.plan.faults import describe, unknown
from ensemblab.plan.params import StudentEntry
from ensemblab.study import Study
from ensemblab.training.method import Method

KNOWN = [name for name in (*Method.__annotations__, *vars(Method)) if not name.startswith("_")]
SCHEDULES = [name for name in get_args(Recipe.model_fields["schedule"].annotation) if name != "auto"]
# What other libraries call these, or what one might guess. Nothing would ever read them.
MEANT = {
    "teacher": "starts_from",
    "training_step": "loss",
    **dict.fromkeys(("after_step", "on_step", "on_step_end", "step_end", "post_step"), "end_step"),
    **dict.fromkeys(("after_epoch", "on_epoch", "on_epoch_end", "epoch_end"), "end_epoch"),
}


def declared(method: type[Method]) -> dict[str, Any]:
    """What the user's own classes define, its bases among them."""
    own = [kind for kind in method.__mro__ if kind.__module__.partition(".")[0] not in ("ensemblab", "builtins")]
    return {name: value for kind in reversed(own) for name, value in vars(kind).items()}


def misplaced(module: str, study: Study) -> Iterator[str]:
    """A stage could import these, but not as the code that the run's key and its export hold."""
    own, outer = SourceTree(study.methods, study.networks), SourceTree(study.root)
    for name in sorted(name for name in own.reach(module) if outer.module(name) and not own.module(name)):
        yield (
            f"`{name}` is imported from the study's top folder, where no edit is noticed and no export reaches. "
            "Keep it in methods/ or networks/, and import it without that folder's name"
        )
    ours, theirs = (
        {path.relative_to(folder).parts[0].removesuffix(".py") for path in python_files(folder)} - {"__init__"}
        for folder in (study.methods, study.networks)
    )
    for name in sorted(ours & theirs):
        yield f"methods/ and networks/ both have a module `{name}`, and Python would take one for the other. Rename one"


def mistakes(method: type[Method]) -> Iterator[str]:
    for name, value in declared(method).items():
        if name in KNOWN and inspect.isfunction(hook := vars(Method).get(name)):
            wanted = list(inspect.signature(hook).parameters)
            try:
                inspect.signature(value).bind(*wanted)
            except TypeError:
                yield f"`{name}` must be a method that takes ({', '.join(wanted)})"
        elif name not in KNOWN and not name.startswith("_") and not _inherited(method, name):
            for meant in filter(None, [MEANT.get(name) or next(iter(get_close_matches(name, KNOWN, 1, 0.88)), "")]):
                yield f"nothing reads `{name}`. Did you mean `{meant}`? If not, start its name with _"
    if not (isinstance(method.Settings, type) and issubclass(method.Settings, Method.Settings)):
        yield "`Settings` must derive from Method.Settings"
    elif taken := sorted(method.Settings.model_fields.keys() & StudentEntry.model_fields.keys()):
        yield f"its setting `{taken[0]}` has the name of a key that every arm has. Rename it"
    else:
        yield from _search_mistakes(method)
    if not isinstance(label := getattr(method, "label", "text"), str) or not label:
        yield "`label` must be text"
    for name in ("capturable", "tuned", "budgeted", "can_teach"):
        if not isinstance(getattr(method, name, False), bool):
            yield f"`{name}` must be True or False"
    if method.auto_schedule not in SCHEDULES:
        yield unknown("auto_schedule", str(method.auto_schedule), SCHEDULES)
    if not isinstance(method.starts_from, str | None):
        yield "`starts_from` must be the name of a method or of an arm"
    if not isinstance(method.baselines, tuple | list) or not all(isinstance(name, str) for name in method.baselines):
        yield '`baselines` must be a tuple of names, such as ("swa",)'
    yield from _recipe_mistakes(method.recipe_defaults)


def _inherited(method: type[Method], name: str) -> bool:
    return any(name in vars(kind) for kind in method.__mro__ if kind.__module__.startswith("ensemblab."))


def _search_mistakes(method: type[Method]) -> Iterator[str]:
    settings = list(method.Settings.model_fields)
    if not isinstance(method.rate_settings, tuple | list) or any(name not in settings for name in method.rate_settings):
        yield "`rate_settings` must be a tuple of its settings' names"
    spaces = method.search.values() if isinstance(method.search, Mapping) else [None]
    if not all(space and isinstance(space, Range | list) for space in spaces):
        yield '`search` must map settings to lists of values or to ranges, such as {"amount": [0.1, 0.2]}'
        return
    known = [*settings, *(name for name in Recipe.model_fields if name != "epochs")]
    yield from (unknown("search", str(name), known) for name in method.search if name not in known)


def _recipe_mistakes(defaults: object) -> list[str]:
    if not isinstance(defaults, Mapping) or "epochs" in defaults:
        return ["`recipe_defaults` must map keys of the recipe to values, and leave the budget, `epochs`, alone"]
    try:
        Recipe.model_validate(dict(defaults))
    except ValidationError as error:
        return [f"recipe_defaults.{line}" for line in describe(error.errors(), Recipe)]
    return []
