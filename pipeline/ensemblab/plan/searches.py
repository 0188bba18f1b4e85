"""Lay out the trials: as many for every arm, each in its own range (the protocol of Dahl et al., 2023)."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from pydantic import JsonValue, ValidationError
from torch.quasirandom import SobolEngine

from ensemblab.config.search import Range, Space, value_at
from ensemblab.config.settings import Recipe
from ensemblab.config.specs import TUTOR, Job, Search
from ensemblab.errors import UserError
from ensemblab.plan.arms import ArmPlan
from ensemblab.plan.faults import describe, unknown
from ensemblab.plan.params import Params

SEED = 2**32 - 1  # of every trial, and refused for the reported runs
REACH = 10  # the rate is searched from the written one divided by this, to it times this
Point = dict[str, JsonValue]


def searched(arms: list[ArmPlan]) -> dict[str, ArmPlan]:
    """By folder. A teacher is not searched apart from the arm whose shorter run it is, if the study has that."""
    found = {arm.folder: arm for arm in arms if not arm.tutor}
    for arm in arms:
        found.setdefault(arm.tutor or arm.folder, arm)
    return {folder: arm for folder, arm in found.items() if arm.method.tuned}


def space(arm: ArmPlan, folder: str, params: Params) -> dict[str, Space]:
    """The method's ranges, then the user's: for all, for its method, for the arm.

    What defines a variant is tuned only by a range under the arm's own name. The rate always is.
    """
    lr, own = arm.recipe.lr, folder.rpartition("/")[2]
    found: dict[str, Space] = {"lr": Range(float(f"{lr / REACH:.6g}"), float(f"{lr * REACH:.6g}"), log=True)}
    found |= {name: values for name, values in arm.method.search.items() if name not in arm.pinned}
    for name in _names(arm, folder):
        for setting, written in params.tuning.ranges.get(name, {}).items():
            if written is None:
                found.pop(setting, None)
            elif name != own and setting in arm.pinned - {"lr"}:
                continue
            elif name != "all" or setting in (*Recipe.model_fields, *arm.method.Settings.model_fields):
                found[setting] = written
    return found


def _names(arm: ArmPlan, folder: str) -> list[str]:
    return list(dict.fromkeys(["all", arm.identity["method"], folder.rpartition("/")[2]]))


def points(arm: ArmPlan, ranges: dict[str, Space], count: int) -> list[Point]:
    """First the settings as written, then Sobol's sequence after its corner and centre. More points extend fewer."""
    written = arm.recipe.model_dump() | arm.settings.model_dump(mode="json")
    found: list[Point] = [{name: written[name] for name in ranges}]
    for shares in SobolEngine(len(ranges)).draw(2 + 8 * count)[2:].tolist():
        point = {name: value_at(ranges[name], share) for name, share in zip(ranges, shares, strict=True)}
        if point not in found and len(found) < count:
            found.append(point)
    for point in found:
        if isinstance(lr := point.get("lr"), float | int):
            following = [name for name in arm.method.rate_settings if written[name] and name not in ranges]
            scale = lr / arm.recipe.lr
            point |= {
                name: written[name] if scale == 1 else float(f"{written[name] * scale:.3g}") for name in following
            }
    return found


def at_point(arm: ArmPlan, point: Point) -> ArmPlan:
    """Raises ValidationError."""
    recipe = {name: value for name, value in point.items() if name in Recipe.model_fields}
    settings = arm.settings.model_dump(exclude_unset=True) | {k: v for k, v in point.items() if k not in recipe}
    return replace(
        arm,
        recipe=Recipe.model_validate(arm.recipe.model_dump() | recipe),
        settings=arm.method.Settings.model_validate(settings),
    )


def lay_out(
    arms: list[ArmPlan], short: list[ArmPlan], params: Params, job_of: Callable[[ArmPlan, int], Job]
) -> tuple[list[Search], list[Job]]:
    """The searches, and the teachers of their trials. `short` are `arms` at the trials' share of the budget."""
    searches, tutors, by_folder = [], {}, {arm.folder: arm for arm in short}

    def trial(arm: ArmPlan, name: str) -> Job:
        job = job_of(arm, SEED)
        teacher = arm.teacher and arm.teacher.model_copy(update={"run": f"{arm.teacher.run}{TUTOR}/trial0"})
        return job.model_copy(update={"trial_name": name, "teacher": teacher})

    for folder, arm in searched(short).items():
        if not (ranges := space(arm, folder, params)):
            continue
        tried = points(arm, ranges, params.tuning.trials)
        trials = [trial(at_point(arm, point), f"{folder}/trial{n}") for n, point in enumerate(tried, 1)]
        heirs = [other.folder for other in (*arms, *short) if (other.tutor or other.folder) == folder]
        searches.append(Search(arm=folder, heirs=list(dict.fromkeys(heirs)), space=ranges, points=tried, trials=trials))
        if arm.teacher and (planned := trials[0].teacher):
            tutors[planned.run] = trial(by_folder[arm.teacher.run], planned.run)
    return searches, list(tutors.values())


def trial_arms(short: list[ArmPlan], params: Params) -> Iterator[ArmPlan]:
    """Every trial's arm, for its method to check. Raises a UserError with a line for each mistake in `tuning`."""
    arms, faults = searched(short), []
    known = dict.fromkeys(name for folder, arm in arms.items() for name in _names(arm, folder))
    faults += [unknown("tuning.ranges", name, known) for name in params.tuning.ranges if name not in known]
    faults += [f"seeds: {SEED} is the seed of tuning's trials, which no reported run may share"] * (
        SEED in params.seeds
    )
    for name, written in params.tuning.ranges.items():
        meant = [arm for folder, arm in arms.items() if name in _names(arm, folder)]
        settings = {key for arm in meant for key in (*Recipe.model_fields, *arm.method.Settings.model_fields)}
        for setting in written if meant else ():
            if setting == "epochs":
                faults.append(f"tuning.ranges.{name}.epochs: the budget is equal for all, and is not tuned")
            elif setting not in settings:
                faults.append(unknown(f"tuning.ranges.{name}", setting, sorted(settings - {"epochs"})))
    for folder, arm in () if faults else arms.items():
        ranges = space(arm, folder, params)
        for point in points(arm, ranges, params.tuning.trials) if ranges else ():
            where = f"tuning.ranges.{folder.rpartition('/')[2]}"
            try:
                yield replace(at_point(arm, point), where=where)
            except ValidationError as error:
                faults += [f"{where}.{line}" for line in describe(error.errors()[:1], arm.method.Settings)]
    if faults:
        raise UserError("\n".join(faults))
