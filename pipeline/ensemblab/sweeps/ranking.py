"""Score a sweep's points and put them in order. Only validation data can give a rank."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from ensemblab.analysis.statistics import BETTER, Spread, judge_family
from ensemblab.config.specs import Job
from ensemblab.results.record import Record
from ensemblab.sweeps.grid import Point, affected_jobs, why_incomparable

NO_VALIDATION = "there is no validation data, and test data must not choose. Set the data set's `validation` above 0"


@dataclass(frozen=True)
class Tried:
    """A point that has been run. `records` are its finished runs, by name, and `error` says why it failed."""

    point: Point
    experiment: str
    records: dict[str, Record] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True)
class Score:
    """Means over the affected runs. `by_seed` and `by_arm` are of the accuracy, in percent."""

    by_seed: dict[int, float]
    by_arm: dict[tuple[str, str, str, str], Spread]  # data set, model, method and variant
    nll: float

    @property
    def accuracy(self) -> Spread:
        return Spread.of(list(self.by_seed.values()))


@dataclass(frozen=True)
class Standing:
    tried: Tried
    score: Score | None
    rank: int | None = None


Row = Standing  # its earlier name


@dataclass(frozen=True)
class Ranking:
    """`rows` are in the grid's order. `split` is "test" only with a `refusal`, which says why there are no ranks."""

    rows: list[Standing]
    split: str
    refusal: str | None

    @property
    def best_first(self) -> list[Standing]:
        return sorted(self.rows, key=lambda row: (row.rank or 0) if row.score else len(self.rows) + 1)

    @property
    def winner(self) -> Standing | None:
        return next((row for row in self.rows if row.rank == 1), None)

    @property
    def caution(self) -> str | None:
        """Whether the seeds can tell the winner from the others, allowing for the number of comparisons."""
        scores = [row.score for row in self.best_first if row.score and row.rank]
        if len(scores) < 2:
            return None
        if len(scores[0].by_seed) < 2:
            return "With one seed, the order may be chance."
        gaps = [[value - other.by_seed[seed] for seed, value in scores[0].by_seed.items()] for other in scores[1:]]
        close = sum(difference.verdict != BETTER for difference in judge_family(gaps))
        others = f"{close} other{'s' * (close > 1)}"
        return f"The seeds cannot tell the best point from {others} (paired t tests, Holm, 5%)." if close else None


def rank(points: Sequence[Tried]) -> Ranking:
    """By mean validation accuracy over the runs that the swept keys affect. Lower validation NLL breaks a tie."""
    grid = [tried.point for tried in points]
    affected = affected_jobs(grid)
    records = [[] if tried.error else _among(tried, affected) for tried in points]
    validated = all("val_accuracy" in _metrics(record) for found in records for record in found)
    refusal = why_incomparable(grid) if validated else NO_VALIDATION
    split = "val" if validated else "test"
    scores = [_score(found, split) if found else None for found in records]
    # Rounded, so that equal counts of right answers tie however they are spread over the runs.
    keys = {index: (-round(s.accuracy.mean, 9), s.nll) for index, s in enumerate(scores) if s and not refusal}
    ranks = {index: place for place, index in enumerate(sorted(keys, key=keys.__getitem__), 1)}
    return Ranking(
        [Standing(tried, scores[index], ranks.get(index)) for index, tried in enumerate(points)], split, refusal
    )


def _among(tried: Tried, jobs: Iterable[Job]) -> list[Record]:
    return [tried.records[job.name] for job in jobs if job.name in tried.records]


def _metrics(record: Record) -> dict[str, float]:
    return record.outcome.metrics if record.outcome else {}


def _score(records: list[Record], split: str) -> Score:
    def accuracies(belongs: Callable[[Job], object], group: object) -> list[float]:
        return [_metrics(record)[f"{split}_accuracy"] for record in records if belongs(record.job) == group]

    def arm_of(job: Job) -> tuple[str, str, str, str]:
        return job.dataset, job.model, job.method, job.variant

    jobs = [record.job for record in records]
    return Score(
        by_seed={seed: fmean(accuracies(lambda job: job.seed, seed)) for seed in sorted({job.seed for job in jobs})},
        by_arm={arm: Spread.of(accuracies(arm_of, arm)) for arm in dict.fromkeys(map(arm_of, jobs))},
        nll=fmean(_metrics(record)[f"{split}_nll"] for record in records),
    )
