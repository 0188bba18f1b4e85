"""Each arm's trials and what they chose. Nothing else in the report reads tuning's files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ensemblab.analysis.arms import Arm, Setting
from ensemblab.config.plan import read_choices
from ensemblab.config.settings import Point, Range, Space
from ensemblab.config.specs import Plan, whole_model
from ensemblab.errors import UserError
from ensemblab.study import Study

COLUMNS = ("dataset", "model", "arm", "trial", "lr", "val_accuracy", "chosen")


@dataclass(frozen=True)
class TunedArm:
    """`arm` is None for a teacher that has no row of its own. `trials` are its rows of reports/tuning.csv.

    `values` are the chosen ones, of the settings that varied. The best of those in `edges` may lie beyond the trials.
    `untried` are the settings that were to be searched, and never varied.
    """

    setting: Setting
    arm: Arm | None
    label: str
    trials: list[dict[str, Any]]
    values: dict[str, Any]
    edges: list[str]
    untried: list[str]
    flops: int


def tuned_arms(study: Study, plan: Plan, arms: Sequence[Arm]) -> list[TunedArm]:
    choices = read_choices(plan, study)
    if len(choices) < len(plan.searches):
        raise UserError("Tuning has not chosen every arm's settings yet. Run `dvc repro`.")
    jobs, found = {job.folder: job for job in plan.jobs}, []
    rows = {(arm.setting.dataset, arm.setting.model, arm.info.id, arm.variant): arm for arm in arms}
    for search in plan.searches:
        (dataset, model, name), tuned, job = search.arm.split("/"), choices[search.arm], jobs.get(search.arm)
        arm = rows.get((dataset, whole_model(model), plan.info(job).id, job.variant)) if job else None
        points, best = tuned.points, tuned.points[tuned.winner]
        edges = [key for key in search.space if _at_edge(key, search.space[key], best, points)]
        trials = [
            {"dataset": dataset, "model": model, "arm": arm.key if arm else name, "trial": index + 1}
            | {"lr": point.get("lr", search.trials[0].recipe.lr), "val_accuracy": trial.accuracy}
            | {"chosen": index == tuned.winner, "val_balanced_accuracy": trial.balanced_accuracy, "val_nll": trial.nll}
            | {"epochs": trial.epochs, "flops": trial.flops, "rate_unbracketed": "lr" in edges}
            | {f"settings.{key}": value for key, value in point.items() if key != "lr"}
            for index, (point, trial) in enumerate(zip(points, tuned.trials, strict=True))
        ]
        varied = [key for key in best if key not in search.following and any(p[key] != best[key] for p in points)]
        values = {key: best[key] for key in (*varied, *search.inherits)}
        untried = [key for key in search.space if all(point[key] == best[key] for point in points)]
        label = arm.label if arm else f"{name} (teacher)"
        flops = tuned.teacher_flops + sum(trial.flops for trial in tuned.trials)
        found.append(TunedArm(Setting.of(plan, dataset, model), arm, label, trials, values, edges, untried, flops))
    return found


def _at_edge(name: str, space: Space, best: Point, points: Sequence[Point]) -> bool:
    """A rate is, unless a higher and a lower one were tried. Another setting is, if it was moved to its range's end."""
    value, tried = best[name], {x for point in points if isinstance(x := point[name], int | float)}
    if not isinstance(value, int | float) or isinstance(value, bool) or (name != "lr" and len(tried) < 2):
        return False
    if name != "lr" and isinstance(space, Range):
        return not space.at(0.1) < value < space.at(0.9)
    return value in (min(tried), max(tried))


def trials_frame(arms: Sequence[TunedArm]) -> pd.DataFrame:
    """A diverged trial has no scores. Each other setting that was tried has a column at the end."""
    rows = [trial for arm in arms for trial in arm.trials]
    return pd.DataFrame(rows, dtype=object) if rows else pd.DataFrame(columns=list(COLUMNS))
