"""What a ranking by confidence is worth: for abstaining, and for telling unfamiliar images from familiar ones."""

import numpy as np

from ensemblab.analysis.metrics import Floats, Predictions


def risks(predictions: Predictions) -> Floats:
    """The error rate among the 1, 2, ... n most confident answers. Equally confident ones share their errors."""
    _, tie, counts = np.unique(-predictions.confidence, return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(tie, ~predictions.correct) / counts, counts)
    return np.asarray(errors.cumsum() / np.arange(1, len(errors) + 1))


def abstaining(predictions: Predictions) -> dict[str, float]:
    """The area under the risk-coverage curve, and the accuracy in percent at two coverages."""
    curve = risks(predictions)
    covered = {f"accuracy_at_{share}": 100 * (1 - float(curve[_least(share, len(curve)) - 1])) for share in (80, 95)}
    return {"aurc": float(curve.mean()), **covered}


def placements(these: Floats, those: Floats) -> Floats:
    """For each of `these`, the share of `those` that it exceeds, ties counting half. Their mean is the AUROC."""
    ordered = np.sort(those)
    return np.asarray((ordered.searchsorted(these, "left") + ordered.searchsorted(these, "right")) / (2 * len(those)))


def false_positives(familiar: Floats, unfamiliar: Floats) -> float:
    """The share of unfamiliar images that pass the highest threshold which 95% of the familiar ones pass."""
    return float((unfamiliar >= np.sort(familiar)[-_least(95, len(familiar))]).mean())


def _least(percent: int, count: int) -> int:
    return -(-percent * count // 100)
