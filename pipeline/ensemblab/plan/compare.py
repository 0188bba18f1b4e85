"""How the section `compare` resolves to arms: any methods, each with its own settings and recipe."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from pydantic import ValidationError

from ensemblab.config.catalog import METHODS, PLAIN, MethodInfo
from ensemblab.config.settings import Recipe, Settings
from ensemblab.config.specs import OWN, Teacher, whole_model
from ensemblab.errors import UserError
from ensemblab.methods import built_in, load
from ensemblab.methods.sgd import Plain, Sgd
from ensemblab.methods.transfer import L2
from ensemblab.plan.arms import ArmPlan, Cell, narrow, overlay, resolve, teacher_epochs, too_short
from ensemblab.plan.declarations import declared, misplaced, mistakes
from ensemblab.plan.faults import describe, unknown
from ensemblab.plan.papers import wanted_methods
from ensemblab.plan.params import ArmEntry, Params, StudentEntry
from ensemblab.study import Study
from ensemblab.training.method import Method

ENSEMBLE = next(info for info in METHODS.values() if info.pools == "seeds")
LEARNERS, CAN_LEARN = ("distillation:Distillation", "ine:Ine"), "distillation, ine and own students"
PAPERS_SWA = ("swa", "l2_swa")
OWN_METHOD = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*:[A-Za-z_]\w*", re.ASCII)


@dataclass(frozen=True)
class ResolvedEntry:
    """An entry of `arms` or `students`, with its method found and its settings checked."""

    name: str
    where: str
    entry: ArmEntry
    method: type[Method]
    code: str
    settings: Settings

    @property
    def method_name(self) -> str:
        return self.entry.method or self.name

    @property
    def label(self) -> str:
        stock = self.name == self.method_name or self.code.startswith(OWN)
        return self.entry.label or (vars(self.method).get("label") if stock else None) or self.name

    @property
    def teacher(self) -> str | None:
        """The arm or method whose weights it starts from."""
        if not isinstance(self.entry, StudentEntry) or self.teachers:
            return None
        return str(self.entry.teacher or self.method.starts_from or PLAIN)

    @property
    def teachers(self) -> list[str]:
        """The finished runs that it only learns from, as they are written."""
        named = getattr(self.entry, "teacher", None) or []
        return named if isinstance(named, list) else [named] * ("/" in named or named == ENSEMBLE.id)


def names(params: Params) -> list[str]:
    return [name for name, _, _ in _entries(params, skipping=False)]


def arm_count(params: Params) -> int:
    grid = params.compare
    return len(grid.datasets) * len(grid.models) * (len(names(params)) + len(grid.students))


def _entries(params: Params, skipping: bool = True) -> list[tuple[str, str, ArmEntry]]:
    """Names, keys and entries. Plain training comes first, and is added unless a joined section trains it."""
    grid = params.compare
    found = [(name, f"compare.arms.{name}", entry) for name, entry in grid.arms.items()]
    first = next((each for name in (Plain.id, Sgd.id) for each in found if each[0] == name), None)
    found = [first or (PLAIN, f"compare.arms.{PLAIN}", ArmEntry()), *(each for each in found if each is not first)]
    found += [(entry.name, f"compare.students.{index}", entry) for index, entry in enumerate(grid.students)]
    left_out = [*params.skip, *[PLAIN] * (bool(grid.joins) and not first)] if skipping else []
    return [each for each in found if each[0] not in left_out]


def _joined(params: Params) -> list[MethodInfo]:
    """The arms of the section that these join."""
    return [METHODS[name] for name in wanted_methods(params) if METHODS[name].family == params.compare.joins]


def _resolved(name: str, where: str, entry: ArmEntry, study: Study) -> ResolvedEntry:
    """Raises a UserError with a line for each mistake."""
    written = entry.method or name
    if written == ENSEMBLE.id:
        raise UserError(f"{where}: the deep ensemble trains nothing, and is made of the plain arm's seeds unasked")
    if method := built_in().get(written):
        code = f"{method.__module__.removeprefix('ensemblab.methods.')}:{method.__name__}"
    elif OWN_METHOD.fullmatch(written):
        try:
            method = load(code := OWN + written, study.root)
        except UserError as error:
            raise UserError(f"{where}.method: {error}") from error
        if faults := [*misplaced(written.partition(":")[0], study), *mistakes(method)]:
            raise UserError("\n".join(f"{where}.method: in {written}, {fault}" for fault in faults))
    else:
        raise UserError(unknown(where + ".method" * bool(entry.method), written, [*built_in(), "module:Class"]))
    try:
        return ResolvedEntry(name, where, entry, method, code, method.Settings.model_validate(entry.model_extra or {}))
    except ValidationError as error:
        lines = describe(error.errors(), method.Settings, list(type(entry).model_fields))
        raise UserError("\n".join(f"{where}.{line}" for line in lines)) from error


def _teacher(student: ResolvedEntry, params: Params, study: Study) -> ResolvedEntry:
    """An arm of that name lends its settings and recipe; else a method has its defaults, and SWA its paper's."""
    name, key = str(student.teacher), f"{student.where}.teacher"
    entries = _entries(params, skipping=False)
    listed = entries[0] if name == PLAIN else next((each for each in entries if each[0] == name), None)
    if not listed and name not in built_in() and not OWN_METHOD.fullmatch(name):
        raise UserError(unknown(key, name, [*params.compare.arms, *built_in()]))
    unlisted = ArmEntry.model_validate({"method": name} | ({"points": 1} if name in PAPERS_SWA else {}))
    teacher = _resolved(*listed or (name.rpartition(":")[2], key, unlisted), study)
    if teacher.teacher or teacher.method.starts_from:
        raise UserError(f"{key}: {name} is a student itself, and a teacher starts from the model's own weights")
    if not teacher.method.can_teach:
        raise UserError(f"{key}: {name} does not end as one plain network, which a student starts from")
    if teacher.code.startswith(OWN) and not teacher.method.build.__module__.startswith("ensemblab."):
        raise UserError(f"{key}: {name} builds a model of its own, and a student starts from the plain network")
    return teacher


def problems(params: Params, study: Study) -> Iterator[str]:
    grid, entries = params.compare, _entries(params, skipping=False)
    if (grid.arms or grid.students) and not {"datasets", "models"} <= grid.model_fields_set:
        yield "compare: list its `datasets` and `models`; [] trains nothing"
    for axis in ("datasets", "models") if grid.joins else ():
        theirs = getattr(getattr(params, str(grid.joins)), axis)
        for name in (name for name in getattr(grid, axis) if name not in theirs):
            yield f"compare.{axis}: it joins {grid.joins}, whose {axis} lack `{name}`. Add it there, or drop `joins`"
    known = [word for name, _, entry in entries for word in (name, entry.method) if word]
    known += [info.id for info in _joined(params)]
    for name, where, entry in entries:
        try:
            resolved = _resolved(name, where, entry, study)
            yield from (unknown(f"{where}.models", m, grid.models) for m in entry.models or () if m not in grid.models)
            if entry.seeds and params.second_look:
                yield f"{where}.seeds: a second look needs the same seeds for all arms"
            if resolved.teachers:
                if not (resolved.code in LEARNERS or (resolved.code.startswith(OWN) and resolved.method.starts_from)):
                    yield f"{where}.teacher: {resolved.method_name} cannot learn from other runs. {CAN_LEARN} can"
                if params.budget and any(name.endswith(ENSEMBLE.id) for name in resolved.teachers):
                    yield f"{where}.teacher: the budget decides how many seeds an ensemble has. List its runs instead"
                if "alpha" in entry.model_fields_set:
                    yield f"{where}.alpha: a student of other runs trains for the whole budget, so it takes no alpha"
            elif resolved.teacher:
                _teacher(resolved, params, study)
            elif resolved.method.starts_from:
                yield f"{where}: {resolved.method_name} continues from a teacher, so list it under compare.students"
        except UserError as error:
            yield from str(error).splitlines()
            continue
        for baseline in declared(resolved.method).get("baselines", ()):
            if baseline == ENSEMBLE.id:
                yield f"{where}.method: its baseline {baseline} is one result of all seeds, so no seed pairs with it"
            elif baseline not in known:
                yield unknown(f"{where}.method: among the arms, its baseline", baseline, dict.fromkeys(known))


def arms(params: Params, study: Study) -> Iterator[ArmPlan]:
    """`params` must have no `problems`. Students with the same teacher and share of the budget share its runs."""
    grid = params.compare
    listed = [_resolved(*entry, study) for entry in _entries(params)] if grid.datasets and grid.models else []
    ids = {each.name: _id(each.name, params) for each in listed}
    family, joined = grid.joins or "compare", _joined(params)
    plain = _entries(params, skipping=False)[0][0] if family == "compare" else ""
    for dataset, model in product(grid.datasets, [name for name in grid.models if whole_model(name) in params.models]):
        cell, teachers = resolve(params, dataset, model), set[str]()
        for each in (each for each in listed if whole_model(model) in (each.entry.models or [whole_model(model)])):
            wanted = [plain, *each.method.baselines]
            named = [name for name in wanted if name in ids]
            named += [other.name for other in listed if other.method_name in set(wanted) - {plain, *named}]
            baselines = tuple(dict.fromkeys(ids[name] for name in named if name != each.name))
            baselines += tuple(info.id for info in joined if info.plain or info.id in wanted)
            info = MethodInfo(ids[each.name], each.label, family, baselines=baselines, plain=each.name == plain)
            arm = replace(_arm(each, cell, params, info), pinned=_distinctive(each, listed), seeds=each.entry.seeds)
            if each.teachers:
                arm = replace(arm, teachers=tuple(_runs(each.teachers, cell, params)))
            elif isinstance(each.entry, StudentEntry):
                budget, teacher = arm.recipe.epochs, _teacher(each, params, study)
                switch = teacher_epochs(each.entry.alpha, budget)
                folder = f"{dataset}/{model}/{teacher.name}"
                teacher = replace(teacher, name=f"{teacher.name}-teacher{switch}", entry=_named(teacher))
                if teacher.name not in teachers:
                    teachers.add(teacher.name)
                    info = MethodInfo(teacher.name, "Teacher", family, compared=False)
                    yield replace(_lasting(_arm(teacher, cell, params, info), switch), tuned_as=folder)
                arm = replace(
                    _lasting(arm, max(1, budget - switch)),
                    info=replace(arm.info, teacher=teacher.name),
                    teacher=Teacher(run=f"{dataset}/{model}/{teacher.name}", weights="final", epochs=switch),
                    faults=too_short(budget, f"{each.where}.epochs"),
                )
            yield arm


def _runs(written: list[str], cell: Cell, params: Params) -> Iterator[str]:
    """Each is ARM, MODEL/ARM or a name from runs.csv. A student's teachers are of its own data set and fold."""
    fold, plain = cell.model.removeprefix(whole_model(cell.model)), _entries(params, skipping=False)[0][0]
    for name in written:
        parts = name.removeprefix("runs/").split("/")
        seed = [parts.pop()] if len(parts) > 1 and re.fullmatch(r"seed\d+", parts[-1]) else []
        *dataset, model, arm = [*[cell.dataset, cell.model][: max(0, 3 - len(parts))], *parts]
        folder = "/".join([*dataset, whole_model(model) + fold])
        if arm != ENSEMBLE.id:
            yield "/".join([folder, arm, *seed])
            continue
        sections = (info for info in METHODS.values() if info.plain and info.family != "ste")
        members = next((i.id for i in sections if whole_model(model) in getattr(params, i.family).models), plain)
        yield from (f"{folder}/{members}/seed{each}" for each in params.seeds)


def ensemble(params: Params) -> dict[str, MethodInfo]:
    """The deep ensemble of the plain arm's seeds, unless either is skipped or the joined section has one."""
    plain, grid = _entries(params, skipping=False)[0][0], params.compare
    members = [] if plain in params.skip else [_id(plain, params)]
    if grid.joins:
        members = [info.id for info in _joined(params) if info.plain and info.family != ENSEMBLE.family]
    if not (grid.datasets and grid.models and members) or ENSEMBLE.id in params.skip:
        return {}
    name = _id(ENSEMBLE.id, params)
    return {name: replace(ENSEMBLE, id=name, family=grid.joins or "compare", teacher=members[0])}


def _id(name: str, params: Params) -> str:
    """Its name in the report, where one of the papers' sections may have an arm of that name too."""
    return f"compare-{name}" if name in wanted_methods(params) else name


def _distinctive(each: ResolvedEntry, listed: list[ResolvedEntry]) -> frozenset[str]:
    """Its own schedule, and the settings in which its method's arms differ. Tuned, those would be one arm."""
    kin = [other.settings for other in listed if other.code == each.code]
    differ = {name for name, value in each.settings if any(getattr(other, name) != value for other in kin)}
    return frozenset(differ | (each.entry.model_fields_set & {"schedule"}))


def _named(resolved: ResolvedEntry) -> ArmEntry:
    return resolved.entry.model_copy(update={"method": resolved.method_name})


def _lasting(arm: ArmPlan, epochs: int) -> ArmPlan:
    return replace(arm, recipe=arm.recipe.model_copy(update={"epochs": epochs}))


def _baselines_recipe(method: type[Method], cell: Cell, params: Params) -> dict[str, object]:
    """Where the joined section's plain training departs from the model's recipe, so do the arms judged against it."""
    if params.compare.joins != "transfer":
        return {}
    follows = not method.starts_from and (cell.settings.schedule, method.auto_schedule) == ("auto", Plain.auto_schedule)
    return {"weight_decay": cell.transfer.weight_decay} | ({"schedule": L2.auto_schedule} if follows else {})


def _arm(each: ResolvedEntry, cell: Cell, params: Params, info: MethodInfo) -> ArmPlan:
    defaults = {**_baselines_recipe(each.method, cell, params), **each.method.recipe_defaults}
    recipe = overlay(narrow(cell.settings, Recipe, **defaults), each.entry)
    arm = ArmPlan(
        info=replace(info, stage="compare", code=each.code, budgeted=each.method.budgeted),
        identity={"method": each.method_name, "arm": each.name},
        method=each.method,
        settings=each.settings,
        cell=cell,
        recipe=recipe,
        where=each.where,
        rate_key=f"{each.where}.lr" if "lr" in each.entry.model_fields_set else cell.written_at("lr"),
        faults=[f"{each.where}.nesterov: needs a momentum above 0"] * (recipe.nesterov and not recipe.momentum),
    )
    return _lasting(arm, params.trial.cap(recipe.epochs)) if params.trial else arm
