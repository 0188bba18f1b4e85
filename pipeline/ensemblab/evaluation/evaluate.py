"""Evaluate each result on the test sets that it has no predictions for."""

import asyncio

from ensemblab.analysis.arms import grouped
from ensemblab.analysis.results import collect_results
from ensemblab.config.source import SourceTree
from ensemblab.config.specs import Plan, fold_of
from ensemblab.runs.planned import Member, ensembles, read_planned
from ensemblab.runs.predictions import Evaluation, planned_test_sets, read_predictions
from ensemblab.schedule.display import Display
from ensemblab.schedule.placement import Resources
from ensemblab.schedule.pool import Pool, raise_failures, run_in_pool
from ensemblab.schedule.training import driver_variables, log_file, preloaded
from ensemblab.schedule.worker import Task
from ensemblab.study import Study

CODE = ("ensemblab.evaluation.evaluator.Evaluator", "ensemblab.evaluation.inputs.inputs_of")
TOGETHER = 3  # results in one task, which corrupts the test images once for them all


def due_evaluations(study: Study, plan: Plan) -> list[Evaluation]:
    test_sets, code = planned_test_sets(study, plan), SourceTree().digest(CODE)
    pooled, jobs, due = ensembles(plan), {job.name: job for job in plan.jobs}, []
    for result in collect_results(plan, read_planned(study, plan)):
        stored = {
            each: read_predictions(each.file(study, result.run), each.key(result.uid))
            for each in test_sets[result.dataset]
        }
        if missing := [each for each, found in stored.items() if not found or found.notes.get("code") != code]:
            members = pooled[result.run].members if result.sources else [Member.whole(jobs[result.run])]
            finished = [member for member in members if member.job.name in (result.sources or result.run).split()]
            due.append(Evaluation(result.run, result.uid, finished, missing, code))
    return due


def evaluate(study: Study, plan: Plan, asked: Resources) -> None:
    """Each file is kept as soon as it is made."""
    due = due_evaluations(study, plan)
    groups = grouped(due, lambda each: (each.members[0].job.dataset, fold_of(each.members[0].job.model)))
    batches = [group[at : at + TOGETHER] for group in groups.values() for at in range(0, len(group), TOGETHER)]
    tasks = [
        Task(
            name=f"evaluating {batch[0].run}",
            function="ensemblab.evaluation.evaluator:write_evaluations",
            arguments=(study, batch),
            folder=study.root,
            log=log_file(study, "evaluate", batch[0].run),
            planned=-(-len(plan.jobs) // TOGETHER),
            epochs=sum(len(each.members) for each in batch),
            variables=driver_variables(study),
            preload=(*preloaded(plan.jobs), "ensemblab.evaluation.evaluator"),
        )
        for batch in batches
    ]

    async def work(pool: Pool) -> None:
        await asyncio.gather(*map(pool.run, tasks))

    print(f"{len(due)} results to evaluate", flush=True)
    if tasks:
        raise_failures(run_in_pool(study, asked, Display((task.kind, task.epochs) for task in tasks), work))
