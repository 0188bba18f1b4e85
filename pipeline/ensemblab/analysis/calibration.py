"""Temperature scaling, and the deep-ensemble equivalent that is built on it (Ashukha et al., 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar

from ensemblab.analysis.metrics import Labels, Logits, blocks, pooled, votes
from ensemblab.runs import scores

LOG_TEMPERATURES = (np.log(0.01), np.log(100))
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
    """
    kept = np.ones(len(labels), bool) if kept is None else kept
    if (kept & (votes(logits) != labels)).sum() < MISTAKES:
        return 1.0
    found = minimize_scalar(lambda log: _summed_nll(logits, labels, np.exp(log), kept), bounds=LOG_TEMPERATURES)
    return float(np.exp(found.x))


def _summed_nll(logits: Logits, labels: Labels, temperature: float, kept: NDArray[np.bool_]) -> float:
    parts = ((logits[rows][kept[rows]], labels[rows][kept[rows]]) for rows in blocks(logits) if kept[rows].any())
    return sum(len(own) * scores.nll(block / np.float64(temperature), own) for block, own in parts)


def scaled_nll(outputs: Outputs) -> float:
    """Test NLL at a temperature fitted on validation data.

    Without any, each seeded half of the test set is scored at the temperature of the other half.
    """
    test, labels, count = outputs.test, outputs.test_labels, len(outputs.test_labels)
    if outputs.val is not None and outputs.val_labels is not None:
        return _summed_nll(test, labels, fit_temperature(outputs.val, outputs.val_labels), np.ones(count, bool)) / count
    first = np.random.default_rng(0).permutation(count).argsort() < count / 2
    return sum(_summed_nll(test, labels, fit_temperature(test, labels, ~own), own) for own in (first, ~first)) / count


def ensemble_nlls(networks: Sequence[Outputs]) -> list[float]:
    """The scaled NLL of an ensemble of 2, 3, ... of the networks, short of all of them.

    Each is a mean over up to five subsets, which are runs of neighbours in a ring of the networks.
    """
    count, ring = len(networks), [*networks, *networks]
    starts = sorted({count * subset // SUBSETS for subset in range(SUBSETS)})
    return [fmean(scaled_nll(ensemble_of(ring[at : at + size])) for at in starts) for size in range(2, count)]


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
