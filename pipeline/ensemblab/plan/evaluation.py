"""The data sets that `evaluate` names: what it needs of them, and how they are stored."""

from collections.abc import Collection, Iterator
from typing import Any

from ensemblab.config.catalog import FAMILIES, SOURCES
from ensemblab.plan.faults import unknown
from ensemblab.plan.params import Params


def trained_on(params: Params) -> list[str]:
    grids = [getattr(params, section) for section in (*FAMILIES, "compare")]
    return list(dict.fromkeys(name for grid in grids if grid.models for name in grid.datasets))


def problems(params: Params) -> Iterator[str]:
    datasets, trained, asked = {**params.datasets, **params.own_datasets}, trained_on(params), params.evaluate
    for key, names in (("evaluate.shifted", asked.shifted), ("evaluate.ood", asked.ood)):
        for name in dict.fromkeys(names):
            if name not in datasets:
                yield unknown(key, name, datasets)
            elif names.count(name) > 1:
                yield f"{key}: `{name}` is listed twice"
            elif trained == [name] and not (names is asked.ood and datasets[name].unfamiliar):
                yield f"{key}: `{name}` is what every run trains on. Name another, or hold classes out as `unfamiliar`"
            elif params.folds and name in trained and trained != [name]:
                yield f"{key}: `{name}` is dealt into `folds`, so it has no test split. Name another data set"
            elif name not in trained and datasets[name].unfamiliar:
                yield f"{key}: `{name}` has `unfamiliar` classes, which only a data set that is trained on can hold out"
    for name in (name for name in asked.shifted if name in asked.ood):
        yield f"evaluate.ood: `{name}` is under `shifted` too, and its classes are either known or not"


def storage(params: Params, name: str) -> dict[str, Any]:
    """Fields of a data set's spec. Photos that are only evaluated on are by default stored as training's are."""
    dataset, trained = {**params.datasets, **params.own_datasets}[name], trained_on(params)
    fields: dict[str, Any] = {"unfamiliar": sorted(set(map(str, dataset.unfamiliar))), "folds": params.folds}
    fields |= {"calibration": params.decision.calibration} if params.decision and name in trained else {}
    if name in trained or name not in (*params.evaluate.shifted, *params.evaluate.ood):
        return fields
    if (own := params.own_datasets.get(name)) and not own.path.lower().endswith(".npz"):
        fields |= {key: value for key, value in _shared(params, trained).items() if key not in own.model_fields_set}
    return fields | {"evaluation_only": True, "folds": None}


def _shared(params: Params, trained: Collection[str]) -> dict[str, Any]:
    forms: list[tuple[int | None, str]] = [
        (each.size or SOURCES[each.source].size, "crop") for n, each in params.datasets.items() if n in trained
    ]
    forms += [(each.size, each.fit) for name, each in params.own_datasets.items() if name in trained]
    shared = dict(zip(("size", "fit"), forms[0], strict=True)) if len(set(forms)) == 1 else {}
    scalings = [each.intensity for name, each in params.own_datasets.items() if name in trained]
    return shared | ({"intensity": scalings[0]} if len(scalings) == 1 and isinstance(scalings[0], list) else {})
