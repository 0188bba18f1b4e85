"""The model to export for each data set: `best`, with what it costs and what the test images gave."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemblab.analysis import metrics
from ensemblab.analysis.best import Best
from ensemblab.analysis.choice import Choice
from ensemblab.analysis.decision import Tested, tested
from ensemblab.analysis.logits import of_members
from ensemblab.analysis.results import inference_cost, required_array
from ensemblab.config.specs import Plan
from ensemblab.runs.ensembles import Member
from ensemblab.runs.folder import Run


@dataclass(frozen=True)
class Recommendation:
    """`single` is the best single network. Without validation images nothing is recommended, and `val_score` is None.

    `test` is what the members predict together, and under cross-validation what all folds of that seed do.
    """

    single: Choice
    members: list[Member]
    runs: Mapping[str, Run]
    val_score: float | None
    test: metrics.Predictions
    decision: Tested | None

    @property
    def classes(self) -> list[str]:
        return self.single.result.runs[0].record.classes

    @property
    def is_single(self) -> bool:
        return [member.job.name for member in self.members] == [self.single.run]

    @property
    def folders(self) -> str:
        return self.single.result.folders if self.is_single else " + ".join(f"runs/{m.job.name}" for m in self.members)

    def summary(self, score: str) -> dict[str, Any]:
        """Its entry in reports/best.json. Recall and precision are in percent, and after the decision, if any."""
        runs, result = [self.runs[member.job.name] for member in self.members], self.single.result
        parameters, flops = inference_cost(runs)
        answers, val = self.decision.predictions if self.decision else self.test, f"val_{score}"
        own = {val: self.val_score, "accuracy": self.test.accuracy}
        own |= {"balanced_accuracy": metrics.balanced_accuracy(self.test), "nll": float(self.test.nll.mean())}
        own |= {"networks": sum(len(run.outcome.networks) for run in runs)}
        own |= {"parameters_inference": parameters, "flops_inference": flops}
        counts = np.bincount(answers.labels, minlength=answers.classes)
        rows = zip(self.classes, counts.tolist(), metrics.recall(answers), metrics.precision(answers), strict=True)
        found = {
            "members": [run.record.job.name for run in runs],
            **own,
            "single": {"run": self.single.run, **{name: result.value(name) for name in own}},
            "classes": [
                {"class": name, "images": images, "recall": _known(recall), "precision": _known(precision)}
                for name, images, recall, precision in rows
            ],
        }
        if decided := self.decision:
            measured = {"test_images": decided.images, "reached": decided.reached, "interval": decided.interval}
            found["decision"] = decided.rule.model_dump() | measured | {"labels_per_image": decided.size}
        return found


def recommend(single: Choice, best: Best | None, runs: Mapping[str, Run], plan: Plan) -> Recommendation:
    members, test = best.members if best else [Member.whole(runs[single.run].record.job)], single.result.predictions
    if not plan.folds:
        labels = required_array(runs[members[0].job.name], "test_labels")
        test = metrics.Predictions.read(of_members(members, runs, "test"), labels)
    decision = tested(plan.decision, members, runs) if plan.decision else None
    return Recommendation(single, members, runs, best.score if best else None, test, decision)


def _known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
