"""Accuracy and NLL of saved logits. Jobs, MLflow and the tables all take them from here, so they agree."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def log_probabilities(logits: NDArray[Any]) -> NDArray[np.float64]:
    """Log-softmax over the last axis, in float64."""
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def mean_of_probabilities(logits: NDArray[Any]) -> NDArray[np.float32]:
    """(networks, n, classes) to the (n, classes) logits of the networks' mean probabilities."""
    total: NDArray[np.float64] = np.logaddexp.reduce(log_probabilities(logits), axis=0)
    return np.asarray(total - np.log(len(logits)), np.float32)


def accuracy(logits: NDArray[Any], labels: NDArray[np.int64]) -> float:
    """In percent."""
    return 100 * int((logits.argmax(axis=-1) == labels).sum()) / len(labels)


def nll(logits: NDArray[Any], labels: NDArray[np.int64]) -> float:
    """In nats an image."""
    return float(-log_probabilities(logits)[np.arange(len(labels)), labels].mean())
