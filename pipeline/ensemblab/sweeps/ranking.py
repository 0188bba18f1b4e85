"""Score a sweep's points and put them in order. Only validation data can give a rank."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from scipy import special

from ensemblab.analysis.arms import grouped
from ensemblab.analysis.statistics import BETTER, LEVEL, Spread, holm, judge_family
from ensemblab.config.specs import Job
from ensemblab.runs.record import Record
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
    """Over the affected runs. `by_seed`, `by_arm` and `by_method` are of the accuracy, in percent."""

    by_seed: dict[int, float]
    by_arm: dict[tuple[str, str, str, str], Spread]  # data set, model, method and variant
    nll: float
    by_method: dict[tuple[str, str], Spread] = field(default_factory=dict)  # method and variant
    by_image: NDArray[np.float64] | None = field(default=None, compare=False)  # each one's share of the accuracy

    @property
    def accuracy(self) -> Spread:
        return Spread.of(list(self.by_seed.values()))


@dataclass(frozen=True)
class Standing:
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

    rows: list[Standing]
    split: str
    refusal: str | None
    metric: str = "accuracy"

    @property
    def best_first(self) -> list[Standing]:
        return sorted(self.rows, key=lambda row: (row.rank or 0) if row.score else len(self.rows) + 1)

    @property
    def winner(self) -> Standing | None:
        return next((row for row in self.rows if row.rank == 1), None)

    @property
    def caution(self) -> str | None:
        """Whether the winner's lead holds both over the seeds and over the images, which all seeds share."""
        scores = [row.score for row in self.best_first if row.score and row.rank]
        if len(scores) < 2:
            return None
        if len(scores[0].by_seed) < 2:
            return "With one seed, the order may be chance."
        best, *rest = scores
        gaps = [[value - other.by_seed[seed] for seed, value in best.by_seed.items()] for other in rest]
        # Seeds that agree exactly may do so by one image each, so such a gap counts as one step.
        step = max((abs(gap[0]) for gap in gaps if np.ptp(gap) < 1e-9), default=0.0)
        by_images = [0.0] * len(rest)
        if best.by_image is not None:
            step = float(best.by_image.max())
            by_images = holm([_mcnemar(best.by_image - other.by_image) for other in rest if other.by_image is not None])
        tests = zip(judge_family(gaps, step), by_images, strict=True)
        close = sum(by_seeds.verdict != BETTER or p >= LEVEL for by_seeds, p in tests)
        others = f"{close} other{'s' * (close > 1)} (paired tests over each, Holm, 5%)"
        return f"The seeds and validation images cannot tell the best point from {others}." if close else None


def rank(points: Sequence[Tried]) -> Ranking:
    """By the mean of the study's validation score over the runs that the swept keys affect. Lower NLL breaks a tie."""
    grid = [tried.point for tried in points]
    affected = affected_jobs(grid)
    records = [[] if tried.error else _among(tried, affected) for tried in points]
    records = [[] if any(record.divergence for record in found) else found for found in records]
    validated = all("val_accuracy" in _metrics(record) for found in records for record in found)
    refusal = why_incomparable(grid) if validated else NO_VALIDATION
    split = "val" if validated else "test"
    metric = grid[0].plan.score if validated else "accuracy"
    scores = [
        _score(found, split, metric, tried) if found else None for found, tried in zip(records, points, strict=True)
    ]
    # Rounded, so that equal counts of right answers tie however they are spread over the runs.
    keys = {index: (-round(s.accuracy.mean, 9), s.nll) for index, s in enumerate(scores) if s and not refusal}
    ranks = {index: place for place, index in enumerate(sorted(keys, key=keys.__getitem__), 1)}
    return Ranking(
        [Standing(tried, scores[index], ranks.get(index)) for index, tried in enumerate(points)], split, refusal, metric
    )


def _among(tried: Tried, jobs: Iterable[Job]) -> list[Record]:
    return [tried.records[job.name] for job in jobs if job.name in tried.records]


def _metrics(record: Record) -> dict[str, float]:
    return record.outcome.metrics if record.outcome else {}


def _shares(tried: Tried, run: Record, metric: str) -> NDArray[np.float64]:
    """What each validation image adds to the run's score."""
    right = tried.right[run.job.name]
    if metric == "accuracy":
        return np.where(right, 100 / len(right), 0.0)
    counts = np.bincount(labels := tried.labels[run.job.name])
    return np.where(right, 100 / counts[labels] / np.count_nonzero(counts), 0.0)


def _score(records: list[Record], split: str, metric: str, tried: Tried) -> Means:
    def accuracy(found: list[Record]) -> float:
        if metric != "accuracy":
            return fmean(_shares(tried, record, metric).sum() for record in found)
        return fmean(_metrics(record)[f"{split}_accuracy"] for record in found)

    def by_seed(found: list[Record]) -> dict[int, float]:
        return {seed: accuracy(runs) for seed, runs in sorted(grouped(found, lambda run: run.job.seed).items())}

    arms = grouped(
        records, lambda run: (run.job.dataset, run.job.model, run.job.arm or run.job.method, run.job.variant)
    )
    methods = grouped(records, lambda run: (run.job.arm or run.job.method, run.job.variant))
    by_image = None
    if tried.right and split == "val":
        right = grouped(records, lambda run: (run.job.dataset, len(tried.right[run.job.name])))
        sums = [np.sum([_shares(tried, run, metric) for run in runs], axis=0) for runs in right.values()]
        by_image = np.concatenate(sums) / len(records)
    return Means(
        by_seed=by_seed(records),
        by_arm={arm: Spread.of(list(by_seed(runs).values())) for arm, runs in arms.items()},
        nll=fmean(_metrics(record)[f"{split}_nll"] for record in records),
        by_method={method: Spread.of(list(by_seed(runs).values())) for method, runs in methods.items()},
        by_image=by_image,
    )


def _mcnemar(gaps: NDArray[np.float64]) -> float:
    """The p-value of McNemar's test with its continuity correction, for images that count in part."""
    lead = abs(gaps.sum()) - np.abs(gaps).max()
    return float(2 * special.ndtr(-lead / np.linalg.norm(gaps))) if lead > 0 else 1.0
