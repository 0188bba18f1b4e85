"""Have each result sit the exams that it has no answers to."""

from collections.abc import Mapping
from functools import cache

from ensemblab.analysis.results import Result, collect_results
from ensemblab.config.source import SourceTree
from ensemblab.config.specs import Plan
from ensemblab.results.ensembles import Member, ensembles
from ensemblab.results.exams import Answers, Exam, planned_exams, read_answers, write_answers
from ensemblab.results.folder import Run
from ensemblab.results.planned import read_planned
from ensemblab.study import Study

CODE = ("ensemblab.evaluation.candidate.Candidate", "ensemblab.evaluation.questions.questions")


def evaluate(study: Study, plan: Plan) -> list[str]:
    """Returns the results that had anything to answer. Each file is kept as soon as it is made."""
    exams, runs, code = planned_exams(study, plan), read_planned(study, plan), SourceTree().digest(CODE)

    def answered(result: Result, exam: Exam) -> bool:
        answers = read_answers(exam.file(study, result.run), exam.key(result.uid))
        return answers is not None and answers.notes.get("code") == code

    results = collect_results(plan, runs)
    due = [(result, [exam for exam in exams[result.dataset] if not answered(result, exam)]) for result in results]
    due = [(result, missing) for result, missing in due if missing]
    print(f"{len(due)} of {len(results)} results to evaluate", flush=True)
    for dataset in dict.fromkeys(result.dataset for result, _ in due):
        _sit(study, plan, runs, [each for each in due if each[0].dataset == dataset], code)
    return [result.run for result, _ in due]


def _sit(study: Study, plan: Plan, runs: Mapping[str, Run], due: list[tuple[Result, list[Exam]]], code: str) -> None:
    """The results of one data set, which share their questions. Only now is torch needed."""
    from ensemblab.evaluation.candidate import Candidate
    from ensemblab.evaluation.questions import questions
    from ensemblab.training.device import set_up

    first, pooled, jobs = due[0][0], ensembles(plan), {job.name: job for job in plan.jobs}
    runtime = set_up("float32", first.job.deterministic)
    asked = cache(lambda exam: questions(study, exam, first.dataset, runtime.device))
    test_images = next(asked(planned_exams(study, plan)[first.dataset][0]).chunks())
    for result, exams in due:
        if result.sources:
            members = [member for member in pooled[result.run].members if member.job.name in result.sources.split()]
        else:
            members = [Member.whole(jobs[result.run])]
        candidate = Candidate(study, members, runs, runtime)
        candidate.require_as_scored(test_images)
        for exam in exams:
            notes = {"code": code, **(candidate.cost(test_images) if exam.kind == "clean" else {})}
            answers = Answers(candidate.answer(asked(exam)), notes)
            write_answers(exam.file(study, result.run), exam.key(result.uid), answers)
        print(f"{result.run}: evaluated", flush=True)
