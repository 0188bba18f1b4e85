"""A result's scores on shifted and unfamiliar images, from its predictions in evaluation/."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ensemblab.analysis.metrics import Floats, Predictions, ece, false_positives, placements
from ensemblab.analysis.results import Result
from ensemblab.config.sections import CORRUPTIONS, SEVERITIES
from ensemblab.config.specs import Plan
from ensemblab.errors import UserError
from ensemblab.runs.predictions import StoredPredictions, TestSet, planned_test_sets, read_predictions
from ensemblab.study import Study

Arrays = Mapping[str, NDArray[Any]]
# Each ranks familiar images high, and has its ending in a score's name.
_DETECTORS = {"confidence": (1, ""), "entropy": (-1, "_entropy"), "information": (-1, "_information")}


def with_evaluation(study: Study, plan: Plan, results: Sequence[Result]) -> list[Result]:
    """Refuses if a result lacks predictions, or has those of other weights or images."""
    test_sets, evaluated = planned_test_sets(study, plan), []
    for result in results:
        found = {test_set: _predictions(study, result, test_set) for test_set in test_sets.get(result.dataset, ())}
        evaluated.append(_scored(result, found) if found else result)
    return evaluated


def _predictions(study: Study, result: Result, test_set: TestSet) -> StoredPredictions:
    path = test_set.file(study, result.run)
    if (predictions := read_predictions(path, test_set.key(result.uid))) is None:
        raise UserError(f"{path} is missing, damaged or out of date. Run `dvc repro`, or `dvc repro -f -s evaluate`.")
    return predictions


def _scored(result: Result, found: Mapping[TestSet, StoredPredictions]) -> Result:
    (_, clean), *others = found.items()
    scores: dict[str, float] = {}
    parts: dict[str, dict[str, Floats]] = {}
    for test_set, arrays in ((each, stored.arrays) for each, stored in others if each.kind != "ood"):
        right, image = 100.0 * (arrays["predicted"] == arrays["labels"]), arrays["image"]
        if test_set.kind == "shift":
            scores |= _under_corruption(arrays)
            for name, values in (("shift_accuracy", right), ("shift_nll", arrays["nll"])):
                parts[name] = {test_set.dataset: np.bincount(image, values) / np.bincount(image)}
        else:
            scores |= {f"shifted_{name}.{test_set.dataset}": value for name, value in _quality(arrays).items()}
            by_image = np.full(image.max() + 1, np.nan)  # those of held-out classes were not shown
            by_image[image] = right
            parts[f"shifted_accuracy.{test_set.dataset}"] = {test_set.dataset: by_image}
    if unfamiliar := {each.dataset: stored.arrays for each, stored in others if each.kind == "ood"}:
        scores |= _detection(clean.arrays, unfamiliar)
        parts["ood_auroc"] = _placements(result.dataset, clean.arrays, unfamiliar)
    return replace(
        result,
        flops_inference=result.flops_inference or clean.notes["flops_inference"],
        scores=scores | {"latency_ms": clean.notes["latency_ms"]},
        by_image=parts,
        timed_on=f"{clean.notes['device']}, {clean.notes['threads']} thread{'s' * (clean.notes['threads'] != 1)}",
    )


def _quality(arrays: Arrays, rows: NDArray[np.bool_] | slice = slice(None)) -> dict[str, float]:
    predictions = Predictions(arrays["labels"][rows], arrays["predicted"][rows], arrays["confidence"][rows], classes=0)
    return {"accuracy": predictions.accuracy, "nll": float(arrays["nll"][rows].mean()), "ece": ece(predictions)}


def _under_corruption(arrays: Arrays) -> dict[str, float]:
    """ECE is taken at each severity, or too little confidence at one would make up for too much at another."""
    levels = {severity: _quality(arrays, arrays["severity"] == severity) for severity in SEVERITIES}
    scores = {f"shift_{name}": fmean(level[name] for level in levels.values()) for name in levels[SEVERITIES[0]]}
    scores |= {f"shift_accuracy_{severity}": level["accuracy"] for severity, level in levels.items()}
    for kind in np.unique(arrays["corruption"]):
        scores[f"shift_accuracy_{CORRUPTIONS[kind]}"] = _quality(arrays, arrays["corruption"] == kind)["accuracy"]
    return scores


def _detection(familiar: Arrays, unfamiliar: Mapping[str, Arrays]) -> dict[str, float]:
    """The means over the unfamiliar sets, and where there are several, each one's own."""
    each = {name: dict(_detected(familiar, arrays)) for name, arrays in unfamiliar.items()}
    means = {score: fmean(found[score] for found in each.values()) for score in next(iter(each.values()))}
    apart = {f"{score}.{name}": value for name, found in each.items() for score, value in found.items()}
    return means | apart if len(each) > 1 else means


def _detected(familiar: Arrays, unfamiliar: Arrays) -> Iterator[tuple[str, float]]:
    for detector, (sign, ending) in _DETECTORS.items():
        if detector in familiar:
            known, strange = sign * familiar[detector], sign * unfamiliar[detector]
            yield f"ood_auroc{ending}", float(placements(known, strange).mean())
            yield f"ood_fpr95{ending}", false_positives(known, strange)


def _placements(dataset: str, familiar: Arrays, unfamiliar: Mapping[str, Arrays]) -> dict[str, Floats]:
    """Each image's pull on the mean AUROC (DeLong et al., 1988). Held-out classes go under the empty name."""
    known, strange = familiar["confidence"], {name: arrays["confidence"] for name, arrays in unfamiliar.items()}
    pulls = {"" if key == dataset else key: placements(-each, -known) / len(strange) for key, each in strange.items()}
    return {dataset: np.mean([placements(known, each) for each in strange.values()], axis=0), **pulls}
