"""Each arm's trials and what they chose, as the report shows them."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from pydantic import JsonValue

from ensemblab.analysis.arms import Arm, Setting
from ensemblab.config.choices import Tuned, read_choices
from ensemblab.config.folds import whole_model
from ensemblab.config.search import Range
from ensemblab.config.specs import Plan, Search
from ensemblab.errors import UserError
from ensemblab.study import Study

COLUMNS = ("dataset", "model", "arm", "trial", "lr", "val_accuracy", "chosen")


@dataclass(frozen=True)
class TunedArm:
    """`arm` is None for a teacher that has no row of its own."""

    search: Search
    tuned: Tuned
    setting: Setting
    arm: Arm | None

    @property
    def name(self) -> str:
        return self.search.arm.rpartition("/")[2]

    @property
    def label(self) -> str:
        return self.arm.label if self.arm else f"{self.name} (teacher)"

    @property
    def rates(self) -> list[float]:
        return [job.recipe.lr for job in self.search.trials]

    @property
    def flops(self) -> int:
        return self.tuned.teacher_flops + sum(trial.flops for trial in self.tuned.trials)

    @property
    def values(self) -> dict[str, JsonValue]:
        return self.search.points[self.tuned.winner]

    @property
    def edges(self) -> list[str]:
        """The settings whose best value may lie outside what was tried.

        That is so of a rate that is the highest or lowest tried, and of any value in its range's outer tenth.
        """
        found = []
        for name, space in self.search.space.items():
            value, tried = self.values[name], [point[name] for point in self.search.points]
            numbers = sorted({each for each in tried if isinstance(each, int | float) and not isinstance(each, bool)})
            if len(numbers) < 2 or not isinstance(value, int | float):
                continue
            if name != "lr" and isinstance(space, Range):
                at_edge = not space.at(0.1) < value < space.at(0.9)
            else:
                listed = [each for each in space if isinstance(each, int | float)] if isinstance(space, list) else []
                at_edge = value in (min(numbers + listed), max(numbers + listed))
            found += [name] * at_edge
        return found


def tuned_arms(study: Study, plan: Plan, arms: Sequence[Arm]) -> list[TunedArm]:
    choices = read_choices(plan, study)
    if len(choices) < len(plan.searches):
        raise UserError("Tuning has not chosen every arm's settings yet. Run `dvc repro`.")
    jobs = {job.folder: job for job in plan.jobs}
    rows = {(arm.setting.dataset, arm.setting.model, arm.info.id, arm.variant): arm for arm in arms}
    found = []
    for search in plan.searches:
        setting, job = Setting.of(plan, search.trials[0].dataset, search.trials[0].model), jobs.get(search.arm)
        arm = rows.get((job.dataset, whole_model(job.model), plan.info(job).id, job.variant)) if job else None
        found.append(TunedArm(search, choices[search.arm], setting, arm))
    return found


def trials_frame(arms: Sequence[TunedArm]) -> pd.DataFrame:
    """reports/tuning.csv. A diverged trial has no scores. Each other setting that was tried has a column at the end."""
    rows = [
        {
            "dataset": each.setting.dataset,
            "model": each.setting.model,
            "arm": each.arm.key if each.arm else each.name,
            "trial": index + 1,
            "lr": each.rates[index],
            "val_accuracy": trial.accuracy,
            "chosen": index == each.tuned.winner,
            "val_balanced_accuracy": trial.balanced_accuracy,
            "val_nll": trial.nll,
            "epochs": trial.epochs,
            "flops": trial.flops,
            **{f"settings.{name}": value for name, value in each.search.points[index].items() if name != "lr"},
        }
        for each in arms
        for index, trial in enumerate(each.tuned.trials)
    ]
    return pd.DataFrame(rows, dtype=object) if rows else pd.DataFrame(columns=list(COLUMNS))
