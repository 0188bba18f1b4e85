"""The one routine that compares two arms. Its interval and its verdict are about new seeds on new images.

docs/verdicts.md derives each step, and benchmarks/verdicts.py measures how often the verdicts are wrong.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import hypot, inf
from statistics import fmean

import numpy as np
from scipy import special

from ensemblab.analysis.metrics import Floats, Labels

LEVEL = 0.05
BORROWED = 2  # the most degrees of freedom that a comparison takes from the others of its family
BETTER, WORSE, EQUIVALENT, UNDECIDED = "better", "worse", "equivalent", "undecided"

Error = tuple[float, float]  # a standard error, and its degrees of freedom


@dataclass(frozen=True)
class Scale:
    """A kind of score. `point` is one point of the margin in its units, and no two scores differ by over `span`."""

    point: float = 1.0
    span: float = 100.0
    sign: int = 1  # -1 where lower is better

    @classmethod
    def of(cls, score: str) -> "Scale":
        return {"nll": cls(0.01, inf, -1), "auroc": cls(0.01, 1.0)}.get(score.partition(".")[0].split("_")[-1], cls())


@dataclass(frozen=True)
class Sample:
    """A set of images as a score weighs them. `weights` sum to 1. Without `groups`, images are drawn singly."""

    scale: Scale
    weights: Floats
    groups: Labels | None = None
    folds: int = 0

    @classmethod
    def of(cls, score: str, labels: Labels, groups: Labels | None = None, folds: int = 0) -> "Sample":
        weights = 1 / np.bincount(labels)[labels] if score == "balanced_accuracy" else np.ones(len(labels))
        numbered = None if groups is None else np.unique(groups, return_inverse=True)[1]
        return cls(Scale.of(score), weights / weights.sum(), numbered, folds)

    @property
    def step(self) -> float:
        """The most that one image can move the score by. NLL has no such step."""
        return self.scale.span * float(self.weights.max()) if self.scale.span < inf else 0.0

    def jackknife(self, differences: Floats) -> tuple[float, Error] | None:
        """For (seeds, images): the variance over seeds that independent flips of single images or groups give,
        and the error that drawing the images adds to the mean. None if there is only one group.
        """
        seeds, shares = len(differences), self.weights
        pulls = shares * (differences - (differences @ shares)[:, None])
        if self.groups is not None:
            summed = np.array([np.bincount(self.groups, row) for row in (shares, *pulls)], np.float64)
            shares, pulls = summed[0], summed[1:]
        if len(shares) < 2:
            return None
        pulls *= (1 - 1 / len(shares)) ** 0.5 / (1 - shares)
        common = float(np.square(pulls.mean(axis=0)).sum())
        flips = max(0.0, float(np.vdot(pulls, pulls)) - seeds * common) / max(1, seeds - 1)
        variance = common - flips / seeds  # the flips are already in the deviation over seeds
        if self.folds:  # each trains on the others' test images, so errors correlate (Nadeau and Bengio, 2003)
            variance *= 1 + self.folds / (self.folds - 1)
        # Where a few groups or rare classes carry most of the weight, only they count as observations.
        freedom = float((squares := shares**2).sum() ** 2 / (squares @ squares)) - 1
        # Arms that agree on all n images may still differ on 3 in n new ones: allow one image each way.
        return flips, (max(variance, 2 * self.step**2) ** 0.5, max(freedom, 1))


@dataclass(frozen=True)
class Paired:
    """An arm minus its baseline: each set of images that the score rests on, with its (seeds, images) differences.

    The first set's give the score. Comparisons of one `family` share what they show of the noise between seeds.
    """

    family: Hashable
    parts: Sequence[tuple[Sample, Floats]]


@dataclass(frozen=True)
class Difference:
    """One seed, or one group of test images, gives no interval."""

    mean: float
    seeds: int
    interval: tuple[float, float] | None = None
    verdict: str = UNDECIDED


@dataclass(frozen=True)
class _Estimate:
    """`variance` is over seeds, and `flips` is the part of it that single images explain."""

    family: Hashable
    scale: Scale
    mean: float
    seeds: int
    variance: float = 0.0
    flips: float = 0.0
    images: Sequence[Error] = ()


def compare(pairs: Iterable[Paired], margin: float, first_look: int | None = None) -> list[Difference]:
    """Judge all of a study's comparisons, with at most a 5% chance of any false `better` or `worse`.

    With `first_look`, only so many seeds are judged at first, and the rest only where those leave it undecided.
    """
    looks = []
    for pair in pairs:
        first = _estimate(pair, first_look)
        looks.append((first, _estimate(pair, None) if len(pair.parts[0][1]) > first.seeds else first))
    level = LEVEL / 2 if first_look else LEVEL
    early = _judge([first for first, _ in looks], margin, level)
    if not first_look:
        return early
    # What is decided stays in the correction, or the choice of what to look at again would loosen it.
    late = _judge([look[found.verdict == UNDECIDED] for look, found in zip(looks, early, strict=True)], margin, level)
    return [again if again.seeds > found.seeds else found for found, again in zip(early, late, strict=True)]


def half_width(errors: Iterable[Error], level: float) -> float:
    """Of a two-sided interval. Each error gets the t quantile of its own degrees of freedom (Banerjee, 1961)."""
    return hypot(*(special.stdtrit(freedom, level / 2) * error for error, freedom in errors))


def _estimate(pair: Paired, seeds: int | None) -> _Estimate:
    sample, differences = pair.parts[0]
    means = differences[:seeds] @ sample.weights
    found = _Estimate(pair.family, sample.scale, float(means.mean()), len(means))
    parts = [part for each, values in pair.parts if (part := each.jackknife(values[:seeds]))]
    if len(means) < 2 or len(parts) < len(pair.parts):
        return found
    # All seeds can differ by the same count of images, which would make any gap certain. So one is off by an image.
    variance = max(float(means.var(ddof=1)), sample.step**2 / len(means))
    return replace(found, variance=variance, flips=sum(flips for flips, _ in parts), images=[e for _, e in parts])


def _judge(estimates: Sequence[_Estimate], margin: float, level: float) -> list[Difference]:
    tested = [each for each in estimates if each.images]
    errors = {index: [_moderated(each, tested), *each.images] for index, each in enumerate(estimates) if each.images}
    remaining = set(errors)  # Holm's correction: each difference that stands out loosens the level for the rest
    while out := {i for i in remaining if abs(estimates[i].mean) > half_width(errors[i], level / len(remaining))}:
        remaining -= out
    return [_difference(each, index not in remaining, margin, level) for index, each in enumerate(estimates)]


def _moderated(own: _Estimate, tested: Sequence[_Estimate]) -> Error:
    """The error over seeds, drawn toward what the whole family shows beyond the flips of single images."""
    family, freedom = [each for each in tested if each.family == own.family], own.seeds - 1
    shared = max(0.0, fmean(each.variance - each.flips for each in family))
    borrowed = min(BORROWED, sum(each.seeds - 1 for each in family) - freedom)
    variance = (freedom * own.variance + borrowed * (own.flips + shared)) / (freedom + borrowed)
    return (max(variance, own.flips) / own.seeds) ** 0.5, freedom + borrowed


def _difference(own: _Estimate, stands_out: bool, margin: float, level: float) -> Difference:
    """The interval borrows nothing, and a claim needs it to exclude zero. That guards an arm noisier than the rest."""
    if not own.images:
        return Difference(own.mean, own.seeds)
    reach = half_width([((own.variance / own.seeds) ** 0.5, own.seeds - 1), *own.images], level)
    verdict = EQUIVALENT if abs(own.mean) + reach <= margin * own.scale.point else UNDECIDED
    if stands_out and abs(own.mean) > reach:
        verdict = BETTER if own.scale.sign * own.mean > 0 else WORSE
    interval = max(own.mean - reach, -own.scale.span), min(own.mean + reach, own.scale.span)
    return Difference(own.mean, own.seeds, interval, verdict)
