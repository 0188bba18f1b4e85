"""Per-epoch histories, gathered over seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ensemblab.analysis.arms import Arm
from ensemblab.analysis.metrics import Floats
from ensemblab.runs.record import Row

Histories = Mapping[str, list[Row]]  # by run name

# Where a method predicts with something other than its current weights, the history has a column for that.
COMBINED = {"heldout_accuracy": ("average_accuracy", "ensemble_accuracy"), "heldout_nll": ("average_nll",)}


@dataclass(frozen=True)
class Curve:
    """`values` is (seeds, points), and `x` is most often the epoch."""

    x: Floats
    values: Floats

    def __bool__(self) -> bool:
        return bool(len(self.x))

    @property
    def mean(self) -> Floats:
        return np.asarray(self.values.mean(axis=0))

    @property
    def sd(self) -> Floats | None:
        return self.values.std(axis=0, ddof=1) if len(self.values) > 1 else None

    def between(self, first: float, last: float) -> "Curve":
        kept = (self.x >= first) & (self.x <= last)
        return Curve(self.x[kept], self.values[:, kept])

    def then(self, later: "Curve") -> "Curve":
        """This curve up to where `later` starts, and `later` from there."""
        if not later:
            return self
        kept = self.x < later.x[0]
        return Curve(np.concatenate([self.x[kept], later.x]), np.hstack([self.values[:, kept], later.values]))


def own_runs(arm: Arm) -> list[str]:
    return [run.job.name for result in arm.results for run in result.folds or [result]]


def teacher_runs(arm: Arm) -> list[str]:
    return [run.job.teacher.run for result in arm.results for run in result.folds or [result] if run.job.teacher]


def curve(histories: Histories, runs: Sequence[str], metric: str) -> Curve:
    """A column of the runs' histories, at the epochs where all of them have it."""
    columns = [{row["epoch"]: row[metric] for row in histories[run] if metric in row} for run in runs]
    epochs = [epoch for epoch in columns[0] if all(epoch in column for column in columns)]
    return Curve(np.array(epochs), np.array([[column[epoch] for epoch in epochs] for column in columns]))


def predictor_curve(histories: Histories, runs: Sequence[str], metric: str) -> Curve:
    """Like `curve`, but it follows SWA's average or FGE's ensemble from the first epoch that has one."""
    found = curve(histories, runs, metric)
    for combined in COMBINED.get(metric, ()):
        found = found.then(curve(histories, runs, combined))
    return found
