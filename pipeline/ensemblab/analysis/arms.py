"""Results gathered over seeds. An arm is a method or a variant of one, in a setting: a data set and a model."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ensemblab.analysis.results import Result, arm_key
from ensemblab.analysis.statistics import Spread
from ensemblab.config.methods import MethodInfo
from ensemblab.config.specs import Job, Plan
from ensemblab.runs.record import Record

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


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
    """`results` has one for each seed, in the plan's order; the deep ensemble has one in all.

    An arm with runs that `diverged` has no results.
    """

    setting: Setting
    info: MethodInfo
    variant: str
    label: str
    results: tuple[Result, ...]
    order: int = 0  # its method's place among the tables' rows
    diverged: tuple[Record, ...] = ()

    @property
    def key(self) -> str:
        """METHOD, or METHOD-VARIANT."""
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
        """False for the deep ensemble, which spends the budgets of all seeds on one result."""
        return self.results[0].seed is not None

    @property
    def trained(self) -> bool:
        return self.info.stage is not None

    def has(self, metric: str) -> bool:
        return all(result.value(metric) is not None for result in self.results)

    def spread(self, metric: str) -> Spread:
        return Spread.of([result.value(metric) for result in self.results])


def grouped(items: Iterable[V], key: Callable[[V], K]) -> dict[K, list[V]]:
    """Groups in the order of their first items."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def by_setting(arms: Iterable[Arm]) -> dict[Setting, list[Arm]]:
    return grouped(arms, lambda arm: arm.setting)


def off_budget(arms: Sequence[Arm]) -> list[tuple[Arm, Arm]]:
    """Each arm that was given other epochs than its plain training, with that. A cheap reference is labelled so."""
    equals = [arm for arm in arms if arm.results and arm.per_seed and arm.info.budgeted]
    plain = {(arm.setting, arm.info.family): arm for arm in equals if arm.info.plain}
    pairs = [(arm, plain.get((arm.setting, arm.info.family), arm)) for arm in equals]
    return [(arm, base) for arm, base in pairs if arm.results[0].epochs != base.results[0].epochs]


def gather_arms(plan: Plan, results: Sequence[Result]) -> list[Arm]:
    labels = {arm: _label(plan, found) for arm, found in grouped(results, lambda result: result.arm).items()}
    arms = []
    for (dataset, model, arm), found in grouped(results, lambda each: (each.dataset, each.model, each.arm)).items():
        setting, order = Setting.of(plan, dataset, model), list(plan.infos).index(found[0].info.id)
        arms.append(Arm(setting, found[0].info, found[0].variant, labels[arm], tuple(found), order))
    return arms


def arm_label(plan: Plan, info: MethodInfo, variant: str) -> str:
    return f"{info.label}, {plan.labels[f'variant/{info.family}/{variant}']}" if variant else info.label


def _label(plan: Plan, results: list[Result]) -> str:
    """One label for a row across all settings. It always owns up to `head_init: teacher`, which the paper lacks."""
    label = arm_label(plan, results[0].info, results[0].variant)
    extended = [r for r in results if r.job.settings.get("head_init") == "teacher"]
    if not extended or "head_init: teacher" in label:
        return label
    settings = dict.fromkeys(f"{result.dataset}/{result.model}" for result in extended)
    where = "" if len(extended) == len(results) else f" in {', '.join(settings)}"
    return f"{label} [head_init: teacher{where}]"
