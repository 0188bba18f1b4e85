"""Reasons not to rely on a result: it is no better than a constant answer, or its training was unstable.

These are warnings, and choose nothing, so they may look at test images.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ensemblab.analysis.arms import Arm
from ensemblab.analysis.curves import Histories, predictor_curve
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.metrics import Floats
from ensemblab.analysis.results import Result
from ensemblab.analysis.sampling import Sample
from ensemblab.analysis.statistics import LEVEL, critical_t
from ensemblab.runs.folder import Run

GUESSING, UNSTABLE = "No skill shown", "Unstable training"
FALL, ERRORS = 10.0, 3.0  # a fall in accuracy counts beyond both so many points and so many standard errors


@dataclass(frozen=True)
class Doubt:
    """`reason` is a clause that names its run."""

    kind: str
    reason: str


def find_doubts(findings: Findings) -> dict[str, list[Doubt]]:
    """By the result's run, with at most one of each kind."""
    doubts = {}
    for arm in findings.arms:
        labels, groups = arm.results[0].predictions.labels, findings.groups.get(arm.setting.dataset)
        sample = Sample.of(findings.plan.score, labels, groups)
        for result in arm.results:
            unstable = [fall for run in result.runs for fall in _falls(run, findings.histories)]
            reasons = {GUESSING: list(_guessing(result, sample)), UNSTABLE: [*unstable, *_straggling(result, arm)]}
            doubts[result.run] = [Doubt(kind, found[0]) for kind, found in reasons.items() if found]
    return doubts


def _guessing(result: Result, sample: Sample) -> Iterator[str]:
    predictions, classes = result.predictions, result.runs[0].record.classes
    if len(answers := np.unique(predictions.predicted)) == 1:
        yield f'{result.run} always answers "{classes[answers[0]]}"'
        return
    commonest = np.bincount(predictions.labels).argmax()
    constant = 100.0 * (predictions.labels == commonest)
    gains = sample.scores(predictions) - constant
    if not clearly_positive(gains, sample):
        how = "not clearly" if gains @ sample.weights > 1e-9 else "no"
        yield (
            f"{result.run} scores {getattr(result, sample.metric):.1f}%, {how} better "
            f'than the {constant @ sample.weights:.1f}% of always answering "{classes[commonest]}"'
        )


def clearly_positive(gains: Floats, sample: Sample) -> bool:
    """A one-sided test of one model's gain on each image."""
    error, freedom = sample.error(gains[None]) or (0.0, 1.0)
    return bool(gains @ sample.weights > critical_t(freedom, 2 * LEVEL) * error)


def _falls(run: Run, histories: Histories) -> Iterator[str]:
    job, best, rate = run.record.job, 0.0, 0.0
    images = run.outcome.steps * job.recipe.batch_size / job.recipe.epochs
    for row in histories[job.name]:
        if "members_finished" in row:  # the next one may start anew, and within this epoch
            best = 0.0
            continue
        if row["lr"] > rate:  # a cyclic schedule gives up accuracy on purpose
            best = 0.0
        if _fell(best, row["train_accuracy"], images):
            yield (
                f"the training accuracy of {job.name} fell from {best:.0f}% to {row['train_accuracy']:.0f}% "
                f"by epoch {row['epoch']:.0f}"
            )
        best, rate = max(best, row["train_accuracy"]), row["lr"]
    # Held-out accuracy swings in healthy runs while the rate is high, so only where it ends counts.
    heldout = predictor_curve(histories, [job.name], "heldout_accuracy")
    labels = run.array(f"{run.record.heldout}_labels")
    if heldout and labels is not None and run.outcome.selected_epoch is None:
        best, last = heldout.mean.max(), heldout.mean[-1]
        if _fell(best, last, len(labels)):
            yield f"the held-out accuracy of {job.name} ended at {last:.0f}%, down from {best:.0f}%"


def _straggling(result: Result, arm: Arm) -> Iterator[str]:
    best = max(other.accuracy for other in arm.results)
    if _fell(best, result.accuracy, len(result.predictions.labels)):
        yield f"{result.run} scores {result.accuracy:.0f}%, where another seed scores {best:.0f}%"


def _fell(before: float, after: float, images: float) -> bool:
    """Both are percentages of `images`."""
    variance = (before * (100 - before) + after * (100 - after)) / images
    return bool(before - after > max(FALL, ERRORS * abs(variance) ** 0.5))
