"""Join a cross-validated study's folds: for each arm and seed, one result in which every image is tested once."""

from collections.abc import Sequence
from dataclasses import fields, replace
from statistics import fmean
from typing import Any

import numpy as np

from ensemblab.analysis.metrics import Predictions
from ensemblab.analysis.results import Result, scores_of
from ensemblab.config.folds import whole_model


def join_folds(results: Sequence[Result], count: int | None) -> list[Result]:
    """`results` are in the folds' order. A seed that lacks a fold gives none."""
    alike: dict[object, list[Result]] = {}
    for result in results:
        alike.setdefault((result.dataset, whole_model(result.model), result.arm, result.seed), []).append(result)
    return [_joined(folds) for folds in alike.values() if len(folds) == count] if count else list(results)


def _joined(folds: list[Result]) -> Result:
    """Test scores are of all images together. The rest are means over the folds."""
    first, model = folds[0], whole_model(folds[0].model)
    per_image = ("labels", "predicted", "confidence", "nll", "brier")
    arrays = {name: np.concatenate([getattr(fold.predictions, name) for fold in folds]) for name in per_image}
    sizes = [len(fold.predictions.labels) for fold in folds]
    values: dict[str, Any] = {}
    for column in fields(Result):
        each = [getattr(fold, column.name) for fold in folds]
        if column.type in (float, float | None):
            weights = None if column.name.startswith(("val_", "seconds")) else sizes
            values[column.name] = None if None in each else fmean(each, weights)
        elif column.type in (int, int | None) and None not in each:
            values[column.name] = round(fmean(each))
    values |= scores_of(Predictions(**arrays, classes=first.predictions.classes))
    for name in dict.fromkeys(name for fold in folds for name in fold.scores):
        known = [(fold.scores[name], size) for fold, size in zip(folds, sizes, strict=True) if name in fold.scores]
        values.setdefault("scores", {})[name] = fmean(*zip(*known, strict=True))
    # The data set's own images are each in one fold. Those of any other were shown to every fold.
    values["by_image"] = {
        score: {
            name: np.concatenate(each) if name == first.dataset else np.average(each, axis=0, weights=sizes)
            for name, each in ((name, [fold.by_image[score][name] for fold in folds]) for name in parts)
        }
        for score, parts in first.by_image.items()
    }
    name, runs = first.run.replace(f"/{first.model}/", f"/{model}/"), tuple(run for fold in folds for run in fold.runs)
    return replace(first, **values, model=model, run=name, runs=runs, folds=tuple(folds))
