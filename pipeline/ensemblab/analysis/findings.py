"""Everything that the report says, computed once from a study's runs."""

from dataclasses import dataclass
from functools import cached_property

from ensemblab.analysis.arms import Arm, Histories, gather_arms
from ensemblab.analysis.comparisons import Comparison, Look, compare_arms, looks_made, read_abouts
from ensemblab.analysis.doubts import Doubt, find_doubts
from ensemblab.analysis.recommendation import Choice, Recommendation, choose, recommend
from ensemblab.analysis.results import Result, collect_results
from ensemblab.analysis.robustness import with_evaluation
from ensemblab.analysis.tuning import TunedArm, tuned_arms
from ensemblab.config.specs import Plan
from ensemblab.data.store import About, read_names
from ensemblab.runs.folder import Run
from ensemblab.runs.planned import read_planned
from ensemblab.study import Study


@dataclass(frozen=True)
class Findings:
    """`every_arm` includes those that diverged, and `results` their seeds that finished."""

    study: Study
    plan: Plan
    runs: dict[str, Run]
    histories: Histories
    results: list[Result]
    every_arm: list[Arm]
    abouts: dict[str, About]
    tuning: list[TunedArm]
    looks: list[Look]

    @property
    def arms(self) -> list[Arm]:
        return [arm for arm in self.every_arm if arm.results]

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """In the study's `score`, which its answer rests on."""
        return self.compare(self.plan.score)

    @cached_property
    def nll_comparisons(self) -> list[Comparison]:
        return self.compare("nll")

    def compare(self, score: str) -> list[Comparison]:
        return compare_arms(self.arms, score, self.plan, self.abouts)

    @cached_property
    def choices(self) -> list[Choice]:
        return list(choose(self.arms, self.plan))

    @cached_property
    def recommendations(self) -> list[Recommendation]:
        return [recommend(each, self.runs, self.plan) for each in self.choices]

    @cached_property
    def names(self) -> dict[str, dict[str, list[str]]]:
        """For each data set and split, the images' names in the order of their predictions, where they are known."""
        found = {data.name: read_names(self.study.data(data.name)) for data in self.plan.datasets}
        for name, about in self.abouts.items():
            found[name] |= {"test": about.test_names} if about.test_names else {}
        return found

    @cached_property
    def doubts(self) -> dict[str, list[Doubt]]:
        return find_doubts(self.arms, self.plan.score, self.histories, self.abouts)


def analyse(study: Study, plan: Plan) -> Findings:
    """Refuses a study with a missing or stale run."""
    runs = read_planned(study, plan)
    results = with_evaluation(study, plan, collect_results(plan, runs))
    histories, arms = {name: run.history() for name, run in runs.items()}, gather_arms(plan, results, runs)
    abouts, tuning = read_abouts(study, plan), tuned_arms(study, plan, arms)
    return Findings(study, plan, runs, histories, results, arms, abouts, tuning, looks_made(study, plan, runs))
