"""Looking at a study's test scores more than once: as planned beforehand, or by adding seeds after a report."""

import json
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from ensemblab.analysis.arms import gather_arms
from ensemblab.analysis.comparisons import compare_arms, read_abouts
from ensemblab.analysis.results import collect_results
from ensemblab.analysis.verdicts import UNDECIDED
from ensemblab.config.budget import first_arm
from ensemblab.config.specs import Plan
from ensemblab.errors import UserError
from ensemblab.runs.folder import Run, read_run
from ensemblab.study import Study

LOOKS = "looks.json"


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
