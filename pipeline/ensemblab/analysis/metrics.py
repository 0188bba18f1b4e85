"""Metrics of one set of predictions."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ensemblab.analysis.logits import Logits, blocks
from ensemblab.runs import scores

Floats = NDArray[np.float64]
Labels = NDArray[np.int64]

BINS = 15


@dataclass(frozen=True)
class Predictions:
    """For each image: its class, the predicted class, the probability given to that, its NLL and its Brier score."""

    labels: Labels
    predicted: Labels
    confidence: Floats
    classes: int
    nll: Floats = field(default_factory=lambda: np.empty(0))
    brier: Floats = field(default_factory=lambda: np.empty(0))

    @classmethod
    def read(cls, logits: Logits, labels: Labels) -> "Predictions":
        parts = []
        for rows in blocks(logits):
            logs = scores.log_probabilities(block := logits[rows])
            probabilities, own = np.exp(logs), logs[np.arange(len(block)), labels[rows]]
            brier = np.einsum("nc,nc->n", probabilities, probabilities) - 2 * np.exp(own) + 1
            parts.append((block.argmax(axis=1), probabilities.max(axis=1), -own, brier))
        predicted, confidence, nll, brier = map(np.concatenate, zip(*parts, strict=True))
        return cls(labels, predicted, confidence, logits.shape[1], nll, brier)

    @property
    def accuracy(self) -> float:
        """In percent."""
        return 100 * int(self.correct.sum()) / len(self.labels)

    @property
    def correct(self) -> NDArray[np.bool_]:
        return np.equal(self.predicted, self.labels)


def reliability(predictions: Predictions) -> tuple[Labels, Floats, Floats]:
    """Each bin's image count, mean confidence and share of right answers. Bin i is (i/15, (i+1)/15]."""
    bins = np.clip(np.ceil(predictions.confidence * BINS).astype(np.int64) - 1, 0, BINS - 1)
    counts = np.bincount(bins, minlength=BINS)
    confidence = np.bincount(bins, predictions.confidence, BINS) / np.maximum(counts, 1)
    return counts, confidence, np.bincount(bins, predictions.correct, BINS) / np.maximum(counts, 1)


def ece(predictions: Predictions) -> float:
    """Expected calibration error, from 0 to 1."""
    counts, confidence, accuracy = reliability(predictions)
    return float((counts * np.abs(confidence - accuracy)).sum() / counts.sum())


def confusion(predictions: Predictions, among: Labels) -> Labels:
    """Image counts for the classes `among`, with true classes in rows and predicted ones in columns."""
    size, place = len(among), np.full(predictions.classes, -1)
    place[among] = np.arange(size)
    true, predicted = place[predictions.labels], place[predictions.predicted]
    kept = (true >= 0) & (predicted >= 0)
    return np.bincount(true[kept] * size + predicted[kept], minlength=size * size).reshape(size, size)


def most_confused(predictions: Predictions, count: int) -> Labels:
    """Up to `count` classes, from the commonest pairs of a true class and a wrong answer; then any that have images."""
    mistakes = np.stack([predictions.labels, predictions.predicted], axis=1)[~predictions.correct]
    pairs, times = np.unique(mistakes, axis=0, return_counts=True)
    ranked = [*pairs[np.argsort(-times, kind="stable")].ravel(), *np.unique(predictions.labels)]
    return np.array(list(dict.fromkeys(ranked))[:count])


def recall(predictions: Predictions) -> Floats:
    """In percent, for each class. NaN for a class with no image."""
    counts = np.bincount(predictions.labels, minlength=predictions.classes)
    right = np.bincount(predictions.labels, predictions.correct, predictions.classes)
    return np.where(counts > 0, 100 * right / np.maximum(counts, 1), np.nan)


def precision(predictions: Predictions) -> Floats:
    """In percent, for each class. NaN for one that is never the answer."""
    return recall(replace(predictions, labels=predictions.predicted, predicted=predictions.labels))


def balanced_accuracy(predictions: Predictions) -> float:
    """The mean recall of the classes that have images."""
    return float(np.nanmean(recall(predictions)))


def disagreement(votes: Labels) -> float | None:
    """The percentage of images on which two members differ, averaged over pairs. `votes` is (members, n)."""
    members, images = votes.shape
    differing = sum(int((votes[first + 1 :] != votes[first]).sum()) for first in range(members - 1))
    return 100 * differing / int(images * members * (members - 1) // 2) if members > 1 else None


def risks(predictions: Predictions, percents: Labels | None = None) -> Floats:
    """The error rate among the 1, 2, ... n most confident answers, or among those `percents` of the answers.

    Equally confident ones share their errors.
    """
    _, tie, counts = np.unique(-predictions.confidence, return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(tie, ~predictions.correct) / counts, counts)
    rates: Floats = errors.cumsum() / np.arange(1, len(errors) + 1)
    return rates if percents is None else rates[(percents * len(rates) - 1) // 100]


def abstaining(predictions: Predictions) -> dict[str, float]:
    """The area under the risk-coverage curve, and the accuracy in percent at two coverages."""
    at_80, at_95 = (100 * (1 - risks(predictions, np.array([80, 95])))).tolist()
    return {"aurc": float(risks(predictions).mean()), "accuracy_at_80": at_80, "accuracy_at_95": at_95}


def placements(these: Floats, those: Floats) -> Floats:
    """For each of `these`, the share of `those` that it exceeds, ties counting half. Their mean is the AUROC."""
    ordered = np.sort(those)
    return np.asarray((ordered.searchsorted(these, "left") + ordered.searchsorted(these, "right")) / (2 * len(those)))


def false_positives(familiar: Floats, unfamiliar: Floats) -> float:
    """The share of unfamiliar images that pass the highest threshold which 95% of the familiar ones pass."""
    return float((unfamiliar >= np.sort(familiar)[len(familiar) * 5 // 100]).mean())
