"""Temperature scaling, and the deep-ensemble equivalent that is built on it (Ashukha et al., 2020)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ensemblab.analysis.metrics import Floats, Labels
from ensemblab.results import scores

TEMPERATURES = (0.01, 100.0)  # without bounds, a split with no mistakes would drive the temperature to 0
SUBSETS = 5  # of each size, in `ensemble_nlls`


@dataclass(frozen=True)
class Outputs:
    """A predictor's (n, classes) logits, with the labels. `val` is None without validation data."""

    test: NDArray[Any]
    test_labels: Labels
    val: NDArray[Any] | None = None
    val_labels: Labels | None = None


def fit_temperature(logits: NDArray[Any], labels: Labels) -> float:
    """The temperature with the lowest NLL.

    NLL is convex in 1/T, so Newton's method needs about five passes over the logits, a third of what a
    derivative-free search takes. A step that leaves the bracket gives way to bisection.
    """
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    given = shifted[np.arange(len(labels)), labels].mean()
    low, high, inverse = 1 / TEMPERATURES[1], 1 / TEMPERATURES[0], 1.0
    weights = np.empty_like(shifted)
    for _ in range(100):
        np.exp(np.multiply(shifted, inverse, out=weights), out=weights)
        total = weights.sum(axis=1)
        weights *= shifted
        mean = weights.sum(axis=1) / total
        slope = float(mean.mean() - given)
        curvature = float((np.einsum("nc,nc->n", weights, shifted) / total - mean**2).mean())
        low, high = (low, inverse) if slope > 0 else (inverse, high)
        newton = inverse - slope / max(curvature, 1e-300)
        previous, inverse = inverse, newton if low <= newton <= high else (low * high) ** 0.5
        if abs(inverse - previous) < 1e-4 * previous:
            break
    return 1 / inverse


def scaled_nll(outputs: Outputs) -> float:
    """Test NLL at a temperature fitted on validation data.

    Without any, each seeded half of the test set is scored at the temperature of the other half.
    """
    test, labels = outputs.test, outputs.test_labels
    if outputs.val is not None and outputs.val_labels is not None:
        return scores.nll(test / np.float64(fit_temperature(outputs.val, outputs.val_labels)), labels)
    if len(labels) < 2:
        return scores.nll(test, labels)
    halves = np.array_split(np.random.default_rng(0).permutation(len(labels)), 2)
    total = 0.0
    for scored, fitted in (halves, halves[::-1]):
        temperature = np.float64(fit_temperature(test[fitted], labels[fitted]))
        total += len(scored) * scores.nll(test[scored] / temperature, labels[scored])
    return total / len(labels)


def ensemble_nlls(networks: Sequence[Outputs]) -> list[float]:
    """The scaled NLL of an ensemble of 2, 3, ... of the networks, short of all of them.

    Each is a mean over up to five subsets, which are runs of neighbours in a ring of the networks.
    """
    count, first = len(networks), networks[0]
    test = [_probabilities(network.test) for network in networks]
    val = [_probabilities(network.val) for network in networks if network.val is not None]
    found = defaultdict(list)
    for start in {count * subset // SUBSETS for subset in range(SUBSETS)}:
        for size in range(2, count):
            members = [(start + offset) % count for offset in range(size)]
            val_logits = _pooled(val, members) if val else None
            found[size].append(
                scaled_nll(Outputs(_pooled(test, members), first.test_labels, val_logits, first.val_labels))
            )
    return [float(np.mean(found[size])) for size in range(2, count)]


def ensemble_equivalent(nll: float, ladder: Sequence[float]) -> float:
    """How many independent networks reach `nll`, where `ladder` has the NLL of 1, 2, ... of them.

    Interpolated, and clamped to the sizes measured.
    """
    if nll >= ladder[0]:
        return 1.0
    for size in range(1, len(ladder)):
        if ladder[size] <= nll:
            return size + (ladder[size - 1] - nll) / (ladder[size - 1] - ladder[size])
    return float(len(ladder))


def _probabilities(logits: NDArray[Any]) -> Floats:
    return np.exp(scores.log_probabilities(logits))


def _pooled(probabilities: list[Floats], members: list[int]) -> Floats:
    """Logits of the members' mean probabilities. Softmax ignores the missing division."""
    return np.log(sum((probabilities[member] for member in members), np.finfo(np.float64).tiny))
