"""The top of the page: the study's answer in one sentence, and the model to export."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemblab.analysis.arms import grouped
from ensemblab.analysis.best import BEST
from ensemblab.analysis.comparisons import Comparison
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.metrics import balanced_accuracy
from ensemblab.analysis.recommendation import Recommendation, Tested
from ensemblab.analysis.results import required_array
from ensemblab.analysis.verdicts import BETTER, EQUIVALENT, WORSE
from ensemblab.report.wording import SCORES, cost, counted, joined, signed, spoken, with_prefix

NAMED = 3  # the most methods that a clause lists
CLASSES = 10  # the most that the first screen lists
UNEVEN = 3  # times as many test images in the commonest class as in the rarest


@dataclass(frozen=True)
class Advice:
    """For one data set. Without validation data there is no `command`."""

    text: str
    command: str = ""
    warning: str = ""
    remarks: Sequence[str] = ()
    decision: str = ""
    heading: str = ""
    classes: Sequence[tuple[str, ...]] = ()  # each one's name, test images, recall and precision


def headline(findings: Findings) -> str:
    """It claims nothing but verdicts: those against plain training, where there are any."""
    found = [c for c in findings.comparisons if c.baseline.info.plain] or findings.comparisons
    if not found and findings.plan.budget:
        return "The hours bought a model, but no comparison of methods."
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
    models = (c.arm.setting.model_label for c in found)  # a budget may have compared others than its best
    where = f"On {joined(models, most=NAMED)}: " if findings.plan.budget else ""
    return where + "; ".join([*(wins or [f"No method is shown to beat {baselines}"]), *losses]) + "."


def _clauses(comparisons: Sequence[Comparison], verdict: str, singular: str, plural: str) -> list[str]:
    clauses = []
    for baseline, found in grouped(comparisons, lambda c: spoken(c.baseline)).items():
        judged = [c for c in found if c.difference.verdict == verdict]
        if decided := {c.arm.label: c.arm.ratio("epochs", c.baseline) or 1 for c in judged}:
            names = [name + f" ({epochs:.3g}× the epochs)" * (epochs != 1) for name, epochs in decided.items()]
            partly = any(c.difference.verdict != verdict for c in found if c.arm.label in decided)
            clause = f"{joined(names, most=NAMED)} {singular if len(names) == 1 else plural} {baseline}"
            clauses.append(clause + " for some data sets or models" * partly)
    return clauses


def advise(findings: Findings) -> Iterator[Advice]:
    score = findings.plan.score
    for model in findings.recommendations:
        choice, setting = model.single, model.single.arm.setting
        if not choice.best:
            yield Advice(f"There is no validation data for {setting.dataset_label}, so no model is recommended.")
            continue
        several = len({job.dataset for job in findings.plan.jobs}) > 1
        command = [f"{setting.dataset}/{BEST}", f"model-{setting.dataset}"] if several else [BEST, "model"]
        images = counted(len(required_array(choice.result.runs[0], "val_labels")), "validation image")
        found, single = model.summary(score), f"{setting.label}, trained with {spoken(choice.arm)}"
        if model.is_single:
            text = (
                f"{single}, is the best model on {images}. "
                + "Others tie with it, and it has the lowest NLL. " * choice.best.tied
                + f"Its run is {choice.run}, and "
                + ("over all folds that seed's" if choice.result.folds else "its")
                + f" test {SCORES[score]} is {found[score]:.2f}%."
            )
        else:
            plan = findings.plan
            arms = Counter(f"{plan.info(m.job).label} on {plan.labels[f'model/{m.job.model}']}" for m in model.members)
            names = (f"{count} × " * (count > 1) + name for name, count in arms.items())
            text = (
                f"The best model on {images} has {found['networks']} networks: {joined(names)}. "
                f"Its test {SCORES[score]} is {found[score]:.2f}%{_cost(found)}."
            )
        remarks = [
            f"The best single network is {single}: {found['single'][score]:.2f}%{_cost(found['single'])}. "
            f"To get it, export {choice.run}."
        ] * (choice.chosen and not model.is_single)
        members = [choice.result.run] if model.is_single else found["members"]
        doubts = " ".join(f"{doubt.kind}: {doubt.reason}." for run in members for doubt in findings.doubts[run])
        tested = sorted((row for row in found["classes"] if row["images"]), key=lambda row: row["recall"])
        yield Advice(
            text,
            shlex.join(["ensemblab", "export", *command]),
            doubts and f"Do not rely on it. {doubts}",
            [*remarks, *_remarks(findings, model)],
            _decision(model.decision) if model.decision else "",
            "Class" if len(tested) <= CLASSES else f"The {CLASSES} weakest of {len(tested):,}",
            [
                (r["class"], f"{r['images']:,}", _percent(r["recall"]), _percent(r["precision"]))
                for r in tested[:CLASSES]
            ],
        )


def _cost(model: Mapping[str, Any]) -> str:
    return f", for {with_prefix(model['flops_inference'])}FLOP an image" if model["flops_inference"] else ""


def _percent(value: float | None) -> str:
    return "none" if value is None else f"{value:.1f}%"


def _decision(found: Tested) -> str:
    rule, (low, high) = found.rule, found.interval
    reached = f"{found.reached:.1%} ({low:.1%} to {high:.1%})"
    if rule.label is None:
        text = f"You asked for sets of labels that hold the true one {100 * rule.target:g}% of the time. "
        text += f"On test images they held it {reached} of the time, with {found.size:.2f} labels on average."
    else:
        text = f'You asked to find {100 * rule.target:g}% of "{rule.label}". '
        text += f"On test images the model found {reached}. " if found.images else "No test image has that class. "
        text += f"With that threshold its accuracy is {found.predictions.accuracy:.2f}%, and its classes fare as below."
    return f"{text} The threshold was set on {counted(rule.images, 'image')} that neither trained nor chose the model."


def _remarks(findings: Findings, model: Recommendation) -> Iterator[str]:
    """Those that quote test scores are warnings, and choose nothing."""
    arm, score = model.single.arm, findings.plan.score
    for c in (c for c in findings.comparisons if c.baseline is (arm.plain or arm)):
        if c.arm is arm:
            gap, dearer = signed(c.difference.mean, "+.2f"), cost(arm, c.baseline)
            yield f"Against {spoken(c.baseline)}, it scores {gap} points. The verdict is {c.difference.verdict}."
            yield from [f"It takes {dearer}."] * bool(dearer)
        elif arm.info.budgeted and not c.arm.info.budgeted and c.difference.verdict != WORSE:
            yield f"{c.arm.label} costs far less to train, and its test score is {c.arm.spread(score).mean:.2f}%."
    counts = np.unique(model.test.labels, return_counts=True)[1]
    if score == "accuracy" and counts.max() >= UNEVEN * counts.min():
        yield (
            f"The classes have {counts.min():,} to {counts.max():,} test images each. Counting all classes alike, "
            f"the best model scores {balanced_accuracy(model.test):.2f}%. "
            "To judge that way, set score: balanced_accuracy."
        )
