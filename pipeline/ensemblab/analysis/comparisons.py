"""Each arm against its baselines, seed by seed and image by image, at a first look and any later one."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, TypeAdapter

from ensemblab.analysis.arms import Arm, by_setting, gather_arms
from ensemblab.analysis.results import Result, collect_results
from ensemblab.analysis.verdicts import UNDECIDED, Difference, Paired, Sample, compare
from ensemblab.config.sections import first_arm
from ensemblab.config.specs import PROBE, Plan
from ensemblab.data.store import About, about_file, read_about
from ensemblab.errors import UserError
from ensemblab.runs.folder import Run, read_run
from ensemblab.study import Study

LOOKS = "looks.json"


@dataclass(frozen=True)
class Comparison:
    """`difference` is the arm's `score` minus the baseline's."""

    arm: Arm
    baseline: Arm
    score: str
    difference: Difference

    @property
    def pairs(self) -> list[tuple[Result, Result]]:
        """Those that the verdict rests on."""
        return _pairs(self.arm, self.baseline)[: self.difference.seeds]


def compare_arms(arms: Sequence[Arm], score: str, plan: Plan, abouts: Mapping[str, About]) -> list[Comparison]:
    found = list(contests([arm for arm in arms if arm.has(score)]))
    pairs = (_paired(arm, baseline, score, abouts) for arm, baseline in found)
    differences = compare(pairs, plan.margin, len(plan.seeds) if plan.second_look else None)
    return [Comparison(*contest, score, each) for contest, each in zip(found, differences, strict=True)]


def contests(arms: Sequence[Arm]) -> Iterator[tuple[Arm, Arm]]:
    """Each arm with each of its baselines. A variant meets its own method in place of the paper's baselines."""
    for found in by_setting(arms).values():
        for arm in sorted(found, key=lambda arm: bool(arm.variant)):
            named = (arm.info.id,) if arm.variant else arm.info.baselines
            kin = {other.key: other for other in found if other.info.family == arm.info.family}
            baselines = dict.fromkeys([arm.plain, *map(kin.get, named)])
            yield from ((arm, baseline) for baseline in baselines if baseline and baseline is not arm)


def read_abouts(study: Study, plan: Plan) -> dict[str, About]:
    """By data set. They say which test images form a group."""
    folders = {data.name: study.data(data.name) for data in plan.datasets}
    return {name: read_about(folder) for name, folder in folders.items() if about_file(folder).is_file()}


def sample_of(result: Result, score: str, abouts: Mapping[str, About], dataset: str) -> Sample:
    """The images of `dataset` that the result was scored on."""
    shown = np.flatnonzero(~np.isnan(result.per_image(score)[dataset]))
    groups = np.array(abouts[dataset].test_groups)[shown] if dataset in abouts and abouts[dataset].test_groups else None
    labels = result.predictions.labels if score == "balanced_accuracy" else shown
    return Sample.of(score, labels, groups, len(result.folds) * (dataset == result.dataset))


def _paired(arm: Arm, baseline: Arm, score: str, abouts: Mapping[str, About]) -> Paired:
    scores, parts = [(own.per_image(score), base.per_image(score)) for own, base in _pairs(arm, baseline)], []
    for name in scores[0][0]:
        differences = np.array([own[name] - base[name] for own, base in scores])
        parts.append((sample_of(arm.results[0], score, abouts, name), differences[:, ~np.isnan(differences[0])]))
    return Paired(arm.setting, parts)


def _pairs(arm: Arm, baseline: Arm) -> list[tuple[Result, Result]]:
    """An ensemble of seeds is one result, which meets each of its members. A probe is the same for any seed."""
    if len(arm.results) == 1 and arm.job.code == PROBE and arm.job.network.frozen:
        return [(arm.results[0], base) for base in baseline.results]
    if not arm.per_seed:
        return [(arm.results[0], base) for base in baseline.results[: arm.results[0].networks]]
    return [(own, base) for own in arm.results for base in baseline.results if own.seed == base.seed]


class Look(BaseModel, frozen=True):
    """The seeds that a report judged, and the starts of its runs' uids."""

    seeds: list[int]
    runs: str


def undecided_arms(study: Study, plan: Plan, root: Path) -> list[tuple[str, str, str]]:
    """The (data set, model, arm) folders that get further seeds, judged by the first look's runs under `root`.

    They are those of the undecided arms, of their baselines, and of the teachers of both.
    """
    if not plan.second_look:
        return []
    first = plan.model_copy(update={"jobs": [job for job in plan.jobs if job.seed in plan.seeds]})
    runs = {job.name: read_run(root / job.name) for job in first.jobs}
    arms = [arm for arm in gather_arms(first, collect_results(first, runs), runs) if arm.results]
    comparisons = compare_arms(arms, plan.score, first, read_abouts(study, plan))
    pairs = [pair for c in comparisons if c.difference.verdict == UNDECIDED and c.arm.per_seed for pair in c.pairs]
    jobs = [run.record.job for pair in pairs for result in pair for run in result.runs]
    return sorted({(job.dataset, job.model, job.folder.rpartition("/")[2]) for job in jobs})


def looks_made(study: Study, plan: Plan, runs: Mapping[str, Run]) -> list[Look]:
    """The earlier reports that judged some of these runs with other seeds, and last the present one."""
    path, uids = study.reports / LOOKS, {run.record.uid[:8] for run in runs.values()}
    try:
        earlier = TypeAdapter(list[Look]).validate_json(path.read_bytes()) if path.exists() else []
    except ValueError as error:
        raise UserError(f"{path} is damaged. Restore it with git, or delete it to forget earlier reports.") from error
    seeds = plan.seeds
    if plan.budget:  # those of the comparisons that it bought
        seeds = list({job.seed for job in plan.jobs if job.arm != first_arm(job.network)})
    now = Look(seeds=sorted([*seeds, *plan.second_seeds]), runs=" ".join(sorted(uids)))
    # One seed gives no verdict, and so no chance of a false one.
    return [*(e for e in earlier if len(e.seeds) > 1 and e.seeds != now.seeds and uids & {*e.runs.split()}), now]


def looks_text(looks: list[Look]) -> str:
    return json.dumps([look.model_dump() for look in looks], indent=1) + "\n"
