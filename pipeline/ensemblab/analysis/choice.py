"""The run to export for each data set. The choice sees validation data only."""

from collections.abc import Sequence
from dataclasses import dataclass

from ensemblab.analysis.arms import Arm, grouped
from ensemblab.analysis.results import Result


@dataclass(frozen=True)
class Choice:
    """Without validation data nothing is `chosen`, and `result` is merely the data set's first."""

    arm: Arm
    result: Result
    chosen: bool
    fold: Result | None = None

    @property
    def run(self) -> str:
        """A cross-validated result has a network for each fold, and the one to export is its best `fold`'s."""
        return (self.fold or self.result).run


def choose(arms: Sequence[Arm], score: str = "accuracy") -> list[Choice]:
    """The single-network arm with the best mean validation `score`, and its best seed. Lower NLL breaks ties."""
    choices, metric = [], f"val_{score}"
    for found in grouped(arms, lambda arm: arm.setting.dataset).values():
        single = [arm for arm in found if arm.trained and arm.results[0].networks == 1 and arm.has(metric)]
        if not single:
            choices.append(Choice(found[0], found[0].results[0], chosen=False))
            continue
        # Rounded, so that equal counts of right answers tie however they are spread over the seeds.
        best = max(single, key=lambda arm: (round(arm.spread(metric).mean, 9), -arm.spread("val_nll").mean))
        result = _best(best.results, metric)
        choices.append(Choice(best, result, chosen=True, fold=_best(result.folds, metric) if result.folds else None))
    return choices


def _best(results: Sequence[Result], metric: str) -> Result:
    return max(results, key=lambda result: (round(getattr(result, metric), 9), -(result.val_nll or 0.0)))
