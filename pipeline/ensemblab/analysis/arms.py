"""Results and curves over seeds. An arm is a method or a variant of one, in a setting: a data set and a model."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from math import inf
from statistics import fmean, stdev
from typing import Any, TypeVar

import numpy as np

from ensemblab.analysis.metrics import Predictions
from ensemblab.analysis.results import Result, arm_key, scores_of
from ensemblab.config.catalog import MethodInfo
from ensemblab.config.specs import Job, Plan, whole_model
from ensemblab.runs.folder import Row, Run
from ensemblab.runs.planned import ensembles

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
Histories = Mapping[str, list[Row]]  # by run name
Curve = dict[float, list[float]]  # for each epoch, each seed's value

# Where a method predicts with something other than its current weights, the history has a column for that.
COMBINED = {"heldout_accuracy": ("average_accuracy", "ensemble_accuracy"), "heldout_nll": ("average_nll",)}


@dataclass(frozen=True)
class Spread:
    """A mean and its sample standard deviation, which one value does not have."""

    mean: float
    sd: float | None
    n: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(fmean(values), stdev(values) if len(values) > 1 else None, len(values))


@dataclass(frozen=True)
class Setting:
    dataset: str
    model: str
    dataset_label: str
    model_label: str

    @classmethod
    def of(cls, plan: Plan, dataset: str, model: str) -> "Setting":
        return cls(dataset, model, plan.labels[f"dataset/{dataset}"], plan.labels[f"model/{model}"])

    @property
    def label(self) -> str:
        return f"{self.model_label} on {self.dataset_label}"


@dataclass(frozen=True, eq=False)
class Arm:
    """`results` has one for each seed, the first look's first. An ensemble of seeds has one in all.

    An arm with runs that `diverged` has no results, since the seeds that survived are the lucky ones.
    `order` is its method's place among a table's rows, and `plain` is the plain training that it is judged against.
    """

    setting: Setting
    info: MethodInfo
    variant: str
    label: str
    order: int
    results: tuple[Result, ...]
    diverged: int = 0
    plain: "Arm | None" = None

    @property
    def key(self) -> str:
        return arm_key(self.info, self.variant)

    @property
    def name(self) -> str:
        return f"{self.setting.dataset}/{self.setting.model}/{self.key}"

    @property
    def job(self) -> Job:
        """The first seed's. The others differ from it only in their seed."""
        return self.results[0].job

    @property
    def per_seed(self) -> bool:
        return self.info.pools != "seeds"

    def has(self, metric: str) -> bool:
        return bool(self.results) and all(result.value(metric) is not None for result in self.results)

    def spread(self, metric: str) -> Spread:
        return Spread.of([result.value(metric) for result in self.results])

    def ratio(self, cost: str, other: "Arm | None") -> float | None:
        """Its cost as a multiple of the other's, where both are known."""
        theirs = other.spread(cost).mean if other and other.has(cost) else 0
        return self.spread(cost).mean / theirs if theirs and self.has(cost) else None


def grouped(items: Iterable[V], key: Callable[[V], K]) -> dict[K, list[V]]:
    """Groups in the order of their first items."""
    groups: dict[K, list[V]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_setting(arms: Iterable[Arm]) -> dict[Setting, list[Arm]]:
    return grouped(arms, lambda arm: arm.setting)


def gather_arms(plan: Plan, results: Sequence[Result], runs: Mapping[str, Run]) -> list[Arm]:
    """In the order of the tables. An arm keeps its second look's seeds only if none of them diverged."""
    found = grouped(join_folds(results, plan.folds), lambda result: (result.dataset, result.model, result.arm))
    used = [(plan.info(job), job) for job in plan.jobs if plan.info(job).compared]
    for ensemble in (ensemble for ensemble in ensembles(plan).values() if len(ensemble.members) > 1):
        members = ensemble.members if ensemble.info.pools == "seeds" else ensemble.members[:1]
        used += [(ensemble.info, member.job) for member in members]
    arms, rows = [], list(plan.infos)
    for (dataset, model), entries in grouped(used, lambda each: (each[1].dataset, whole_model(each[1].model))).items():
        for (info, variant), jobs in grouped(entries, lambda each: (each[0], each[1].variant)).items():
            own = found.get((dataset, model, arm_key(info, variant)), [])
            first = [result for result in own if result.seed in (None, *plan.seeds)]
            further = [result for result in own if result.seed not in (None, *plan.seeds)]
            lost = sum(job.seed in plan.seeds and bool(runs[job.name].record.divergence) for _, job in jobs)
            kept = () if lost else (*first, *further * (len(further) == len(first)))
            label = _label(plan, info, variant, jobs[0][1])
            arms.append(Arm(Setting.of(plan, dataset, model), info, variant, label, rows.index(info.id), kept, lost))
    plain = {(arm.setting, arm.info.family): arm for arm in arms if arm.info.plain and arm.results}
    arms = [arm if arm.info.plain else replace(arm, plain=plain.get((arm.setting, arm.info.family))) for arm in arms]
    return [a for own in by_setting(arms).values() for a in sorted(own, key=lambda a: (a.order, bool(a.variant)))]


def _label(plan: Plan, info: MethodInfo, variant: str, job: Job) -> str:
    """It always owns up to `head_init: teacher`, which the paper lacks."""
    label = f"{info.label}, {plan.labels[f'variant/{info.family}/{variant}']}" if variant else info.label
    extended = job.settings.get("head_init") == "teacher" and "head_init: teacher" not in label
    return label + " [head_init: teacher]" * extended


def join_folds(results: Sequence[Result], count: int | None) -> list[Result]:
    """Under cross-validation: for each arm and seed, one result in which every image is tested once.

    `results` are in the folds' order. A seed that lacks a fold gives none.
    """
    alike = grouped(results, lambda result: (result.dataset, whole_model(result.model), result.arm, result.seed))
    return [_joined(folds) for folds in alike.values() if len(folds) == count] if count else list(results)


def _joined(folds: list[Result]) -> Result:
    """Test scores are of all images together. The rest are means over the folds."""
    first, model = folds[0], whole_model(folds[0].model)
    per_image = ("labels", "predicted", "confidence", "nll", "brier")
    arrays = {name: np.concatenate([getattr(fold.predictions, name) for fold in folds]) for name in per_image}
    sizes = [len(fold.predictions.labels) for fold in folds]
    values: dict[str, Any] = {}
    for column in fields(Result):
        each = [getattr(fold, column.name) for fold in folds]
        if column.type in (float, float | None):
            weights = None if column.name.startswith(("val_", "seconds")) else sizes
            values[column.name] = None if None in each else fmean(each, weights)
        elif column.type in (int, int | None) and None not in each:
            values[column.name] = round(fmean(each))
    values |= scores_of(Predictions(**arrays, classes=first.predictions.classes))
    for name in dict.fromkeys(name for fold in folds for name in fold.scores):
        known = [(fold.scores[name], size) for fold, size in zip(folds, sizes, strict=True) if name in fold.scores]
        values.setdefault("scores", {})[name] = fmean(*zip(*known, strict=True))
    # The data set's own images are each in one fold. Those of any other were shown to every fold.
    values["by_image"] = {
        score: {
            name: np.concatenate(each) if name == first.dataset else np.average(each, axis=0, weights=sizes)
            for name, each in ((name, [fold.by_image[score][name] for fold in folds]) for name in parts)
        }
        for score, parts in first.by_image.items()
    }
    name, runs = first.run.replace(f"/{first.model}/", f"/{model}/"), tuple(run for fold in folds for run in fold.runs)
    return replace(first, **values, model=model, run=name, runs=runs, folds=tuple(folds))


def own_runs(arm: Arm) -> list[str]:
    """Of each seed and fold, as long as its history follows the same images as the first's."""
    records = [each.runs[0].record for result in arm.results for each in result.folds or [result]]
    return [record.job.name for record in records if record.heldout == records[0].heldout]


def curve(histories: Histories, runs: Sequence[str], metric: str, combined: bool = False) -> Curve:
    """At the epochs in which all the runs measured the metric.

    If `combined`, it follows SWA's average or FGE's ensemble from the first epoch that has one.
    """
    columns = []
    for run in runs:
        found: dict[float, float] = {}
        for name in (metric, *COMBINED.get(metric, ()) * combined):
            later = {row["epoch"]: row[name] for row in histories[run] if name in row}
            start = min(later, default=inf)
            found = {epoch: value for epoch, value in found.items() if epoch < start} | later
        columns.append(found)
    return {x: [column[x] for column in columns] for x in columns[0] if all(x in column for column in columns)}
