"""Metrics of one set of predictions. Accuracy and NLL are in `results.scores`, where training shares them."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ensemblab.analysis.logits import Logits, blocks
from ensemblab.runs import scores

Floats = NDArray[np.float64]
Labels = NDArray[np.int64]

BINS = 15


@dataclass(frozen=True)
class Predictions:
    """For each image: its class, the predicted class, and the probability given to the predicted one.

    `read` also gives each image's NLL and Brier score.
    """

    labels: Labels
    predicted: Labels
    confidence: Floats
    classes: int
    nll: Floats = field(default_factory=lambda: np.empty(0))
    brier: Floats = field(default_factory=lambda: np.empty(0))

    @classmethod
    def of(cls, probabilities: Floats, labels: Labels) -> "Predictions":
        predicted = probabilities.argmax(axis=1)
        return cls(labels, predicted, probabilities[np.arange(len(labels)), predicted], probabilities.shape[1])

    @classmethod
    def read(cls, logits: Logits, labels: Labels) -> "Predictions":
        parts = []
        for rows in blocks(logits):
            block, own = logits[rows], labels[rows]
            logs = scores.log_probabilities(block)
            probabilities, nll = np.exp(logs), -logs[np.arange(len(own)), own]
            parts.append((block.argmax(axis=1), probabilities.max(axis=1), nll, _squared_errors(probabilities, own)))
        predicted, confidence, nll, errors = map(np.concatenate, zip(*parts, strict=True))
        return cls(labels, predicted, confidence, logits.shape[1], nll, errors)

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
    filled = np.maximum(counts, 1)
    confidence = np.bincount(bins, predictions.confidence, BINS) / filled
    return counts, confidence, np.bincount(bins, predictions.correct, BINS) / filled


def ece(predictions: Predictions) -> float:
    """Expected calibration error, from 0 to 1."""
    counts, confidence, accuracy = reliability(predictions)
    return float((counts * np.abs(confidence - accuracy)).sum() / counts.sum())


def brier(probabilities: Floats, labels: Labels) -> float:
    """Squared distance from the one-hot label, summed over classes: from 0 to 2."""
    return float(_squared_errors(probabilities, labels).mean())


def _squared_errors(probabilities: Floats, labels: Labels) -> Floats:
    given = probabilities[np.arange(len(labels)), labels]
    return np.asarray(np.einsum("nc,nc->n", probabilities, probabilities) - 2 * given + 1)


def confusion(predictions: Predictions, among: Labels | None = None) -> Labels:
    """Image counts, with true classes in rows and predicted ones in columns: all classes, or those `among`."""
    among = np.arange(predictions.classes) if among is None else among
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
