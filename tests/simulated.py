"""Whole studies with known truths, taken through the real pairs of arms and the real verdicts.

An image is right where a sum of normal terms is below the arm's threshold: the image's difficulty, its group's, the
arm's own knack for both, the seed's luck, and noise. So each arm's true score on new images is known.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy import special

from ensemblab.analysis.arms import by_setting
from ensemblab.analysis.comparisons import contests
from ensemblab.analysis.findings import analyse
from ensemblab.analysis.verdicts import BETTER, EQUIVALENT, WORSE, Paired, Sample, compare
from ensemblab.plan.load import read_yaml
from ensemblab.studies.scaffold import presets
from synthetic import finished_study

ACCURACY = 0.8
# Standard deviations of the terms.
DIFFICULTY, KNACK, NOISE, LUCK = 1.0, 0.35, 0.45, 0.015
GROUP_DIFFICULTY, GROUP_KNACK = 0.5, 0.2
CONFIDENCE = 2.5  # from the sum of the terms to a logit, for NLL
NODES, NODE_WEIGHTS = special.roots_hermitenorm(60)


@dataclass(frozen=True)
class World:
    """`groups` are of uneven sizes. `rare` is the second class's share of the images, and makes the score balanced.

    `gain` is the true lead, in points, of the first arm of each setting that is not plain training, and `loss` how far
    all its other such arms trail. The seeds of that first "arm", or of its "baseline", may be five times as `noisy`.
    """

    images: int
    groups: int = 0
    rare: float = 0.0
    gain: float = 0.0
    loss: float = 0.0
    noisy: str = ""
    nll: bool = False


def shape(preset, folder):
    """The plan and arms of a preset, or of the default study."""
    raw = {**read_yaml(presets()[preset]), "trial": True, "tuning": {"trials": 0}, "second_look": False}
    findings = analyse(*finished_study(folder, {key: value for key, value in raw.items() if value}, images=6))
    return findings.plan, findings.arms


def simulate(plan, arms, world, studies, second_look=False, seed=0):
    """Each study's shares, as arrays. An ensemble of seeds is truly better than its members, and is counted apart."""
    rng, pairs, seeds = np.random.default_rng(seed), list(contests(arms)), len(plan.seeds)
    found = []
    for _ in range(studies):
        sample, scores, truths = _draw(arms, world, seeds, seeds * (1 + second_look), rng)
        paired = (Paired(a.setting, [(sample, scores[a] - scores[b][: len(scores[a])])]) for a, b in pairs)
        differences, counts = compare(paired, plan.margin, seeds if second_look else None), Counter()
        for (arm, baseline), difference in zip(pairs, differences, strict=True):
            truth, kind = round(truths[arm] - truths[baseline], 9), "" if arm.per_seed else "ensembles "
            right = {1: BETTER, -1: WORSE}.get(np.sign(truth) * sample.scale.sign)
            counts["false"] += difference.verdict in {BETTER, WORSE} - {right}
            counts.update({f"{kind}all": 1, f"{kind}real": bool(truth), f"{kind}found": difference.verdict == right})
            counts[f"{kind}covered"] += difference.interval[0] <= truth <= difference.interval[1]
            counts["equivalent"] += difference.verdict == EQUIVALENT
        found.append(
            {"false claim": counts["false"] > 0, "equivalent": counts["equivalent"] / len(pairs)}
            | {
                kind + share: counts[kind + share] / counts[kind + among]
                for kind in ("", "ensembles ")
                for share, among in (("found", "real"), ("covered", "all"))
                if counts[kind + among]
            }
        )
    return {name: np.array([study[name] for study in found], float) for name in found[0]}


def _draw(arms, world, first_look, seeds, rng):
    """The test set, each arm's (seeds, images) scores on it, and each arm's true score on new images."""
    labels = (np.arange(world.images) < world.images * (world.rare or 0.5)).astype(np.int64)
    sizes = rng.lognormal(0, 0.5, world.groups)
    groups = rng.choice(world.groups, world.images, p=sizes / sizes.sum()) if world.groups else None

    def effect(of_image, of_group):
        shared = rng.normal(0, of_group, world.groups)[groups] if world.groups else 0
        return (rng.normal(0, of_image, world.images) + shared).astype(np.float32)

    lasting = np.linalg.norm([DIFFICULTY, KNACK, *(GROUP_DIFFICULTY, GROUP_KNACK) * bool(world.groups)])
    difficulty = {name: effect(DIFFICULTY, GROUP_DIFFICULTY) for name in dict.fromkeys(a.setting.dataset for a in arms)}
    luck = rng.normal(0, LUCK, (seeds, 1))  # one seed's arms share their start
    scores, truths = {}, {}
    for found in by_setting(arms).values():
        leader, drawn = next(arm for arm in found if not arm.info.plain), {}
        for arm in found:
            if arm.per_seed:
                own = (
                    _five_times(world, lasting)
                    if arm is {"arm": leader, "baseline": leader.plain}.get(world.noisy)
                    else LUCK
                )
                of_run = np.linalg.norm([NOISE, LUCK, own])
                points = world.gain if arm is leader else 0 if arm.info.plain else -world.loss
                threshold = np.hypot(lasting, of_run) * special.ndtri(ACCURACY + points / 100)
                room = rng.standard_normal((seeds, world.images), np.float32) * np.float32(NOISE)
                room += (threshold + luck + rng.normal(0, own, (seeds, 1))).astype(np.float32)
                room -= difficulty[arm.setting.dataset] + effect(KNACK, GROUP_KNACK)
                drawn[arm] = room, threshold, of_run
            else:
                room, threshold, of_run = drawn[arm.plain]
                room, of_run = np.tile(room[:first_look].mean(axis=0), (first_look, 1)), of_run / first_look**0.5
            total = np.hypot(lasting, of_run)
            if world.nll:
                scores[arm] = np.logaddexp(0, -CONFIDENCE * room).astype(float)
                truths[arm] = np.average(np.logaddexp(0, -CONFIDENCE * (threshold + total * NODES)), 0, NODE_WEIGHTS)
            else:
                scores[arm], truths[arm] = 100.0 * (room > 0), 100 * special.ndtr(threshold / total)
    score = "nll" if world.nll else "balanced_accuracy" if world.rare else "accuracy"
    return Sample.of(score, labels, groups), scores, truths


def _five_times(world, lasting):
    """The luck that makes a score vary five times as much over seeds, counting the flips of single images."""
    total, edge = np.hypot(lasting, NOISE), special.ndtri(ACCURACY)
    flips = 2 * special.owens_t(edge, NOISE / np.hypot(total, lasting)) / world.images
    slope = np.exp(-(edge**2) / 2) / (2 * np.pi) ** 0.5 / total
    return (25 * LUCK**2 + 24 * flips / slope**2) ** 0.5


def cross_validated(images, folds, studies, seeds=5, signal=0.2, features=20, learners=2):
    """Learners that really train, in folds: nearest centroids, on separate features that are equally telling.

    For each study, whether any was told from the first: as the report does it, and if folds were independent.
    """
    rng, labels, found = np.random.default_rng(0), np.arange(images) % 2, {}
    signs, tested = 2 * labels - 1, np.arange(images) // 2 % folds
    for _ in range(studies):
        points = rng.normal(signal * signs[:, None], 1, (learners, images, features))
        right = np.zeros((learners, seeds, images))
        for fold in range(folds):
            own = tested == fold
            attention = rng.uniform(0.8, 1.2, (seeds, images)) * signs * ~own
            right[:, :, own] = 100 * ((attention @ points @ points[:, own].mT) * signs[own] > 0)
        for name, overlapping in (("false claim", folds), ("if folds were independent", 0)):
            sample = Sample.of("accuracy", labels, folds=overlapping)
            differences = compare((Paired("", [(sample, each - right[0])]) for each in right[1:]), margin=1)
            found.setdefault(name, []).append(any(each.verdict in (BETTER, WORSE) for each in differences))
    return {name: np.array(claims, float) for name, claims in found.items()}
