"""Metrics of saved logits, which are read a block of images at a time.

A test set has images of every class, so its logits grow with the square of the classes: 400 MB a run at 10,000.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from ensemblab.errors import UserError
from ensemblab.runs import scores
from ensemblab.runs.folder import Run
from ensemblab.runs.planned import Member

BLOCK = 2**21  # numbers
Floats = NDArray[np.float64]
Labels = NDArray[np.int64]

BINS = 15


@dataclass(frozen=True)
class Lazy:
    """An (n, classes) array whose rows are read or computed when they are sliced."""

    shape: tuple[int, ...]
    read: Callable[[slice], NDArray[Any]]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return self.read(rows)


Logits = NDArray[Any] | Lazy


def blocks(logits: Logits) -> Iterator[slice]:
    images, classes = logits.shape
    step = max(1, BLOCK // classes)
    return (slice(start, min(start + step, images)) for start in range(0, images, step))


def stored(run: Run, name: str) -> Logits:
    if (shape := _shape(run, name)) is None:
        raise unusable(run, name, "missing")
    return _held_if_small(Lazy(shape, partial(_read, run, name)))


def stored_members(run: Run, name: str) -> list[Logits]:
    """Each member of a (members, n, classes) array; none if the run has no such array."""
    count, *shape = _shape(run, name) or (0,)
    return [Lazy(tuple(shape), partial(_read, run, name, index)) for index in range(count)]


def pooled(members: Sequence[Logits], scales: Sequence[float] = ()) -> Logits:
    """The logits of the members' mean probabilities or, with `scales`, the sum of their scaled logits."""

    def read(rows: slice) -> NDArray[np.float32]:
        each = np.stack([member[rows] for member in members])
        return np.tensordot(np.array(scales, np.float32), each, 1) if scales else scores.mean_of_probabilities(each)

    return _held_if_small(Lazy(members[0].shape, read))


def of_members(members: Sequence[Member], runs: Mapping[str, Run], split: str) -> Logits:
    """What they predict together for a split."""
    each = [stored(runs[run], f"{split}_{array}") for run, array in (member.scored_in for member in members)]
    return pooled(each, [member.scale for member in members if member.scale])


def votes(logits: Logits) -> NDArray[np.int64]:
    """The class that is predicted for each image."""
    return np.concatenate([logits[rows].argmax(axis=1) for rows in blocks(logits)])


def unusable(run: Run, name: str, fault: str) -> UserError:
    job = run.record.job
    return UserError(f"{job.name}: {name} is {fault}. Train it again: ensemblab run --force {job.name}")


def _held_if_small(logits: Lazy) -> Logits:
    images, classes = logits.shape
    return logits[0:images] if images * classes <= BLOCK else logits


def _shape(run: Run, name: str) -> tuple[int, ...] | None:
    run.array("test_labels")  # for its plain error, if the file is damaged
    with safe_open(run.folder / "logits.safetensors", "numpy") as file:
        return tuple(file.get_slice(name).get_shape()) if name in file.keys() else None  # noqa: SIM118


def _read(run: Run, name: str, *index: int | slice) -> NDArray[Any]:
    """The file is opened for each block, since the pages that a mapping has touched count as memory in use."""
    with safe_open(run.folder / "logits.safetensors", "numpy") as file:
        block = np.asarray(file.get_slice(name)[index])
    if not np.isfinite(block).all():
        raise unusable(run, name, "not finite")
    return block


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
