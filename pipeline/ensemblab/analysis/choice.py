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
        result = max(best.results, key=lambda result: (round(getattr(result, metric), 9), -(result.val_nll or 0.0)))
        choices.append(Choice(best, result, chosen=True))
    return choices
