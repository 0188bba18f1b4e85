"""What tuning may change in each arm, and its first trials. Every arm gets as many (Dahl et al., 2023)."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from pydantic import ValidationError

from ensemblab.config.keys import digest, key
from ensemblab.config.settings import ANY_RATE, UNAUGMENTED, Point, Range, Recipe, Space
from ensemblab.config.specs import TRIAL_TEACHER, Job, Search
from ensemblab.errors import UserError
from ensemblab.plan.arms import ArmPlan
from ensemblab.plan.faults import describe, unknown
from ensemblab.plan.params import Params

SEED = 2**32 - 1  # of every trial, and refused for the reported runs
STUDENT_EPOCHS = 3  # a student's trials are not shortened below this, since one epoch says little of its rate


def searched(arms: list[ArmPlan]) -> dict[str, ArmPlan]:
    """By folder. A teacher is not searched apart from the arm whose shorter run it is, if the study has that."""
    found = {arm.folder: arm for arm in arms if not arm.tuned_as}
    for arm in arms:
        found.setdefault(arm.tuned_as or arm.folder, arm)
    return {folder: arm for folder, arm in found.items() if arm.method.tuned}


def space(arm: ArmPlan, folder: str, params: Params) -> dict[str, Space]:
    """The method's ranges, then the user's: for all, for its method, for the arm. What has no effect is left out.

    What defines a variant is tuned only by a range under the arm's own name. The rate always is.
    """
    own, asked = folder.rpartition("/")[2], dict[str, Space | None]()
    for name in _names(arm, folder):
        for setting, written in params.tuning.ranges.get(name, {}).items():
            free = name == own or written is None or setting not in arm.pinned - {"lr"}
            if free and (name != "all" or setting in _written(arm)):
                asked[setting] = written
    # The user's ranges can give a setting an effect, or take it away.
    inert = [_inert(arm)]
    for point in _extremes(asked):
        with suppress(ValidationError):  # `trial_arms` reports it
            inert.append(_inert(at_point(arm, point)))
    found = {name: values for name, values in arm.method.search.items() if name not in arm.pinned.union(*inert)}
    unused = set.intersection(*inert)
    return {name: each for name, each in ({"lr": ANY_RATE} | found | asked).items() if each and name not in unused}


def _inert(arm: ArmPlan) -> set[str]:
    recipe = arm.recipe
    holds = {"nesterov": recipe.optimizer != "sgd", "pad": recipe.min_area < 1, "decay_all": not recipe.weight_decay}
    holds |= dict.fromkeys([*UNAUGMENTED, "body_lr"], True) if arm.network.frozen else {}
    return {name for name in holds if holds[name]} | set(arm.method.inert(arm.settings, recipe))


def _extremes(ranges: Mapping[str, Space | None]) -> list[Point]:
    """Each listed value, and each range's ends."""
    ends = {name: [each.low, each.high] if isinstance(each, Range) else each or [] for name, each in ranges.items()}
    return [{name: value} for name in ends for value in ends[name] if ranges[name] != ANY_RATE]


def _names(arm: ArmPlan, folder: str) -> list[str]:
    return list(dict.fromkeys(["all", arm.identity["method"], folder.rpartition("/")[2]]))


def _written(arm: ArmPlan) -> Point:
    return arm.recipe.model_dump() | arm.settings.model_dump(mode="json")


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
    searches, teachers, by_folder = dict[str, Search](), dict[str, Job](), {arm.folder: arm for arm in short}
    epochs, count = {arm.folder: arm.recipe.epochs for arm in arms}, params.tuning.trials

    def trial(arm: ArmPlan, name: str) -> Job:
        teacher = arm.teacher and arm.teacher.model_copy(update={"run": f"{arm.teacher.run}{TRIAL_TEACHER}/trial0"})
        update = {
            "trial_name": name,
            "teacher": teacher,
            "teachers": arm.job(params.seeds[0]).taught_by * (not teacher),
        }
        return job_of(arm, SEED).model_copy(update=update)

    for folder, arm in sorted(searched(short).items(), key=lambda entry: entry[1].teacher is not None):
        ranges, listed, written = space(arm, folder, params), params.tuning.points.get(folder), _written(arm)
        if not ranges and not listed:
            continue
        teacher = by_folder[arm.teacher.run] if arm.teacher else None
        taught = searches.get(teacher.tuned_as or teacher.folder) if teacher else None
        inherits = _shared(arm, teacher, taught) if teacher and taught and listed is None else []
        if teacher and listed is None and arm.recipe.epochs < (least := min(epochs[folder], STUDENT_EPOCHS)):
            arm = replace(arm, recipe=arm.recipe.model_copy(update={"epochs": least}))
        following = [own for own in arm.method.rate_settings if written[own] and own not in ranges and "lr" in ranges]
        names = [*ranges, *following, *inherits, *(name for point in listed or () for name in point)]
        first = {name: written[name] for name in names}
        points = [first, *(first | point for point in listed or ())][:count]
        search = Search(
            arm=folder,
            heirs=list(dict.fromkeys(a.folder for a in (*arms, *short) if (a.tuned_as or a.folder) == folder)),
            space=ranges,
            points=points,
            trials=[trial(at_point(arm, point), f"{folder}/trial{n}") for n, point in enumerate(points, 1)],
            count=count,
            spare=listed is None or len(listed) + 1 < count,
            following=following,
            inherits=inherits,
        )
        parts = [params.score, search.model_dump_json(exclude={"trials", "heirs"}), *map(key, search.trials)]
        if teacher and (planned := search.trials[0].teacher):
            teachers[planned.run] = trial(teacher, planned.run)
            parts += [key(teachers[planned.run]), taught.digest if taught else ""]
        searches[folder] = search.model_copy(update={"digest": digest(*parts)})
    return [searches[folder] for folder in searched(short) if folder in searches], list(teachers.values())


def _shared(student: ArmPlan, teacher: ArmPlan, taught: Search) -> list[str]:
    """What the teacher's tuning chooses, and means the same in the student, which has not been given its own value."""
    bases = {*student.method.Settings.__mro__} & {*teacher.method.Settings.__mro__}
    common = {*Recipe.model_fields, *(name for base in bases for name in getattr(base, "model_fields", ()))}
    common -= {"lr", "schedule", *student.method.rate_settings, *student.pinned}
    return [name for name in taught.space if name in common and _written(student)[name] == _written(teacher)[name]]


def trial_arms(short: list[ArmPlan], params: Params) -> Iterator[ArmPlan]:
    """Each arm at every listed value and range's end, for its method to check.

    Raises a UserError with a line for each mistake in `tuning`.
    """
    arms, faults = searched(short), []
    known = dict.fromkeys(name for folder, arm in arms.items() for name in _names(arm, folder))
    faults += [unknown("tuning.ranges", name, known) for name in params.tuning.ranges if name not in known]
    if SEED in params.seeds:
        faults.append(f"seeds: {SEED} is the seed of tuning's trials, which no reported run may share")
    for name, written in params.tuning.ranges.items():
        settings = {each for folder, arm in arms.items() if name in _names(arm, folder) for each in _written(arm)}
        for setting in written if settings else ():
            if setting == "epochs":
                faults.append(f"tuning.ranges.{name}.epochs: the budget is equal for all, and is not tuned")
            elif setting not in settings:
                faults.append(unknown(f"tuning.ranges.{name}", setting, sorted(settings - {"epochs"})))
    for folder, arm in () if faults else arms.items():
        tried = [(f"tuning.ranges.{folder.rpartition('/')[2]}", p) for p in _extremes(space(arm, folder, params))]
        for where, point in (*tried, *((f"tuning.points.{folder}", p) for p in params.tuning.points.get(folder, ()))):
            try:
                yield replace(at_point(arm, point), where=where)
            except ValidationError as error:
                faults += [f"{where}.{line}" for line in describe(error.errors()[:1], arm.method.Settings)]
            faults += [f"{where}.epochs: the budget is equal for all, and is not tuned"] * ("epochs" in point)
    if faults:
        raise UserError("\n".join(faults))
