"""`best`: the runs that predict best together. The choice sees only validation data and the first look's seeds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from ensemblab.analysis.arms import grouped
from ensemblab.analysis.calibration import fit_temperature
from ensemblab.analysis.metrics import Floats, Logits, Predictions, blocks, of_members, pooled, stored, votes
from ensemblab.analysis.results import required_array
from ensemblab.analysis.verdicts import Sample
from ensemblab.config.specs import Plan, whole_model
from ensemblab.runs.folder import Run
from ensemblab.runs.planned import Member
from ensemblab.runs.scores import log_probabilities

BEST = "best"
MEMBERS = 5  # the most, and the most runs of one model that are considered
GAIN = 0.01  # the share of the NLL, or of 0.2 if that is more, that a further member must save
SHARES = (0.5, 0.25)  # of the logits, that it may get


@dataclass(frozen=True, eq=False)
class Candidate:
    """A run on the validation images, which the study's score gives their `weights`.

    `right` is 100 or 0 for each, and `calibrated` is the NLL at the run's fitted `temperature`.
    """

    run: Run
    weights: Floats
    right: Floats
    nll: float
    temperature: float
    calibrated: float


@dataclass(frozen=True)
class Best:
    """`score` is on validation images, in percent. The first member is the best single network.

    If its arm `tied` with another, NLL decided.
    """

    members: list[Member]
    score: float
    tied: bool = False


class Selector:
    """It reads each run once, so it can be asked again whenever one finishes."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._known, self._select = plan, dict[str, Candidate | None](), cache(_select)
        # In the order of the report's tables, which settles exact ties.
        models, rows = list(dict.fromkeys(whole_model(job.model) for job in plan.jobs)), list(plan.infos)
        jobs = [job for job in plan.jobs if job.seed in plan.seeds and plan.info(job).compared]
        jobs.sort(key=lambda job: (models.index(whole_model(job.model)), rows.index(plan.info(job).id)))
        self._order = {job.name: index for index, job in enumerate(jobs)}

    def best(self, runs: Iterable[Run]) -> dict[str, Best]:
        """For each data set that has a finished run with validation images. An arm that ever diverged has no part."""
        found: dict[str, list[Candidate]] = {}
        runs = sorted(
            (run for run in runs if run.record.job.name in self._order),
            key=lambda run: self._order[run.record.job.name],
        )
        lost = {_arm(run) for run in runs if run.record.divergence}
        for run in (run for run in runs if _arm(run) not in lost):
            if run.record.uid not in self._known:
                self._known[run.record.uid] = self._candidate(run)
            if candidate := self._known[run.record.uid]:
                found.setdefault(run.record.job.dataset, []).append(candidate)
        return {name: self._among(each) for name, each in found.items()}

    def _among(self, candidates: Sequence[Candidate]) -> Best:
        """The best seed of the best single-network arm, to which each model offers its runs of lowest NLL."""
        singles = [each for each in candidates if len(each.run.outcome.networks) == 1] or candidates
        arms = grouped(singles, lambda each: _arm(each.run)).values()
        first, scores = max(max(arms, key=lambda runs: _merit(*runs)), key=_merit), [_merit(*runs)[0] for runs in arms]
        models = grouped(sorted(candidates, key=lambda each: each.calibrated), lambda each: each.run.record.job.model)
        others = [each for ranked in models.values() for each in ranked[:MEMBERS] if each is not first]
        # The folds test on one another's training images, so an ensemble of them could not be scored.
        return replace(self._select(first, *others * (not self.plan.folds)), tied=scores.count(max(scores)) > 1)

    def _candidate(self, run: Run) -> Candidate | None:
        if (labels := run.array("val_labels")) is None:
            return None
        logits = stored(run, "val_logits")
        found, temperature = Predictions.read(logits, labels), fit_temperature(logits, labels)
        weights = Sample.of(self.plan.score, labels).weights
        calibrated = float(Predictions.read(pooled([logits], [1 / temperature]), labels).nll @ weights)
        right = np.where(found.correct, 100.0, 0.0)
        return Candidate(run, weights, right, float(found.nll.mean()), temperature, calibrated)


def _arm(run: Run) -> tuple[str, str, str]:
    dataset, model, arm = run.record.job.folder.split("/")
    return dataset, whole_model(model), arm


def _merit(*runs: Candidate) -> tuple[float, float]:
    """Rounded, so that equal counts of right answers tie however they are spread over the seeds."""
    return round(fmean(each.right @ each.weights for each in runs), 9), -fmean(each.nll for each in runs)


def _rows(logits: Logits, kept: NDArray[np.bool_]) -> Floats:
    return np.concatenate([logits[block][kept[block]] for block in blocks(logits)])


def _select(first: Candidate, *others: Candidate) -> Best:
    """Add the run that lowers NLL most, for as long as one does (Caruana et al., 2004).

    On a few hundred images, NLL is far less noisy than the score. So the score only vetoes a clear loss.
    """
    labels = required_array(first.run, "val_labels")
    rows = np.arange(len(labels)) % len(list(blocks(stored(first.run, "val_logits")))) == 0  # all, unless they are huge
    logits = {each: _rows(stored(each.run, "val_logits"), rows) / each.temperature for each in (first, *others)}

    def nll(mixed: Floats) -> float:
        own = log_probabilities(mixed)[np.arange(len(mixed)), labels[rows]]
        return -float(np.average(own, weights=first.weights[rows]))

    shares, mixed = {first: 1.0}, logits[first]
    while len(shares) < MEMBERS and (moves := [(each, s) for each in others if each not in shares for s in SHARES]):
        added, share = min(moves, key=lambda move: nll(mixed + move[1] * (logits[move[0]] - mixed)))
        before, mixed = nll(mixed), mixed + share * (logits[added] - mixed)
        if before - nll(mixed) < GAIN * max(before, 0.2):
            break
        shares = {each: own * (1 - share) for each, own in shares.items()} | {added: share}
    if len(shares) > 1:
        members = [Member.whole(each.run.record.job, share / each.temperature) for each, share in shares.items()]
        runs = {each.run.record.job.name: each.run for each in shares}
        right = 100.0 * (votes(of_members(members, runs, "val")) == labels)
        gains = first.weights * (right - first.right)
        if gains.sum() >= -np.linalg.norm(gains):  # within one standard error
            return Best(members, float(right @ first.weights))
    return Best([Member.whole(first.run.record.job)], _merit(first)[0])
