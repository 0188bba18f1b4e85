"""Everything that the report says, computed once from a study's runs."""

from dataclasses import dataclass, field
from functools import cached_property

from ensemblab.analysis.arms import Arm, gather_arms
from ensemblab.analysis.choice import Choice, choose
from ensemblab.analysis.comparisons import Comparison, compare
from ensemblab.analysis.curves import Histories
from ensemblab.analysis.diverged import diverged_arms
from ensemblab.analysis.folds import join_folds
from ensemblab.analysis.metrics import Labels
from ensemblab.analysis.results import Result, collect_results
from ensemblab.analysis.robustness import with_evaluation
from ensemblab.analysis.sampling import groups_of, read_groups
from ensemblab.analysis.tuning import TunedArm, tuned_arms
from ensemblab.config.folds import whole_model
from ensemblab.config.specs import Plan
from ensemblab.runs.folder import Run
from ensemblab.runs.planned import read_planned
from ensemblab.study import Study


@dataclass(frozen=True)
class Findings:
    """`comparisons` are of test accuracy. `groups` has those of the test images, for the data sets with any.

    The arms that `diverged` are not among `arms`, though `results` has their seeds that finished.
    """

    plan: Plan
    runs: dict[str, Run]
    histories: Histories
    results: list[Result]
    arms: list[Arm]
    comparisons: list[Comparison]
    choices: list[Choice]
    groups: dict[str, Labels] = field(default_factory=dict)
    diverged: list[Arm] = field(default_factory=list)
    tuning: list[TunedArm] = field(default_factory=list)
    other_groups: dict[str, Labels] = field(default_factory=dict)  # of the data sets that `evaluate` names

    @cached_property
    def scored(self) -> list[Comparison]:
        """The comparisons of the study's `score`, which its answer rests on."""
        return self.comparisons if self.plan.score == "accuracy" else compare(self.arms, self.plan.score, self.groups)

    def family(self, name: str) -> list[Arm]:
        return [arm for arm in self.arms if arm.info.family == name]

    @property
    def every_arm(self) -> list[Arm]:
        """With those that diverged, each in its place among the tables' columns and rows."""
        settings = list(dict.fromkeys((job.dataset, whole_model(job.model)) for job in self.plan.jobs))
        arms = [*self.arms, *self.diverged]
        return sorted(arms, key=lambda arm: (settings.index((arm.setting.dataset, arm.setting.model)), arm.order))

    @property
    def families(self) -> list[str]:
        return list(dict.fromkeys(arm.info.family for arm in self.arms))

    @property
    def plain(self) -> list[Arm]:
        """The arms that are no variants."""
        return [arm for arm in self.arms if not arm.variant]


def analyse(study: Study, plan: Plan) -> Findings:
    """Refuses a study with a missing or stale run."""
    runs = read_planned(study, plan)
    results = with_evaluation(study, plan, collect_results(plan, runs))
    diverged = diverged_arms(plan, runs)
    arms = [arm for arm in gather_arms(plan, join_folds(results)) if all(arm.name != lost.name for lost in diverged)]
    histories = {name: run.history() for name, run in runs.items()}
    groups = read_groups(study, plan)
    others, choices = groups_of(study, (*plan.evaluate.shifted, *plan.evaluate.ood)), choose(arms, plan.score)
    comparisons, tuning = compare(arms, groups=groups), tuned_arms(study, plan, [*arms, *diverged])
    return Findings(plan, runs, histories, results, arms, comparisons, choices, groups, diverged, tuning, others)
