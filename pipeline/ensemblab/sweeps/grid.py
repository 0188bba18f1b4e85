"""From `KEY=A,B` arguments to checked points, and what the points differ in."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from ruamel.yaml import YAML, AliasEvent
from ruamel.yaml.error import YAMLError

from ensemblab.config.numerics import require_pinned_numerics
from ensemblab.config.specs import Job, Plan
from ensemblab.errors import UserError
from ensemblab.files import write_if_changed
from ensemblab.plan.load import editable, parse_params, with_keys
from ensemblab.plan.planner import make_plan
from ensemblab.study import Study

MAX_POINTS = 256
KEY = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)
Axes = dict[str, list[Any]]


@dataclass(frozen=True)
class Point:
    """`values` has each swept key's value, and `params` is the point's params.yaml."""

    values: dict[str, Any]
    params: str
    plan: Plan

    @property
    def settings(self) -> dict[str, str]:
        return {key: as_text(value) for key, value in self.values.items()}

    @property
    def arguments(self) -> list[str]:
        """For `ensemblab set`. JSON keeps text such as `1` or `a,b` text."""
        return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in self.values.items()]

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items())


def _parse(arguments: Sequence[str]) -> Axes:
    """Values are read as in params.yaml: `1e-3` is a number, `[a,b]` a list, and quotes protect a comma."""
    axes: Axes = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        if not KEY.fullmatch(key) or not text.strip():
            raise UserError(f"`{argument}` is not KEY=A,B. For example: ine.heads=1,2,4")
        if other := next((k for k in axes if f"{k}.".startswith(f"{key}.") or key.startswith(f"{k}.")), None):
            raise UserError(f"{key} and {other} set the same thing. Give each key once, with all its values.")
        try:
            if any(isinstance(event, AliasEvent) for event in YAML(typ="safe", pure=True).parse(f"[{text}]")):
                raise ValueError("an alias")
            axes[key] = YAML(typ="safe", pure=True).load(f"[{text}]")
        except (YAMLError, ValueError, TypeError, RecursionError) as error:
            raise UserError(f"{key}: `{text}` is not a list of values. Put text with , : [ or * in quotes.") from error
        if not isinstance(axes[key], list) or not axes[key]:
            raise UserError(f"{key}: `{text}` is not a list of values.")
        if len(axes[key]) <= MAX_POINTS and any(value in axes[key][:i] for i, value in enumerate(axes[key])):
            raise UserError(f"{key}: `{text}` has a value twice.")
    return axes


def adopt(study: Study, arguments: Sequence[str]) -> None:
    """Set each KEY=VALUE in params.yaml, if the result is valid."""
    values = {}
    for key, (value, *others) in _parse(arguments).items():
        values[key] = value
        if others:
            raise UserError(f"{key}: give one value. A list is written [a,b].")
    text = with_keys(editable(study.params), values)
    parse_params(YAML(typ="safe", pure=True).load(text), study)
    write_if_changed(study.params.resolve(), text.encode())


def parse_axes(arguments: Sequence[str]) -> Axes:
    axes = _parse(arguments)
    if (count := prod(map(len, axes.values()))) > MAX_POINTS:
        raise UserError(f"This grid has {count:,} points, and the limit is {MAX_POINTS}.")
    if count < 2:
        raise UserError("A sweep needs two points or more, as in ine.heads=1,2. For one, use `dvc exp run -S`.")
    return axes


def make_points(study: Study, axes: Axes) -> list[Point]:
    """Every point is checked before any runs. One UserError lists what is wrong with them all."""
    require_pinned_numerics(study)
    base = editable(study.params)
    points: list[Point] = []
    faults: dict[str, list[str]] = {}
    for values in product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        settings = {key: as_text(value) for key, value in chosen.items()}
        text = with_keys(base, chosen)
        try:
            plan = make_plan(parse_params(YAML(typ="safe", pure=True).load(text), study), study)
            points.append(Point(chosen, text, plan))
        except UserError as error:
            for line in str(error).splitlines()[1:] or [str(error)]:
                faults.setdefault(line.strip(), []).append(" ".join(map("=".join, settings.items())))
    if faults:
        lines = [f"{at[0]}{f' and {len(at) - 1} more' * (len(at) > 1)}: {fault}" for fault, at in faults.items()]
        raise UserError("\n  ".join(["Nothing was run, because some points are not valid:", *lines]))
    for key in axes:
        if len(axes[key]) > 1 and not _matters(key, points):
            raise UserError(
                f"{key} changes no job, so its points would all be the same. "
                "An entry of `overrides` or `variants` may shadow it, or no method that is trained reads it."
            )
    return points


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def affected_jobs(points: Sequence[Point]) -> list[Job]:
    """The jobs with a row in the tables whose settings, data or teacher differ between the points."""
    recipes = [_recipes(point.plan) for point in points]
    jobs = {job.name: job for point in points for job in point.plan.jobs if point.plan.info(job).compared}
    return [job for name, job in jobs.items() if any(other.get(name) != recipes[0].get(name) for other in recipes)]


def why_incomparable(points: Sequence[Point]) -> str | None:
    """Validation scores can be ranked only if they are for the same rows, on the same images."""
    affected = affected_jobs(points)
    names, used = {job.name for job in affected}, {job.dataset for job in affected}
    if any(not names <= {job.name for job in point.plan.jobs} for point in points):
        return "the points differ in which methods, models, data sets or seeds they train"
    alike = {"size", "train_images"}  # these leave the validation images as they are
    splits = [[data.model_dump(exclude=alike) for data in p.plan.datasets if data.name in used] for p in points]
    if any(split != splits[0] for split in splits):
        return "the points hold out different images for validation"
    return None


def why_overruled(points: Sequence[Point]) -> str | None:
    """That tuning chooses a setting that the points differ in, so that a point's runs need not have its value."""
    first: dict[tuple[str, str], set[str]] = {}
    for search in (search for point in points for search in point.plan.searches):
        for name in search.space:
            first.setdefault((search.arm, name), set()).add(as_text(search.points[0][name]))
    if not (names := list(dict.fromkeys(name for (_, name), values in first.items() if len(values) > 1))):
        return None
    pins = ", ".join(f"{name}: pinned" for name in names)
    return (
        f"Tuning chooses {' and '.join(names)}, so a swept value is only its first trial, and the runs may have "
        f"another. To keep it, set tuning.ranges.all to {{{pins}}}."
    )


def _matters(key: str, points: Sequence[Point]) -> bool:
    lines: dict[tuple[str, ...], list[Point]] = {}
    for point in points:
        lines.setdefault(tuple(value for other, value in point.settings.items() if other != key), []).append(point)
    return any(map(affected_jobs, lines.values()))


def _recipes(plan: Plan) -> dict[str, object]:
    """All that each job's result depends on. Which of SWA's averages are also saved is no part of that."""
    data = {spec.name: spec for spec in plan.datasets}
    tried = {arm: search.digest for search in plan.searches for arm in search.heirs}
    specs = {job.name: job.model_dump(exclude=None if job.arm else {"settings": {"keep"}}) for job in plan.jobs}
    own = {job.name: (specs[job.name], data[job.dataset], tried.get(job.folder)) for job in plan.jobs}
    return {job.name: (own[job.name], job.teacher and own[job.teacher.run]) for job in plan.jobs}
