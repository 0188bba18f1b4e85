"""Mistakes in a user's method that would otherwise pass in silence."""

import inspect
from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from pydantic import ValidationError

from ensemblab.config.settings import Recipe
from ensemblab.plan.faults import describe
from ensemblab.plan.params import StudentEntry
from ensemblab.training.method import Method

KNOWN = [name for name in (*Method.__annotations__, *vars(Method)) if not name.startswith("_")]
# What other libraries call these, or what one might guess. Nothing would ever read them.
MEANT = {
    "teacher": "starts_from",
    "training_step": "loss",
    **dict.fromkeys(("after_step", "on_step", "on_step_end", "step_end", "post_step"), "end_step"),
    **dict.fromkeys(("after_epoch", "on_epoch", "on_epoch_end", "epoch_end"), "end_epoch"),
}


def mistakes(method: type[Method]) -> Iterator[str]:
    own = [kind for kind in method.__mro__ if kind.__module__.partition(".")[0] not in ("ensemblab", "builtins")]
    for name, value in ((name, value) for kind in own for name, value in vars(kind).items()):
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
    if not isinstance(label := getattr(method, "label", "text"), str) or not label:
        yield "`label` must be text"
    if not isinstance(getattr(method, "capturable", False), bool):
        yield "`capturable` must be True or False"
    if not isinstance(method.starts_from, str | None):
        yield "`starts_from` must be the name of a method or of an arm"
    if not isinstance(method.baselines, tuple | list) or not all(isinstance(name, str) for name in method.baselines):
        yield '`baselines` must be a tuple of names, such as ("swa",)'
    yield from _recipe_mistakes(method.recipe_defaults)


def _inherited(method: type[Method], name: str) -> bool:
    return any(name in vars(kind) for kind in method.__mro__ if kind.__module__.startswith("ensemblab."))


def _recipe_mistakes(defaults: object) -> list[str]:
    if not isinstance(defaults, Mapping) or "epochs" in defaults:
        return ["`recipe_defaults` must map keys of the recipe to values, and leave the budget, `epochs`, alone"]
    try:
        Recipe.model_validate(dict(defaults))
    except ValidationError as error:
        return [f"recipe_defaults.{line}" for line in describe(error.errors(), Recipe)]
    return []
