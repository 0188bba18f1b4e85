"""Each arm against its named baselines, seed by seed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ensemblab.analysis.arms import Arm, by_setting, grouped
from ensemblab.analysis.results import Result
from ensemblab.analysis.statistics import Difference, judge_family


@dataclass(frozen=True)
class Comparison:
    """`difference` is the arm's metric minus the baseline's."""

    arm: Arm
    baseline: Arm
    difference: Difference

    @property
    def pairs(self) -> list[tuple[Result, Result]]:
        """The arm's result and the baseline's, seed by seed."""
        base = {result.seed: result for result in self.baseline.results}
        return [(result, base[result.seed]) for result in self.arm.results]

    def ratios(self, cost: str) -> list[float]:
        """The arm's cost over the baseline's, seed by seed."""
        return [own / base for own, base in _paired(self.arm, self.baseline, cost) if base]


def is_plain_training(arm: Arm) -> bool:
    """Whether this is the arm that all others of its family are compared with."""
    return arm.key == {"ine": "sgd", "ste": "dropout", "transfer": "l2"}.get(arm.info.family, "plain")


def compare(arms: Sequence[Arm], metric: str = "accuracy") -> list[Comparison]:
    """`metric` is "accuracy" or "nll". A setting has two families for Holm's correction: methods, and variants."""
    comparisons = []
    for found in by_setting(arms).values():
        images = len(found[0].results[0].predictions.labels)
        step, higher = (100 / images, True) if metric == "accuracy" else (0.0, False)
        for _, pairs in sorted(grouped(_pairs(found), lambda pair: bool(pair[0].variant)).items()):
            family = [[own - base for own, base in _paired(*pair, metric)] for pair in pairs]
            judged = judge_family(family, step, higher)
            comparisons += [Comparison(*pair, difference) for pair, difference in zip(pairs, judged, strict=True)]
    return comparisons


def _pairs(arms: list[Arm]) -> Iterator[tuple[Arm, Arm]]:
    plain = {arm.info.id: arm for arm in arms if arm.per_seed and not arm.variant}
    for arm in arms:
        baselines = (arm.info.id,) if arm.variant else arm.info.baselines
        yield from ((arm, plain[baseline]) for baseline in baselines if baseline in plain and arm.per_seed)


def _paired(arm: Arm, baseline: Arm, metric: str) -> list[tuple[float, float]]:
    base = {result.seed: getattr(result, metric) for result in baseline.results}
    return [(getattr(result, metric), base[result.seed]) for result in arm.results]
