"""The best single network of each data set. The choice sees validation data only, and only the first look's seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ensemblab.analysis.arms import Arm, grouped
from ensemblab.analysis.results import Result
from ensemblab.config.specs import Plan


@dataclass(frozen=True)
class Choice:
    """Without validation data nothing is `chosen`, and `result` is merely the data set's first.

    `run` is the result's own or, under cross-validation, its best fold's.
    """

    arm: Arm
    result: Result
    run: str
    chosen: bool = True
    tied: bool = False  # with another single network, so that NLL decided


def choose(arms: Sequence[Arm], plan: Plan) -> list[Choice]:
    """The single-network arm with the best mean validation score, and its best seed. Lower NLL breaks ties."""
    choices, metric = [], f"val_{plan.score}"

    def merit(*results: Result) -> tuple[float, float]:
        # Rounded, so that equal counts of right answers tie however they are spread over the seeds.
        return round(fmean(r.value(metric) for r in results), 9), -fmean(r.value("val_nll") for r in results)

    for found in grouped((arm for arm in arms if arm.results), lambda arm: arm.setting.dataset).values():
        first = {arm: [r for r in arm.results if r.seed in (None, *plan.seeds)] for arm in found if arm.has(metric)}
        merits = {arm: merit(*results) for arm, results in first.items()}
        ranked = sorted(merits, key=merits.__getitem__, reverse=True)
        if best := next((arm for arm in ranked if arm.results[0].networks == 1), None):
            runs = [(result, run) for result in first[best] for run in result.folds or [result]]
            result, run = max(runs, key=lambda each: merit(each[1]))
            tied = sum(merits[arm][0] == merits[best][0] and arm.results[0].networks == 1 for arm in ranked) > 1
            choices.append(Choice(best, result, run.run, True, tied))
        else:
            result = found[0].results[0]
            choices.append(Choice(found[0], result, result.job.name, chosen=False))
    return choices
