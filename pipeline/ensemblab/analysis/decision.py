"""Set a decision's threshold on calibration images by split conformal prediction, and see what test images give."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from ensemblab.analysis.logits import blocks, of_members
from ensemblab.analysis.metrics import Predictions
from ensemblab.analysis.results import required_array
from ensemblab.config.decision import Decision, Rule
from ensemblab.data.store import CALIBRATION
from ensemblab.runs.ensembles import Member
from ensemblab.runs.folder import Run
from ensemblab.runs.scores import log_probabilities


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
