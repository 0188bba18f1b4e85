"""Reasons not to rely on a result: it is no better than a constant answer, or its training was unstable.

These are warnings, and choose nothing, so they may look at test images.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ensemblab.analysis.arms import Arm, Histories, curve
from ensemblab.analysis.comparisons import sample_of
from ensemblab.analysis.results import Result
from ensemblab.analysis.verdicts import LEVEL, Sample, half_width
from ensemblab.data.store import About
from ensemblab.runs.folder import Run

GUESSING, UNSTABLE = "No better than guessing", "Unstable training"
FALL, ERRORS = 10.0, 3.0  # a fall in accuracy counts beyond both so many points and so many standard errors


@dataclass(frozen=True)
class Doubt:
    """`reason` is a clause that names its run's folder."""

    kind: str
    reason: str


def find_doubts(
    arms: Sequence[Arm], score: str, histories: Histories, abouts: Mapping[str, About]
) -> dict[str, list[Doubt]]:
    """By the result's run, with at most one of each kind."""
    doubts = {}
    for arm in arms:
        sample = sample_of(arm.results[0], score, abouts, arm.setting.dataset)
        best = max(result.accuracy for result in arm.results)
        for result in arm.results:
            unstable = [fall for run in result.runs for fall in _falls(run, histories)]
            if _fell(best, result.accuracy, len(sample.weights)):
                unstable += [f"{result.folders} scores {result.accuracy:.0f}%, where another seed scores {best:.0f}%"]
            reasons = {GUESSING: list(_guessing(result, sample)), UNSTABLE: unstable}
            doubts[result.run] = [Doubt(kind, found[0]) for kind, found in reasons.items() if found]
    return doubts


def _guessing(result: Result, sample: Sample) -> Iterator[str]:
    """A one-sided test of its gain over always answering the commonest class."""
    predictions, classes = result.predictions, result.runs[0].record.classes
    commonest = np.bincount(predictions.labels).argmax()
    own, constant = 100.0 * predictions.correct, 100.0 * (predictions.labels == commonest)
    _, error = sample.jackknife((own - constant)[None]) or (0.0, (0.0, 1.0))
    if len(answers := np.unique(predictions.predicted)) == 1:
        yield f'{result.folders} always answers "{classes[answers[0]]}"'
    elif (own - constant) @ sample.weights <= half_width([error], 2 * LEVEL):
        yield (
            f"{result.folders} scores {own @ sample.weights:.1f}%, which is not clearly above the "
            f'{constant @ sample.weights:.1f}% of always answering "{classes[commonest]}"'
        )


def _falls(run: Run, histories: Histories) -> Iterator[str]:
    job, best, rate = run.record.job, 0.0, 0.0
    if any("members_finished" in row for row in histories[job.name]):
        return  # each member starts anew or at a high rate, and gives up accuracy on purpose
    for row in histories[job.name]:
        best, now = best * (row["lr"] <= rate), row["train_accuracy"]  # so does a cycle, whenever its rate rises
        if _fell(best, now, run.outcome.steps * job.recipe.batch_size / job.recipe.epochs):
            yield f"the training accuracy of runs/{job.name} fell from {best:.0f}% to {now:.0f}%"
        best, rate = max(best, now), row["lr"]
    # Held-out accuracy swings in healthy runs while the rate is high, so only where it ends counts.
    heldout = [value for [value] in curve(histories, [job.name], "heldout_accuracy", combined=True).values()]
    labels = run.array(f"{run.record.heldout}_labels") if run.outcome.selected_epoch is None else None
    if heldout and labels is not None and _fell(max(heldout), heldout[-1], len(labels)):
        yield f"the held-out accuracy of runs/{job.name} ended at {heldout[-1]:.0f}%, down from {max(heldout):.0f}%"


def _fell(before: float, after: float, images: float) -> bool:
    """Both are percentages of `images`."""
    variance = (before * (100 - before) + after * (100 - after)) / images
    return bool(before - after > max(FALL, ERRORS * abs(variance) ** 0.5))
