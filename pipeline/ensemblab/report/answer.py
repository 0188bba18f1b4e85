"""The top of the page: the study's answer in one sentence, and the model to export."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ensemblab.analysis.arms import grouped
from ensemblab.analysis.choice import Choice
from ensemblab.analysis.comparisons import Comparison
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.verdicts import BETTER, EQUIVALENT, WORSE
from ensemblab.report.wording import SCORES, cost, counted, joined, signed, spoken

NAMED = 3  # the most methods that a clause lists
UNEVEN = 3  # times as many test images in the commonest class as in the rarest


@dataclass(frozen=True)
class Advice:
    """For one data set. Without validation data there is no `command`."""

    text: str
    command: str = ""
    warning: str = ""
    remarks: Sequence[str] = ()


def headline(findings: Findings) -> str:
    """It claims nothing but verdicts: those against plain training, where there are any."""
    found = [c for c in findings.comparisons if c.baseline.info.plain] or findings.comparisons
    if not found:
        lost = any(arm.diverged for arm in findings.every_arm)
        return f"Nothing can be compared, because {'training diverged' if lost else 'no method has a baseline'}."
    if all(c.difference.seeds == 1 for c in found):
        return "One seed is too few to say which method is better."
    if not any(c.difference.interval for c in found):
        return "All test images are of one group, which is too few to say which method is better."
    baselines = joined((spoken(c.baseline) for c in found), "or")
    if all(c.difference.verdict == EQUIVALENT for c in found):
        return f"Every method is equivalent to {baselines}, within a margin of {findings.plan.margin:g} in points."
    wins, losses = _clauses(found, BETTER, "beats", "beat"), _clauses(found, WORSE, "loses to", "lose to")
    if wins and all((c.arm.ratio("epochs", c.baseline) or 1) > 1 for c in found if c.difference.verdict == BETTER):
        wins[0] = f"Only {wins[0]}"
    return "; ".join([*(wins or [f"No method is shown to beat {baselines}"]), *losses]) + "."


def _clauses(comparisons: Sequence[Comparison], verdict: str, singular: str, plural: str) -> list[str]:
    clauses = []
    for baseline, found in grouped(comparisons, lambda c: spoken(c.baseline)).items():
        decided = {
            c.arm.label: c.arm.ratio("epochs", c.baseline) or 1 for c in found if c.difference.verdict == verdict
        }
        if decided:
            names = [name + f" ({epochs:.3g}× the epochs)" * (epochs != 1) for name, epochs in decided.items()]
            partly = any(c.difference.verdict != verdict for c in found if c.arm.label in decided)
            clause = f"{joined(names, most=NAMED)} {singular if len(names) == 1 else plural} {baseline}"
            clauses.append(clause + " for some data sets or models" * partly)
    return clauses


def advise(findings: Findings) -> Iterator[Advice]:
    score = findings.plan.score
    for choice in findings.choices:
        arm, setting = choice.arm, choice.arm.setting
        if not choice.chosen:
            lacking = "method that ends as one network" if arm.has("val_nll") else "validation data"
            yield Advice(f"There is no {lacking} for {setting.dataset_label}, so no model is recommended.")
            continue
        folder = "model" if len(findings.choices) == 1 else f"model-{setting.dataset}"
        labels = choice.result.runs[0].array("val_labels")
        images = "validation images" if labels is None else counted(len(labels), "validation image")
        whose = "Over all folds, its seed's" if choice.result.folds else "This run's"
        doubts = " ".join(f"{doubt.kind}: {doubt.reason}." for doubt in findings.doubts[choice.result.run])
        yield Advice(
            f"{setting.label}, trained with {spoken(arm)}, is the best single network on {images}. "
            + "Others tie with it, and it has the lowest NLL. " * choice.tied
            + f"{whose} test {SCORES[score]} is {choice.result.value(score):.2f}%.",
            shlex.join(["ensemblab", "export", choice.run, folder]),
            doubts and f"Do not rely on it. {doubts}",
            list(_remarks(findings, choice)),
        )


def _remarks(findings: Findings, choice: Choice) -> Iterator[str]:
    """Those that quote test scores are warnings, and choose nothing."""
    arm, score = choice.arm, findings.plan.score
    if ahead := choice.ahead:
        yield (
            f"{ahead.label}{f' ({ahead.setting.model_label})' * (ahead.setting != arm.setting)} scored higher on "
            f"validation images{' in the first look' * findings.plan.second_look}, {choice.scores[1]:.2f}% against "
            f"{choice.scores[0]:.2f}%, but it predicts with "
            f"{ahead.results[0].networks} networks."
        )
    for c in (c for c in findings.comparisons if c.baseline is (arm.plain or arm)):
        if c.arm is arm:
            gap, dearer = signed(c.difference.mean, "+.2f"), cost(arm, c.baseline)
            yield f"Against {spoken(c.baseline)}, it scores {gap} points. The verdict is {c.difference.verdict}."
            yield from [f"It takes {dearer}."] * bool(dearer)
        elif arm.info.budgeted and not c.arm.info.budgeted and c.difference.verdict != WORSE:
            yield f"{c.arm.label} costs far less to train, and its test score is {c.arm.spread(score).mean:.2f}%."
    counts = np.unique(choice.result.predictions.labels, return_counts=True)[1]
    if score == "accuracy" and counts.max() >= UNEVEN * counts.min():
        yield (
            f"The classes have {counts.min():,} to {counts.max():,} test images each. Counting all classes alike, it "
            f"scores {choice.result.balanced_accuracy:.2f}%. To judge that way, set score: balanced_accuracy."
        )
