"""Metrics of one set of predictions. Accuracy and NLL are in `results.scores`, where training shares them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Labels = NDArray[np.int64]

BINS = 15


@dataclass(frozen=True)
class Predictions:
    """For each image: its class, the predicted class, and the probability given to the predicted one."""

    labels: Labels
    predicted: Labels
    confidence: Floats
    classes: int

    @classmethod
    def of(cls, probabilities: Floats, labels: Labels) -> "Predictions":
        predicted = probabilities.argmax(axis=1)
        return cls(labels, predicted, probabilities[np.arange(len(labels)), predicted], probabilities.shape[1])

    @property
    def correct(self) -> NDArray[np.bool_]:
        return np.equal(self.predicted, self.labels)


def reliability(predictions: Predictions) -> tuple[Labels, Floats, Floats]:
    """Each bin's image count, mean confidence and share of right answers. Bin i is (i/15, (i+1)/15]."""
    bins = np.clip(np.ceil(predictions.confidence * BINS).astype(np.int64) - 1, 0, BINS - 1)
    counts = np.bincount(bins, minlength=BINS)
    filled = np.maximum(counts, 1)
    confidence = np.bincount(bins, predictions.confidence, BINS) / filled
    return counts, confidence, np.bincount(bins, predictions.correct, BINS) / filled


def ece(predictions: Predictions) -> float:
    """Expected calibration error, from 0 to 1."""
    counts, confidence, accuracy = reliability(predictions)
    return float((counts * np.abs(confidence - accuracy)).sum() / counts.sum())


def brier(probabilities: Floats, labels: Labels) -> float:
    """Squared distance from the one-hot label, summed over classes: from 0 to 2."""
    given = probabilities[np.arange(len(labels)), labels]
    return float((np.einsum("nc,nc->n", probabilities, probabilities) - 2 * given + 1).mean())


def confusion(predictions: Predictions) -> Labels:
    """Image counts, with true classes in rows and predicted ones in columns."""
    size = predictions.classes
    return np.bincount(predictions.labels * size + predictions.predicted, minlength=size * size).reshape(size, size)


def recall(predictions: Predictions) -> Floats:
    """In percent, for each class. NaN for a class with no image."""
    counts = np.bincount(predictions.labels, minlength=predictions.classes)
    right = np.bincount(predictions.labels, predictions.correct, predictions.classes)
    return np.where(counts > 0, 100 * right / np.maximum(counts, 1), np.nan)


def balanced_accuracy(predictions: Predictions) -> float:
    """The mean recall of the classes that have images."""
    return float(np.nanmean(recall(predictions)))


def confident_mistakes(predictions: Predictions, count: int) -> Labels:
    """Indices of the wrong predictions with the highest confidence, highest first."""
    wrong = np.flatnonzero(~predictions.correct)
    return wrong[np.argsort(-predictions.confidence[wrong], kind="stable")][:count]


def disagreement(votes: Labels) -> float | None:
    """The percentage of images on which two members differ, averaged over pairs. `votes` is (members, n)."""
    members, images = votes.shape
    if members < 2:
        return None
    differing = sum(int((votes[first + 1 :] != votes[first]).sum()) for first in range(members - 1))
    return 100 * differing / int(images * members * (members - 1) // 2)


def member_accuracy(votes: Labels, labels: Labels) -> float:
    """The members' mean accuracy, in percent. `votes` is (members, n)."""
    return 100 * int((votes == labels).sum()) / votes.size
