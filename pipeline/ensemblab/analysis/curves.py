"""Per-epoch histories, gathered over seeds."""

from collections.abc import Mapping, Sequence
from math import inf

from ensemblab.analysis.arms import Arm
from ensemblab.runs.record import Row

Histories = Mapping[str, list[Row]]  # by run name
Curve = dict[float, list[float]]  # for each epoch, each seed's value

# Where a method predicts with something other than its current weights, the history has a column for that.
COMBINED = {"heldout_accuracy": ("average_accuracy", "ensemble_accuracy"), "heldout_nll": ("average_nll",)}


def own_runs(arm: Arm) -> list[str]:
    """Of each seed and fold, as long as its history follows the same images as the first's."""
    records = [each.runs[0].record for result in arm.results for each in result.folds or [result]]
    return [record.job.name for record in records if record.heldout == records[0].heldout]


def curve(histories: Histories, runs: Sequence[str], metric: str, combined: bool = False) -> Curve:
    """At the epochs in which all the runs measured the metric.

    If `combined`, it follows SWA's average or FGE's ensemble from the first epoch that has one.
    """
    columns = []
    for run in runs:
        found: dict[float, float] = {}
        for name in (metric, *COMBINED.get(metric, ()) * combined):
            later = {row["epoch"]: row[name] for row in histories[run] if name in row}
            start = min(later, default=inf)
            found = {epoch: value for epoch, value in found.items() if epoch < start} | later
        columns.append(found)
    return {x: [column[x] for column in columns] for x in columns[0] if all(x in column for column in columns)}
