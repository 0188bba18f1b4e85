"""Temperature scaling, and the deep-ensemble equivalent that is built on it (Ashukha et al., 2020)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, repeat

import numpy as np
from numpy.typing import NDArray

from ensemblab.analysis.logits import Logits, blocks, pooled, summed
from ensemblab.analysis.metrics import Floats, Labels
from ensemblab.runs import scores

TEMPERATURES = (0.01, 100.0)
MISTAKES = 3  # the fewest that a temperature is fitted on; with two, it can still treble the NLL
SUBSETS = 5  # of each size, in `ensemble_nlls`


@dataclass(frozen=True)
class Outputs:
    """A predictor's (n, classes) logits, with the labels. `val` is None without validation data."""

    test: Logits
    test_labels: Labels
    val: Logits | None = None
    val_labels: Labels | None = None


def ensemble_of(members: Sequence[Outputs]) -> Outputs:
    """The outputs of the members' mean probabilities."""
    val = [member.val for member in members if member.val is not None]
    return replace(members[0], test=pooled([member.test for member in members]), val=pooled(val) if val else None)


def fit_temperature(logits: Logits, labels: Labels, kept: NDArray[np.bool_] | None = None) -> float:
    """The temperature with the lowest NLL on the images `kept`, or 1 if they hold too few mistakes to tell.

    Only mistakes hold the temperature up: without any it falls to 0, and the first new mistake costs without limit.

    NLL is convex in 1/T, so Newton's method needs about five passes over the logits, a third of what a
    derivative-free search takes. A step that leaves the bracket gives way to bisection.
    """
    kept = np.ones(len(labels), bool) if kept is None else kept
    if sum(int((block.argmax(axis=1) != own).sum()) for block, own in _shifted(logits, labels, kept)) < MISTAKES:
        return 1.0
    low, high, inverse = 1 / TEMPERATURES[1], 1 / TEMPERATURES[0], 1.0
    for _ in range(100):
        slope, curvature = np.sum([_derivatives(*part, inverse) for part in _shifted(logits, labels, kept)], 0).tolist()
        low, high = (low, inverse) if slope > 0 else (inverse, high)
        newton = inverse - slope / max(curvature, 1e-300)
        previous, inverse = inverse, newton if low <= newton <= high else (low * high) ** 0.5
        if abs(inverse - previous) < 1e-4 * previous:
            break
    return 1 / inverse


def _shifted(logits: Logits, labels: Labels, kept: NDArray[np.bool_]) -> Iterator[tuple[Floats, Labels]]:
    for rows in blocks(logits):
        block = logits[rows][kept[rows]]
        yield block.astype(np.float64) - block.max(axis=1, keepdims=True), labels[rows][kept[rows]]


def _derivatives(shifted: Floats, labels: Labels, inverse: float) -> tuple[float, float]:
    """The first and second of the summed NLL, by 1/T."""
    weights = np.exp(shifted * inverse)
    total = weights.sum(axis=1)
    weights *= shifted
    mean = weights.sum(axis=1) / total
    square = np.einsum("nc,nc->n", weights, shifted) / total
    return (mean - shifted[np.arange(len(labels)), labels]).sum(), (square - mean**2).sum()


def scaled_nll(outputs: Outputs) -> float:
    """Test NLL at a temperature fitted on validation data.

    Without any, each seeded half of the test set is scored at the temperature of the other half.
    """
    test, labels = outputs.test, outputs.test_labels
    if outputs.val is not None and outputs.val_labels is not None:
        temperatures = np.full(len(labels), fit_temperature(outputs.val, outputs.val_labels))
    else:
        first = np.random.default_rng(0).permutation(len(labels)).argsort() < len(labels) / 2
        temperatures = np.where(first, fit_temperature(test, labels, ~first), fit_temperature(test, labels, first))
    means = [scores.nll(test[rows] / temperatures[rows, None], labels[rows]) for rows in blocks(test)]
    return float(np.average(means, weights=[len(labels[rows]) for rows in blocks(test)]))


def ensemble_nlls(networks: Sequence[Outputs]) -> list[float]:
    """The scaled NLL of an ensemble of 2, 3, ... of the networks, short of all of them.

    Each is a mean over up to five subsets, which are runs of neighbours in a ring of the networks.
    """
    count, first, found = len(networks), networks[0], []
    for start in sorted({count * subset // SUBSETS for subset in range(SUBSETS)}):
        members = [*networks, *networks][start : start + count - 1]
        val = [member.val for member in members if member.val is not None]
        sums = zip(summed([member.test for member in members]), summed(val) if val else repeat(None), strict=False)
        found.append([scaled_nll(replace(first, test=test, val=val)) for test, val in islice(sums, 1, None)])
    return [float(mean) for mean in np.mean(found, axis=0)]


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
