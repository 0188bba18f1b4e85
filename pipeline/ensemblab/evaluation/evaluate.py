"""Have each result sit the test_sets that it has no predictions to."""

from collections.abc import Mapping
from functools import cache

from ensemblab.analysis.results import Result, collect_results
from ensemblab.config.source import SourceTree
from ensemblab.config.specs import Plan
from ensemblab.runs.ensembles import Member, ensembles
from ensemblab.runs.folder import Run
from ensemblab.runs.planned import read_planned
from ensemblab.runs.predictions import (
    StoredPredictions,
    TestSet,
    planned_test_sets,
    read_predictions,
    write_predictions,
)
from ensemblab.study import Study

CODE = ("ensemblab.evaluation.evaluator.Evaluator", "ensemblab.evaluation.inputs.inputs_of")


def evaluate(study: Study, plan: Plan) -> list[str]:
    """Returns the results that had anything to answer. Each file is kept as soon as it is made."""
    test_sets, runs, code = planned_test_sets(study, plan), read_planned(study, plan), SourceTree().digest(CODE)

    def answered(result: Result, test_set: TestSet) -> bool:
        predictions = read_predictions(test_set.file(study, result.run), test_set.key(result.uid))
        return predictions is not None and predictions.notes.get("code") == code

    results = collect_results(plan, runs)
    due = [
        (result, [test_set for test_set in test_sets[result.dataset] if not answered(result, test_set)])
        for result in results
    ]
    due = [(result, missing) for result, missing in due if missing]
    print(f"{len(due)} of {len(results)} results to evaluate", flush=True)
    for dataset in dict.fromkeys(result.dataset for result, _ in due):
        _sit(study, plan, runs, [each for each in due if each[0].dataset == dataset], code)
    return [result.run for result, _ in due]


def _sit(study: Study, plan: Plan, runs: Mapping[str, Run], due: list[tuple[Result, list[TestSet]]], code: str) -> None:
    """The results of one data set, which share their inputs. Only now is torch needed."""
    from ensemblab.evaluation.evaluator import Evaluator
    from ensemblab.evaluation.inputs import inputs_of
    from ensemblab.training.device import set_up

    first, pooled, jobs = due[0][0], ensembles(plan), {job.name: job for job in plan.jobs}
    runtime = set_up("float32", first.job.deterministic)
    asked = cache(lambda test_set: inputs_of(study, test_set, first.dataset, runtime.device))
    test_images = next(asked(planned_test_sets(study, plan)[first.dataset][0]).chunks())
    for result, test_sets in due:
        if result.sources:
            members = [member for member in pooled[result.run].members if member.job.name in result.sources.split()]
        else:
            members = [Member.whole(jobs[result.run])]
        evaluator = Evaluator(study, members, runs, runtime)
        evaluator.require_as_scored(test_images)
        for test_set in test_sets:
            notes = {"code": code, **(evaluator.cost(test_images) if test_set.kind == "clean" else {})}
            predictions = StoredPredictions(evaluator.predict(asked(test_set)), notes)
            write_predictions(test_set.file(study, result.run), test_set.key(result.uid), predictions)
        print(f"{result.run}: evaluated", flush=True)
