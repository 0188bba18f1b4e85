"""Pick each arm's best trial: by the study's score on validation images, then by NLL, then the earliest."""

import math

import numpy as np

from ensemblab.config.choices import TrialScore, Tuned, digest, with_winner
from ensemblab.config.keys import same_settings
from ensemblab.config.specs import Job, Plan, Search
from ensemblab.errors import UserError
from ensemblab.runs.folder import Run, read_run
from ensemblab.study import Study


def choose(study: Study, plan: Plan, search: Search) -> Tuned:
    """Where every trial diverged, the settings stay as written."""
    trials = [_tried(_read_trial(study, job)) for job in search.trials]

    def rank(index: int) -> tuple[float, float]:
        trial = trials[index]
        # Rounded, so that equal balanced accuracies tie however their sums were ordered.
        return (math.inf, math.inf) if trial.nll is None else (-round(getattr(trial, plan.score), 9), trial.nll)

    teacher = search.trials[0].teacher
    return Tuned(
        digest=digest(plan, search),
        winner=min(range(len(trials)), key=rank),
        trials=trials,
        teacher_flops=(read_run(study.run(teacher.run)).outcome.flops_training or 0) if teacher else 0,
    )


def tuned_tutor(study: Study, plan: Plan, job: Job) -> Job:
    """The teacher of students' trials, with the settings that won its own arm's."""
    search = plan.search_for(job)
    return with_winner(job, search, choose(study, plan, search).winner) if search else job


def _read_trial(study: Study, job: Job) -> Run:
    run = read_run(study.run(job.name)) if (study.run(job.name) / "run.json").exists() else None
    if run is None or not same_settings(run.record.job, job):
        raise UserError(f"The trial {job.name} has not run with these settings. Run `dvc repro`, with no target.")
    return run


def _tried(run: Run) -> TrialScore:
    balanced, logits, labels = None, run.array("val_logits"), run.array("val_labels")
    if logits is not None and labels is not None:
        counts, right = np.bincount(labels), np.bincount(labels, logits.argmax(-1) == labels)
        balanced = float(100 * np.mean(right[counts > 0] / counts[counts > 0]))
    return TrialScore(
        accuracy=run.outcome.metrics.get("val_accuracy"),
        balanced_accuracy=balanced,
        nll=run.outcome.metrics.get("val_nll"),
        epochs=len(run.history()),
        flops=run.outcome.flops_training or 0,
    )
