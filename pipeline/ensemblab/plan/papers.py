"""The papers' protocols: how the sections `ine`, `ste` and `transfer` resolve to arms."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

from ensemblab.config.catalog import FAMILIES, METHODS, MethodInfo
from ensemblab.config.settings import Recipe
from ensemblab.config.specs import Teacher, whole_model
from ensemblab.methods import load
from ensemblab.plan.arms import ArmPlan, Cell, narrow, overlay, resolve, too_short
from ensemblab.plan.params import Params, Variant


def wanted_methods(params: Params) -> list[str]:
    """The methods to train or derive: those not skipped, and the teachers that they need."""

    def available(method: str) -> bool:
        teacher = METHODS[method].teacher
        return method not in params.skip and (teacher is None or available(teacher))

    def has_grid(method: str) -> bool:
        grid = getattr(params, METHODS[method].family)
        return bool(grid.datasets and grid.models)

    compared = {method for method, info in METHODS.items() if info.compared and has_grid(method) and available(method)}
    teachers = {METHODS[method].teacher for method in compared}
    return [method for method in METHODS if method in compared or method in teachers]


def arm_count(params: Params) -> int:
    grids = [(info, getattr(params, info.family)) for info in METHODS.values() if info.stage]
    return sum(len(g.datasets) * len(g.models) * (1 + (info.has_variants and len(g.variants))) for info, g in grids)


def arms(params: Params) -> Iterator[ArmPlan]:
    wanted = wanted_methods(params)
    for family in FAMILIES:
        grid = getattr(params, family)
        trained = [info for info in METHODS.values() if info.family == family and info.stage and info.id in wanted]
        for dataset, model in product(grid.datasets, [m for m in grid.models if whole_model(m) in params.models]):
            cell = resolve(params, dataset, model)
            for info in trained:
                for name, variant in {"": Variant(), **(grid.variants if info.has_variants else {})}.items():
                    yield PROTOCOLS[family](_arm(info, cell, name, variant))


def _arm(info: MethodInfo, cell: Cell, name: str, variant: Variant) -> ArmPlan:
    """What the three protocols share: the section's settings, the rate, and the budget's division."""
    family, method = info.family, load(str(info.code), Path())
    section = overlay(getattr(cell, family), variant)
    rated = info.id if info.id in section.rates else info.id.removesuffix("_teacher")
    lr, rate_key = cell.settings.lr, cell.written_at("lr")
    if info.has_variants and "lr" in variant.model_fields_set:
        lr, rate_key = (variant.lr, f"{family}.variants.{name}.lr") if variant.lr else (lr, rate_key)
    elif rated in section.rates:
        lr, rate_key = section.rates[rated], cell.written_at(family, "rates", rated)
    elif info.has_variants and section.lr:
        lr, rate_key = section.lr, cell.written_at(family, "lr")
    switch = cell.teacher_epochs(getattr(section, "alpha", 0.5))
    epochs = max(1, cell.budget - switch) if info.teacher else cell.budget if info.compared else switch
    run = f"{cell.dataset}/{cell.model}/{info.teacher}"
    return ArmPlan(
        info=info,
        identity={"method": info.id, "variant": name},
        method=method,
        settings=narrow(section, method.Settings),
        cell=cell,
        recipe=narrow(cell.settings, Recipe, epochs=epochs, lr=lr),
        teacher=Teacher(run=run, weights="final", epochs=switch) if info.teacher else None,
        where=f"{family}.variants.{name}" if name else family,
        rate_key=rate_key,
        tuned_as=f"{cell.dataset}/{cell.model}/{rated}" if rated != info.id else None,
        pinned=frozenset(variant.model_fields_set),
        faults=too_short(cell.budget, cell.written_at("epochs")) if info.teacher else [],
    )


def _with_recipe(arm: ArmPlan, **keys: object) -> ArmPlan:
    return replace(arm, recipe=arm.recipe.model_copy(update=keys))


def _ine(arm: ArmPlan) -> ArmPlan:
    """INE+ starts from the average of the very run that SWA's row reports, as it stood at αB."""
    cell, start = arm.cell, arm.cell.swa_start
    if arm.info.id == "swa":
        kept = {cell.teacher_epochs(share) for share in (*cell.swa.keep_at, cell.ine.alpha)}
        keep = sorted(epoch for epoch in kept if epoch >= start)
        settings = narrow(cell.swa, arm.method.Settings, start=start, swa_lr=cell.swa.lr, keep=keep, points=1)
        rate_key = f"{arm.rate_key} or {cell.written_at('swa', 'lr')}"
        return replace(arm, settings=settings, where="swa", rate_key=rate_key)
    if arm.info.id == "fge":
        if "fge" not in cell.ine.rates:
            arm = replace(_with_recipe(arm, lr=cell.fge.lr_max), rate_key=cell.written_at("fge", "lr_max"))
        return replace(arm, settings=narrow(cell.fge, arm.method.Settings), where="fge")
    if arm.info.teacher == "swa" and arm.teacher:
        switch, where = arm.teacher.epochs, f"{cell.model} on {cell.dataset}"
        late = [f"swa.start: epoch {start} is too late for {where}: INE+ needs the average at epoch {switch}"]
        teacher = arm.teacher.model_copy(update={"weights": f"epoch{switch}"})
        return replace(arm, teacher=teacher, faults=arm.faults or late * (start > switch))
    return arm


def _ste(arm: ArmPlan) -> ArmPlan:
    return _with_recipe(arm, **arm.cell.ste.model_dump(include=set(Recipe.model_fields)))


def _transfer(arm: ArmPlan) -> ArmPlan:
    cell = arm.cell
    if arm.info.id == "l2_swa":
        averaging = {"start": 2 * cell.budget // 3 + 1, "swa_lr": arm.recipe.lr / 2, "points": 1}
        arm = replace(arm, settings=narrow(cell.swa, arm.method.Settings, **averaging))
    return _with_recipe(arm, **{"weight_decay": cell.transfer.weight_decay, **arm.method.recipe_defaults})


PROTOCOLS = {"ine": _ine, "ste": _ste, "transfer": _transfer}
