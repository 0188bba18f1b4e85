"""Each arm against plain training and against its paper's baselines, seed by seed and image by image."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ensemblab.analysis.arms import Arm, by_setting, grouped
from ensemblab.analysis.metrics import Labels
from ensemblab.analysis.results import Result
from ensemblab.analysis.sampling import Interval, Sample
from ensemblab.analysis.statistics import UNTESTED, Difference, holm, judge_family, verdict_of


@dataclass(frozen=True)
class Comparison:
    """`difference` is the arm's metric minus the baseline's, judged on this test set and within its setting.

    `on_new` is the same difference on new images. `p_study` is its p-value after Holm's correction over every
    comparison of the study, and `conclusion` the verdict that follows: the only one that sentences may claim.
    """

    arm: Arm
    baseline: Arm
    difference: Difference
    on_new: Interval | None = None
    p_study: float | None = None
    conclusion: str = UNTESTED

    @property
    def pairs(self) -> list[tuple[Result, Result]]:
        return _pairs(self.arm, self.baseline)

    def ratios(self, cost: str) -> list[float]:
        """The arm's cost over the baseline's, seed by seed."""
        counts = [(getattr(own, cost), getattr(base, cost)) for own, base in self.pairs]
        return [own / base for own, base in counts if own is not None and base]


def is_plain_training(arm: Arm) -> bool:
    """Whether this is the arm that all others of its family are compared with."""
    return arm.info.plain


def compare(
    arms: Sequence[Arm], metric: str = "accuracy", groups: Mapping[str, Labels] | None = None
) -> list[Comparison]:
    """`metric` is "accuracy", "balanced_accuracy" or "nll". `groups` has those of each data set's test images."""
    higher = metric != "nll"
    comparisons: list[Comparison] = []
    for setting, found in by_setting(arms).items():
        first = found[0].results[0]
        sample = Sample.of(metric, first.predictions.labels, (groups or {}).get(setting.dataset), len(first.folds))
        for _, family in sorted(grouped(_contests(found), lambda contest: bool(contest[0].variant)).items()):
            comparisons += _within_setting(family, sample, higher)
    return concluded(comparisons, higher)


def concluded(comparisons: list[Comparison], higher: bool) -> list[Comparison]:
    """With Holm's correction over all of them."""
    tested = {index: c.on_new.p for index, c in enumerate(comparisons) if c.on_new}
    for index, p in zip(tested, holm(list(tested.values())), strict=True):
        conclusion = verdict_of(comparisons[index].difference.mean, p, higher)
        comparisons[index] = replace(comparisons[index], p_study=p, conclusion=conclusion)
    return comparisons


def _within_setting(family: Sequence[tuple[Arm, Arm]], sample: Sample, higher: bool) -> Iterator[Comparison]:
    """A setting has two families for Holm's correction: methods, and variants."""
    paired = [_pairs(*contest) for contest in family]
    by_seed = [[getattr(own, sample.metric) - getattr(base, sample.metric) for own, base in pairs] for pairs in paired]
    for contest, pairs, difference in zip(family, paired, judge_family(by_seed, sample.step, higher), strict=True):
        by_image = np.array([sample.scores(own.predictions) - sample.scores(base.predictions) for own, base in pairs])
        yield Comparison(*contest, difference, sample.interval(by_image))


def _contests(arms: list[Arm]) -> Iterator[tuple[Arm, Arm]]:
    seeded = [arm for arm in arms if arm.per_seed]
    for arm in seeded:
        kin = {other.key: other for other in seeded if other.info.family == arm.info.family and other is not arm}
        plain = [key for key, other in kin.items() if is_plain_training(other)]
        named = (arm.info.id,) if arm.variant else arm.info.baselines
        yield from ((arm, kin[key]) for key in dict.fromkeys([*plain, *named]) if key in kin)


def _pairs(arm: Arm, baseline: Arm) -> list[tuple[Result, Result]]:
    base = {result.seed: result for result in baseline.results}
    return [(result, base[result.seed]) for result in arm.results]
