"""Whole studies with known truths, taken through the real comparisons to the real headline.

An image is right where a sum of normal terms is below the arm's threshold: the image's difficulty, its group's, the
arm's own knack for both, the seed's luck, and noise. So each arm's accuracy is known, on these images and on new ones.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from ensemblab.analysis.comparisons import compare, is_plain_training
from ensemblab.analysis.findings import analyse
from ensemblab.analysis.metrics import Predictions, balanced_accuracy
from ensemblab.analysis.sampling import Sample
from ensemblab.analysis.statistics import BETTER, LEVEL, WORSE
from ensemblab.plan.load import read_yaml
from ensemblab.report.answer import headline
from ensemblab.studies.scaffold import presets
from synthetic import finished_study

ACCURACY = 0.8
# Standard deviations of the terms.
DIFFICULTY, KNACK, NOISE, LUCK = 1.0, 0.35, 0.45, 0.015
GROUP_DIFFICULTY, GROUP_KNACK = 0.5, 0.2


@dataclass(frozen=True)
class World:
    """`groups` are of uneven sizes. `rare` is the second class's share of the images, and makes the score balanced.

    `gain` is the true lead, in points, of the first arm of each setting that is not plain training.
    """

    images: int
    groups: int = 0
    rare: float = 0.0
    gain: float = 0.0


def shape(preset, folder):
    """The plan and arms of a preset, or of the default study."""
    findings = analyse(*finished_study(folder, {**read_yaml(presets()[preset]), "trial": True}, images=6))
    return findings.plan, [arm for arm in findings.arms if arm.per_seed]


def simulate(plan, arms, world, studies, seed=0):
    """Shares: of studies with a false claim, and of differences inside each interval or rightly concluded."""
    rng, counts = np.random.default_rng(seed), Counter()
    plan = plan.model_copy(update={"score": "balanced_accuracy" if world.rare else "accuracy"})
    for _ in range(studies):
        truths, groups = _draw(arms, world, rng)
        comparisons = compare(list(truths), plan.score, groups)
        sentence, false = headline(comparisons, plan), False
        for c in comparisons:
            here, anywhere = np.subtract(truths[c.arm], truths[c.baseline])
            counts["differences"] += 1
            counts["this test set"] += c.difference.low <= here <= c.difference.high
            counts["new images"] += c.on_new.low <= anywhere <= c.on_new.high
            counts["new images, by seeds alone"] += c.difference.low <= anywhere <= c.difference.high
            counts["real"] += anywhere != 0
            if c.conclusion in (BETTER, WORSE):
                right = anywhere > 0 if c.conclusion == BETTER else anywhere < 0
                counts["found"] += right
                false |= not right
        if not world.gain:  # then whatever the sentence claims is false
            counts["false winner"] += "beat" in sentence.removeprefix("No method is shown to beat")
            false |= bool(re.search("(is|are) (better|worse)", sentence))
        counts["false claim"] += false
    intervals = ("this test set", "new images", "new images, by seeds alone")
    return {
        **{name: counts[name] / studies for name in ("false claim", "false winner")},
        **{name: counts[name] / counts["differences"] for name in intervals},
        "found": counts["found"] / max(counts["real"], 1),
    }


def _draw(arms, world, rng):
    """Each arm with new results, mapped to its true score on this test set and on new images."""
    labels = (np.arange(world.images) < world.images * (world.rare or 0.5)).astype(np.int64)
    weights = 1 / (2 * np.bincount(labels)[labels])
    sizes = rng.lognormal(0, 0.5, world.groups)
    groups = rng.choice(world.groups, world.images, p=sizes / sizes.sum()) if world.groups else None

    def effect(of_image, of_group):
        shared = rng.normal(0, of_group, world.groups)[groups] if world.groups else 0
        return rng.normal(0, of_image, world.images) + shared

    of_run = np.hypot(NOISE, LUCK * 2**0.5)
    total = np.linalg.norm([DIFFICULTY, KNACK, of_run, *(GROUP_DIFFICULTY, GROUP_KNACK) * bool(world.groups)])
    difficulty = {name: effect(DIFFICULTY, GROUP_DIFFICULTY) for name in dict.fromkeys(a.setting.dataset for a in arms)}
    luck = rng.normal(0, LUCK, len(arms[0].results))  # one seed's arms share their start
    leaders = {arm.setting: arm for arm in reversed(arms) if not is_plain_training(arm)}
    truths = {}
    for arm in arms:
        accuracy = ACCURACY + world.gain / 100 * (arm is leaders[arm.setting])
        room = total * special.ndtri(accuracy) - difficulty[arm.setting.dataset] - effect(KNACK, GROUP_KNACK)
        results = []
        for result, shared in zip(arm.results, luck, strict=True):
            wrong = NOISE * rng.standard_normal(world.images, np.float32) > room + shared + rng.normal(0, LUCK)
            found = Predictions(labels, labels ^ wrong, weights, classes=2)
            scores = {"accuracy": found.accuracy, "balanced_accuracy": balanced_accuracy(found) if world.rare else 0}
            results.append(replace(result, predictions=found, **scores))
        truths[replace(arm, results=tuple(results))] = 100 * special.ndtr(room / of_run) @ weights, 100 * accuracy
    return truths, dict.fromkeys(difficulty, groups) if world.groups else {}


def cross_validated(images, folds, studies, seeds=5, signal=0.2, features=20):
    """Two learners that really train, in folds: nearest centroids, on separate features that are equally telling.

    Shares of studies that tell them apart on new images: as the report does, and if folds were independent.
    """
    rng, labels, counts = np.random.default_rng(0), np.arange(images) % 2, Counter()
    signs, tested = 2 * labels - 1, np.arange(images) // 2 % folds
    for _ in range(studies):
        points = rng.normal(signal * signs[:, None], 1, (2, images, features))
        right = np.zeros((2, seeds, images))
        for fold in range(folds):
            own = tested == fold
            attention = rng.uniform(0.8, 1.2, (seeds, images)) * signs * ~own
            right[:, :, own] = 100 * ((attention @ points @ points[:, own].mT) * signs[own] > 0)
        for name, overlapping in (("false claim", folds), ("if folds were independent", 0)):
            counts[name] += Sample.of("accuracy", labels, folds=overlapping).interval(right[0] - right[1]).p < LEVEL
    return {name: count / studies for name, count in counts.items()}
