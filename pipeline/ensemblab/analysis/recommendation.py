"""The model to export for each data set: `best`, with its decision, its cost and what the test images gave."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betaincinv

from ensemblab.analysis import metrics
from ensemblab.analysis.arms import Arm, grouped
from ensemblab.analysis.best import Best, Selector
from ensemblab.analysis.metrics import Predictions, blocks, of_members
from ensemblab.analysis.results import Result, inference_cost, required_array
from ensemblab.config.sections import Decision, Rule
from ensemblab.config.specs import Plan
from ensemblab.data.store import CALIBRATION
from ensemblab.runs.folder import Run
from ensemblab.runs.planned import Member
from ensemblab.runs.scores import log_probabilities


@dataclass(frozen=True)
class Choice:
    """The arm and result of `best`'s first member. `run` is the result's own or, under cross-validation, a fold's.

    Without validation data there is no `best`, and they are merely the data set's first.
    """

    arm: Arm
    result: Result
    run: str
    best: Best | None

    @property
    def chosen(self) -> bool:
        return self.best is not None and self.result.networks == 1


def choose(arms: Sequence[Arm], plan: Plan) -> Iterator[Choice]:
    for dataset, own in grouped(arms, lambda arm: arm.setting.dataset).items():
        trained = [(a, r, each.runs[0]) for a in own if not a.info.pools for r in a.results for each in r.folds or [r]]
        best = Selector(plan).best(run for _, _, run in trained).get(dataset)
        arm, result, run = next(each for each in trained if not best or each[2].record.job == best.members[0].job)
        yield Choice(arm, result, run.record.job.name, best)


@dataclass(frozen=True)
class Tested:
    """What a rule gave for the `images` test images that its target is about, as shares.

    `reached` is the recall or coverage, with its exact 95% `interval`. `size` is the mean number of labels in an
    answer, and `predictions` has the first label of each.
    """

    rule: Rule
    images: int
    reached: float
    interval: tuple[float, float]
    size: float
    predictions: Predictions


def set_rule(asked: Decision, members: Sequence[Member], runs: Mapping[str, Run]) -> Rule:
    """Of n scores, a new image's lies below the k-th lowest with a chance of k / (n + 1) (Vovk et al., 2005)."""
    run = runs[members[0].job.name]
    labels = required_array(run, f"{CALIBRATION}_labels")
    scores = np.sort(
        -Predictions.read(of_members(members, runs, CALIBRATION), labels).nll[asked.about(run.record.classes, labels)]
    )
    rank = math.floor(round((1 - asked.target) * (len(scores) + 1), 9))
    return Rule(label=asked.label, target=asked.target, threshold=float(scores[rank - 1]), images=len(scores))


def tested(asked: Decision, members: Sequence[Member], runs: Mapping[str, Run]) -> Tested:
    rule, run = set_rule(asked, members, runs), runs[members[0].job.name]
    logits, labels, classes = of_members(members, runs, "test"), required_array(run, "test_labels"), run.record.classes
    found = Predictions.read(logits, labels)
    said, sizes = found.predicted, np.ones(len(labels))
    for rows in blocks(logits):
        enough = log_probabilities(logits[rows]) >= rule.threshold
        if rule.label is None:
            sizes[rows] = enough.sum(axis=1).clip(min=1)
        else:
            said[rows][enough[:, classes.index(rule.label)]] = classes.index(rule.label)
    about = np.ones(len(labels), bool) if rule.label is None else labels == classes.index(rule.label)
    hits, count = int((found.correct | (-found.nll >= rule.threshold))[about].sum()), int(about.sum())
    low = betaincinv(hits, count - hits + 1, 0.025) if hits else 0.0
    high = betaincinv(hits + 1, count - hits, 0.975) if hits < count else 1.0
    return Tested(rule, count, hits / max(count, 1), (float(low), float(high)), float(sizes.mean()), found)


@dataclass(frozen=True)
class Recommendation:
    """`single` is the best single network. Without validation images nothing is recommended, and `val_score` is None.

    `test` is what the members predict together, and under cross-validation what all folds of that seed do.
    """

    single: Choice
    members: list[Member]
    runs: Mapping[str, Run]
    val_score: float | None
    test: metrics.Predictions
    decision: Tested | None

    @property
    def classes(self) -> list[str]:
        return self.single.result.runs[0].record.classes

    @property
    def is_single(self) -> bool:
        return [member.job.name for member in self.members] == [self.single.run]

    @property
    def folders(self) -> str:
        return self.single.result.folders if self.is_single else " + ".join(f"runs/{m.job.name}" for m in self.members)

    def summary(self, score: str) -> dict[str, Any]:
        """Its entry in reports/best.json. Recall and precision are in percent, and after the decision, if any."""
        runs, result = [self.runs[member.job.name] for member in self.members], self.single.result
        parameters, flops = inference_cost(runs)
        answers, val = self.decision.predictions if self.decision else self.test, f"val_{score}"
        own = {val: self.val_score, "accuracy": self.test.accuracy}
        own |= {"balanced_accuracy": metrics.balanced_accuracy(self.test), "nll": float(self.test.nll.mean())}
        own |= {"networks": sum(len(run.outcome.networks) for run in runs)}
        own |= {"parameters_inference": parameters, "flops_inference": flops}
        counts = np.bincount(answers.labels, minlength=answers.classes)
        rows = zip(self.classes, counts.tolist(), metrics.recall(answers), metrics.precision(answers), strict=True)
        found = {
            "members": [run.record.job.name for run in runs],
            **own,
            "single": {"run": self.single.run, **{name: result.value(name) for name in own}},
            "classes": [
                {"class": name, "images": images, "recall": _known(recall), "precision": _known(precision)}
                for name, images, recall, precision in rows
            ],
        }
        if decided := self.decision:
            measured = {"test_images": decided.images, "reached": decided.reached, "interval": decided.interval}
            found["decision"] = decided.rule.model_dump() | measured | {"labels_per_image": decided.size}
        return found


def recommend(single: Choice, runs: Mapping[str, Run], plan: Plan) -> Recommendation:
    best = single.best
    members, test = best.members if best else [Member.whole(runs[single.run].record.job)], single.result.predictions
    if not plan.folds:
        labels = required_array(runs[members[0].job.name], "test_labels")
        test = metrics.Predictions.read(of_members(members, runs, "test"), labels)
    decision = tested(plan.decision, members, runs) if plan.decision else None
    return Recommendation(single, members, runs, best.score if best else None, test, decision)


def _known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
