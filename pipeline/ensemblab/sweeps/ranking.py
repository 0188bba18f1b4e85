"""Score a sweep's points and put them in order. Only validation data can give a rank."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from ensemblab.analysis.arms import Spread, grouped
from ensemblab.analysis.verdicts import BETTER, Paired, Sample, Scale, compare
from ensemblab.errors import UserError
from ensemblab.runs.folder import Record
from ensemblab.sweeps.grid import Point, affected_jobs, why_incomparable

NO_VALIDATION = "there is no validation data, and test data must not choose. Set the data set's `validation` above 0"


@dataclass(frozen=True)
class Tried:
    """A point that has been run. `records` are its finished runs, by name, and `error` says why it failed.

    `right` says which validation images each run got right, and `labels` their classes. `runs` has the lines of
    the point's runs.csv.
    """

    point: Point
    experiment: str
    records: dict[str, Record] = field(default_factory=dict)
    error: str | None = None
    right: dict[str, NDArray[np.bool_]] = field(default_factory=dict, compare=False)
    runs: list[dict[str, str]] = field(default_factory=list)
    labels: dict[str, NDArray[np.int64]] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Means:
    """Over the `records` that the swept keys affect. `scores` has each one's accuracy, in percent."""

    records: list[Record]
    scores: dict[str, float]
    nll: float

    @property
    def accuracy(self) -> Spread:
        return self.spread(self.records)

    def spread(self, records: Sequence[Record]) -> Spread:
        seeds = grouped(records, lambda record: record.job.seed).values()
        return Spread.of([fmean(self.scores[record.job.name] for record in found) for found in seeds])


@dataclass(frozen=True)
class Ranked:
    tried: Tried
    score: Means | None
    rank: int | None = None

    @property
    def status(self) -> str:
        """A point has diverged if any run that the swept keys affect has."""
        return "failed" if self.tried.error else "finished" if self.score else "diverged"


@dataclass(frozen=True)
class Ranking:
    """`rows` are in the grid's order. `split` is "test" only with a `refusal`, which says why there are no ranks."""

    rows: list[Ranked]
    split: str
    refusal: str | None
    metric: str = "accuracy"

    @property
    def best_first(self) -> list[Ranked]:
        return sorted(self.rows, key=lambda row: (row.rank or 0) if row.score else len(self.rows) + 1)

    @property
    def winner(self) -> Ranked | None:
        return next((row for row in self.rows if row.rank == 1), None)

    @property
    def caution(self) -> str | None:
        """None if the winner is `better` than every other point, by the rule of the report's verdicts."""
        ranked = [(row.tried, row.score) for row in self.best_first if row.score and row.rank]
        if len(ranked) < 2:
            return None
        if ranked[0][1].accuracy.n < 2:
            return "With one seed, the order may be chance."
        close = len(ranked) - 1
        if all(tried.right for tried, _ in ranked):
            (weights, best), *rest = (_by_image(tried, score.records, self.metric) for tried, score in ranked)
            pairs = (Paired("sweep", [(Sample(Scale(), weights), best - other)]) for _, other in rest)
            close = sum(difference.verdict != BETTER for difference in compare(pairs, margin=0))
        others = f"{close} other{'s' * (close > 1)}"
        return f"The seeds and validation images cannot tell the best point from {others}." if close else None


def rank(points: Sequence[Tried]) -> Ranking:
    """By the mean of the study's validation score over the runs that the swept keys affect. Lower NLL breaks a tie."""
    grid = [tried.point for tried in points]
    affected = [job.name for job in affected_jobs(grid)]
    if grid[0].plan.budget:  # which may buy other runs at each point
        affected = [name for name in affected if all(name in tried.records or tried.error for tried in points)]
        if not affected:
            raise UserError("No run that these keys affect fits into the hours at every point. Raise budget.hours.")
    records = [[tried.records[name] for name in affected if name in tried.records] for tried in points]
    records = [[] if any(record.divergence for record in found) else found for found in records]
    validated = all(r.outcome and "val_accuracy" in r.outcome.metrics for found in records for r in found)
    refusal = why_incomparable(grid) if validated else NO_VALIDATION
    split, metric = ("val", grid[0].plan.score) if validated else ("test", "accuracy")
    scores = [_means(tried, own, split, metric) if own else None for tried, own in zip(points, records, strict=True)]
    # Rounded, so that equal counts of right answers tie however they are spread over the runs.
    keys = {index: (-round(s.accuracy.mean, 9), s.nll) for index, s in enumerate(scores) if s and not refusal}
    ranks = {index: place for place, index in enumerate(sorted(keys, key=keys.__getitem__), 1)}
    return Ranking([Ranked(tried, scores[i], ranks.get(i)) for i, tried in enumerate(points)], split, refusal, metric)


def _means(tried: Tried, records: list[Record], split: str, metric: str) -> Means:
    metrics = {record.job.name: record.outcome.metrics for record in records if record.outcome}
    scores = {name: own[f"{split}_accuracy"] for name, own in metrics.items()}
    for name in scores if metric != "accuracy" else ():
        scores[name] = 100 * float(Sample.of(metric, tried.labels[name]).weights @ tried.right[name])
    return Means(records, scores, fmean(own[f"{split}_nll"] for own in metrics.values()))


def _by_image(tried: Tried, records: list[Record], metric: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each validation image's weight in the point's score, and its (seeds, images) score over the runs on it."""
    weights, scores = [], []
    for found in grouped(records, lambda record: record.job.dataset).values():
        weights.append(Sample.of(metric, tried.labels[found[0].job.name]).weights * len(found) / len(records))
        seeds = grouped(found, lambda record: record.job.seed).values()
        scores.append([100 * np.mean([tried.right[record.job.name] for record in runs], axis=0) for runs in seeds])
    return np.concatenate(weights), np.hstack(scores)
