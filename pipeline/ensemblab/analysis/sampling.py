"""What a difference would be on new images: an interval that covers the draw of the test set as well as the seeds.

It uses the variances that a bootstrap over seeds and images would estimate, in closed form. A bootstrap's percentiles
are too narrow with few seeds, so each variance gets the t quantile of its own degrees of freedom (Banerjee, 1961).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import hypot

import numpy as np
from scipy import optimize

from ensemblab.analysis.metrics import Floats, Labels, Predictions
from ensemblab.analysis.statistics import LEVEL, critical_t, standard_error
from ensemblab.config.specs import Plan
from ensemblab.data.about import about_file, read_about
from ensemblab.study import Study

LEAST_LOG_P = -30.0


@dataclass(frozen=True)
class Interval:
    """A 95% interval, and the two-sided p-value that goes with it. Both are for one difference alone."""

    low: float
    high: float
    p: float


@dataclass(frozen=True)
class Sample:
    """A test set as a metric weighs it. `weights` sum to 1, and `groups` count from 0, with one of each an image."""

    metric: str
    weights: Floats
    groups: Labels
    folds: int = 0

    @classmethod
    def of(cls, metric: str, labels: Labels, groups: Labels | None = None, folds: int = 0) -> "Sample":
        """`metric` is "accuracy", "balanced_accuracy", "nll" or "auroc". Without `groups`, images are drawn singly."""
        weights = 1 / np.bincount(labels)[labels] if metric == "balanced_accuracy" else np.ones(len(labels))
        numbered = np.arange(len(labels)) if groups is None else np.unique(groups, return_inverse=True)[1]
        return cls(metric, weights / weights.sum(), numbered, folds)

    @property
    def step(self) -> float:
        """The most that one image can move the metric by. NLL has no such step."""
        return 0.0 if self.metric == "nll" else (1 if self.metric == "auroc" else 100) * float(self.weights.max())

    def scores(self, predictions: Predictions) -> Floats:
        """For each image. Their weighted sum is the metric."""
        return predictions.nll if self.metric == "nll" else np.where(predictions.correct, 100.0, 0.0)

    def error(self, differences: Floats) -> tuple[float, float] | None:
        """The standard error that drawing the images adds to a mean of (seeds, images), and its degrees of freedom.

        A jackknife over groups, of which there must be two.
        """
        shares, seeds = np.bincount(self.groups, self.weights), len(differences)
        if len(shares) < 2:
            return None
        residuals = self.weights * (differences - (differences @ self.weights)[:, None])
        pulls = np.array([np.bincount(self.groups, row) for row in residuals]) / (1 - shares)
        # How seeds differ on one group is already in their own deviation, and would otherwise count twice.
        counted = pulls.var(axis=0, ddof=1).sum() / seeds if seeds > 1 else 0.0
        variance = ((pulls.mean(axis=0) ** 2).sum() - counted) * (len(shares) - 1) / len(shares)
        if self.folds:  # each trains on the others' test images, so errors correlate (Nadeau and Bengio, 2003)
            variance *= 1 + self.folds / (self.folds - 1)
        # Arms that agree on all n images may still differ on 3 in n new ones: allow one image each way.
        least = 2 * self.step**2
        # Where a few groups or rare classes carry most of the weight, only they count as observations.
        freedom = (shares**2).sum() ** 2 / (shares**4).sum() - 1
        return float(max(variance, least) ** 0.5), float(max(freedom, 1))

    def interval(self, differences: Floats, others: Sequence[tuple[float, float] | None] = ()) -> Interval | None:
        """For the mean of (seeds, images) paired differences. It contains the t interval over seeds.

        `others` has the `error` of each further set of images that the score rests on.
        """
        means = differences @ self.weights
        if len(means) < 2 or None in others or (images := self.error(differences)) is None:
            return None
        mean = float(means.mean())
        errors = [
            (standard_error(means.std(ddof=1), len(means), self.step), len(means) - 1),
            images,
            *filter(None, others),
        ]

        def margin(level: float) -> float:
            return hypot(*(critical_t(freedom, level) * error for error, freedom in errors))

        def excess(log_p: float) -> float:
            return margin(10**log_p) - abs(mean)

        if excess(0) >= 0:
            log_p = 0.0
        else:
            log_p = LEAST_LOG_P if excess(LEAST_LOG_P) <= 0 else optimize.brentq(excess, LEAST_LOG_P, 0, xtol=1e-9)
        return Interval(mean - margin(LEVEL), mean + margin(LEVEL), 10**log_p)


def read_groups(study: Study, plan: Plan) -> dict[str, Labels]:
    """The groups of the test images, for the data sets that are trained on and have any."""
    return groups_of(study, (job.dataset for job in plan.jobs))


def groups_of(study: Study, datasets: Iterable[str]) -> dict[str, Labels]:
    folders = {name: study.data(name) for name in datasets}
    groups = {name: read_about(folder).test_groups for name, folder in folders.items() if about_file(folder).is_file()}
    return {name: np.array(found) for name, found in groups.items() if found}
