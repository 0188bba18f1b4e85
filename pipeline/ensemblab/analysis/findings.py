"""Everything that the report says, computed once from a study's runs."""

from dataclasses import dataclass, field
from functools import cached_property

from ensemblab.analysis.arms import Arm, gather_arms
from ensemblab.analysis.choice import Choice, choose
from ensemblab.analysis.comparisons import Comparison, compare
from ensemblab.analysis.curves import Histories
from ensemblab.analysis.metrics import Labels
from ensemblab.analysis.results import Result, collect_results
from ensemblab.analysis.sampling import read_groups
from ensemblab.config.specs import Plan
from ensemblab.results.folder import Run
from ensemblab.results.planned import read_planned
from ensemblab.study import Study


@dataclass(frozen=True)
class Findings:
    """`comparisons` are of test accuracy. `groups` has those of the test images, for the data sets with any."""

    plan: Plan
    runs: dict[str, Run]
    histories: Histories
    results: list[Result]
    arms: list[Arm]
    comparisons: list[Comparison]
    choices: list[Choice]
    groups: dict[str, Labels] = field(default_factory=dict)

    @cached_property
    def scored(self) -> list[Comparison]:
        """The comparisons of the study's `score`, which its answer rests on."""
        return self.comparisons if self.plan.score == "accuracy" else compare(self.arms, self.plan.score, self.groups)

    def family(self, name: str) -> list[Arm]:
        return [arm for arm in self.arms if arm.info.family == name]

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
    results = collect_results(plan, runs)
    arms = gather_arms(plan, results)
    histories = {name: run.history() for name, run in runs.items()}
    groups = read_groups(study, plan)
    return Findings(
        plan, runs, histories, results, arms, compare(arms, groups=groups), choose(arms, plan.score), groups
    )
