"""Join a cross-validated study's folds: for each arm and seed, one result in which every image is tested once."""

import hashlib
from collections.abc import Sequence
from dataclasses import fields, replace
from statistics import fmean
from typing import Any

import numpy as np

from ensemblab.analysis import metrics
from ensemblab.analysis.arms import grouped
from ensemblab.analysis.confidence import abstaining
from ensemblab.analysis.results import Result
from ensemblab.config.folds import fold_of, whole_model

_PER_IMAGE = ("labels", "predicted", "confidence", "nll", "brier")


def join_folds(results: Sequence[Result]) -> list[Result]:
    """`results` are in the folds' order. Those of a study without folds come back as they are."""
    alike = grouped(results, lambda each: (each.dataset, whole_model(each.model), each.arm, each.seed))
    return [_joined(folds) if fold_of(folds[0].model) else folds[0] for folds in alike.values()]


def _joined(folds: list[Result]) -> Result:
    """Scores are of all images together. Costs and validation scores are one fold's, on average."""
    first, model = folds[0], whole_model(folds[0].model)
    arrays = {name: np.concatenate([getattr(fold.predictions, name) for fold in folds]) for name in _PER_IMAGE}
    predictions = metrics.Predictions(**arrays, classes=first.predictions.classes)
    sizes = [len(fold.predictions.labels) for fold in folds]
    values: dict[str, Any] = {}
    for column in fields(Result):
        each = [getattr(fold, column.name) for fold in folds]
        if column.type in (float, float | None):
            weights = None if column.name.startswith(("val_", "seconds")) else sizes
            values[column.name] = None if None in each else fmean(each, weights)
        elif column.type in (int, int | None) and None not in each:
            values[column.name] = round(fmean(each))
    values |= {
        "accuracy": predictions.accuracy,
        "balanced_accuracy": metrics.balanced_accuracy(predictions),
        "ece": metrics.ece(predictions),
        **abstaining(predictions),
    }
    return replace(
        first,
        **values,
        model=model,
        run=first.run.replace(first.model, model, 1),
        uid=hashlib.sha256(" ".join(fold.uid for fold in folds).encode()).hexdigest()[:32],
        runs=tuple(run for fold in folds for run in fold.runs),
        predictions=predictions,
        folds=tuple(folds),
    )
