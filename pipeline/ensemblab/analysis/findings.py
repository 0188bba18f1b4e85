"""Everything that the report says, computed once from a study's runs."""

from dataclasses import dataclass

from ensemblab.analysis.arms import Arm, gather_arms
from ensemblab.analysis.choice import Choice, choose
from ensemblab.analysis.comparisons import Comparison, compare
from ensemblab.analysis.curves import Histories
from ensemblab.analysis.results import Result, collect_results
from ensemblab.config.specs import Plan
from ensemblab.results.folder import Run
from ensemblab.results.planned import read_planned
from ensemblab.study import Study


@dataclass(frozen=True)
class Findings:
    """`comparisons` are of test accuracy."""

    plan: Plan
    runs: dict[str, Run]
    histories: Histories
    results: list[Result]
    arms: list[Arm]
    comparisons: list[Comparison]
    choices: list[Choice]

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
    return Findings(plan, runs, histories, results, arms, compare(arms), choose(arms))
