"""What to export, what it gains over plain training and at what cost, and any reason not to rely on it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ensemblab.analysis.choice import Choice
from ensemblab.analysis.comparisons import is_plain_training
from ensemblab.analysis.doubts import Doubt, clearly_positive, find_doubts
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.sampling import Sample
from ensemblab.report.names import spoken
from ensemblab.report.wording import SCORES, conclusion_words, cost, gap, joined

UNEVEN = 3  # times as many test images in the commonest class as in the rarest


@dataclass(frozen=True)
class Advice:
    """For one data set. `warnings` come before the `command`, of which there is none without validation data."""

    text: str
    command: str = ""
    warnings: Sequence[str] = ()
    grounds: str = ""


def advise(findings: Findings) -> Iterator[Advice]:
    doubts, chosen = find_doubts(findings), [choice for choice in findings.choices if choice.chosen]
    for choice in chosen:
        arm, result, score = choice.arm, choice.result, findings.plan.score
        folder = "model" if len(chosen) == 1 else f"model-{arm.setting.dataset}"
        whose = "Its seed's cross-validated" if result.folds else "Its test"
        yield Advice(
            f"For {arm.setting.dataset_label}, the run to export is {choice.run}: {spoken(arm)}, chosen among single "
            f"networks on validation data. {whose} {SCORES[score]} is {getattr(result, score):.2f}%.",
            shlex.join(["ensemblab", "export", choice.run, folder]),
            _warnings(doubts[result.run]),
            " ".join(
                [
                    *_gain(findings, choice),
                    *_runner_up(findings, choice),
                    *_over_cheap(findings, choice),
                    *_uneven(findings, choice),
                ]
            ),
        )
    if without := [c.arm.setting.dataset_label for c in findings.choices if not c.arm.has("val_accuracy")]:
        yield Advice(f"There is no validation data for {joined(without)}, so no run is named for export.")


def _warnings(doubts: Sequence[Doubt]) -> list[str]:
    return [f"Do not rely on it. {' '.join(f'{doubt.kind}: {doubt.reason}.' for doubt in doubts)}"] if doubts else []


def _gain(findings: Findings, choice: Choice) -> Iterator[str]:
    for comparison in findings.scored:
        if comparison.arm is choice.arm and is_plain_training(comparison.baseline):
            yield (
                f"Against {spoken(comparison.baseline)}, with {cost([comparison])}, {choice.arm.label} is at "
                f"{gap(comparison)}: {conclusion_words(comparison)}."
            )


def _runner_up(findings: Findings, choice: Choice) -> Iterator[str]:
    """Where plain training itself is the choice, what passing over the others may cost."""
    rivals = [c for c in findings.scored if c.baseline is choice.arm and c.arm.trained]
    if rivals and is_plain_training(choice.arm):
        best = max(rivals, key=lambda rival: rival.arm.spread(f"val_{findings.plan.score}").mean)
        yield (
            f"That is plain training. The best other method on validation data, {best.arm.label}, with {cost([best])}, "
            f"is at {gap(best)}: {conclusion_words(best)}."
        )


def _over_cheap(findings: Findings, choice: Choice) -> Iterator[str]:
    """A warning, which chooses nothing: the training has not been shown to add to a reference such as the probe."""
    own, labels = choice.result, choice.result.predictions.labels
    sample = Sample.of(findings.plan.score, labels, findings.groups.get(own.dataset))
    for arm in findings.arms:
        if arm.setting == choice.arm.setting and choice.arm.info.budgeted and not arm.info.budgeted:
            gains = sample.scores(own.predictions) - sample.scores(arm.results[0].predictions)
            if not clearly_positive(gains, sample):
                score = getattr(arm.results[0], sample.metric)
                yield f"It is not clearly better than {arm.label}, which scores {score:.2f}% far below the budget."


def _uneven(findings: Findings, choice: Choice) -> Iterator[str]:
    counts = np.unique(choice.result.predictions.labels, return_counts=True)[1]
    if findings.plan.score == "accuracy" and counts.max() >= UNEVEN * counts.min():
        yield (
            f"The classes are uneven, with {counts.min():,} to {counts.max():,} test images, and its balanced accuracy "
            f"is {choice.result.balanced_accuracy:.2f}%. To judge by that, set score: balanced_accuracy in params.yaml."
        )
