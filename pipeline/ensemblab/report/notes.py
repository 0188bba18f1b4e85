"""What a reader must know before trusting a number. The page says each note once; a table's files repeat theirs."""

import os
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ensemblab.analysis.arms import Arm, grouped
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.verdicts import LEVEL
from ensemblab.config.specs import whole_model
from ensemblab.data.store import About
from ensemblab.report.wording import counted, joined, spoken
from ensemblab.runs.planned import account

BEYOND = " A better value may lie beyond. Raise tuning.trials, or widen the range if tuning.ranges has one."


def scope(findings: Findings, arms: Sequence[Arm]) -> Iterator[str]:
    """Whose results these are, and why they are no evidence, if they are none. Figures carry these too."""
    plan = findings.plan
    if experiment := os.environ.get("DVC_EXP_NAME"):  # of the past, so that it stays true after `dvc exp apply`
        yield f"Computed for the sweep point or DVC experiment {experiment}."
    if trial := plan.trial:
        yield (
            f"Trial run, shrunk to at most {trial.epochs} epochs and {trial.images:,} images a split: "
            "it tries the wiring, and its numbers say nothing about the methods."
        )
    if plan.folds:
        yield (
            f"Cross-validated in {plan.folds} folds: a seed's test score covers every image but the validation images, "
            "each by the fold that did not train on it. Costs are one fold's."
        )
    for data in (data for data in plan.datasets if data.train_images and not plan.trial):
        if any(arm.setting.dataset == data.name for arm in arms):
            yield f"Trained on at most {data.train_images:,} images of {plan.labels[f'dataset/{data.name}']}."


def verdict_notes(findings: Findings) -> Iterator[str]:
    """These stand beside every verdict."""
    if len(looks := findings.looks) > 1:
        yield (
            f"The seeds were changed after a report had been made ({', then '.join(str(len(k.seeds)) for k in looks)}"
            " seeds). Each report is another chance for luck, so the risk of a false verdict is up to "
            f"{min(1, LEVEL * len(looks)):.0%}, not {LEVEL:.0%}. In a new study, set second_look: true beforehand."
        )
    for label, (arm, *_) in grouped(findings.arms, lambda arm: arm.setting.dataset_label).items():
        if names := [f'"{name}"' for name in untested_classes(arm)]:
            yield f"{label} has no test images of {joined(names, most=10)}, so its verdicts say nothing about them."
    if tuned := findings.tuning:
        counts, share = [len(each.trials) for each in tuned], findings.plan.tuning_share
        trials = f"{min(counts)} to " * (min(counts) < max(counts)) + counted(max(counts), "trial")
        budget = "the whole budget" if share == 1 else f"{share:.0%} of the budget"
        left = [arm.label for arm in findings.arms if not arm.info.pools and all(t.arm is not arm for t in tuned)]
        without = f" {joined(left)} had no trials." if left else ""
        yield f"Tuned on validation images: {trials} for each method, on {budget}.{without}"
    else:
        yield (
            "This study ran no tuning trials. It used the settings in params.yaml, "
            "which may suit some methods better than others."
        )


def progress(findings: Findings) -> Iterator[str]:
    """How far a budget got."""
    if budget := findings.plan.budget:
        arms = grouped(findings.every_arm, lambda arm: arm.setting.model)
        reached = grouped(budget.seconds, lambda model: min(len(arms.get(model, ())), 2))
        words = {2: "a comparison of methods on", 1: "only first runs of", 0: "nothing of"}
        bought = [f"{words[count]} {joined(reached[count])}" for count in words if count in reached]
        yield f"The {budget.hours:g} hours bought {'; '.join(bought)}. To go on, raise budget.hours."


def untested_classes(arm: Arm) -> list[str]:
    classes = arm.results[0].runs[0].record.classes
    return [classes[index] for index in np.setdiff1d(np.arange(len(classes)), arm.results[0].predictions.labels)]


def caveats(findings: Findings, arms: Sequence[Arm]) -> Iterator[str]:
    """Of these arms' runs, and of their data."""
    plan, places = findings.plan, {(arm.setting.dataset, arm.setting.model) for arm in arms}
    records = [run.record for run in findings.runs.values()]
    yield from account(plan, (r for r in records if (r.job.dataset, whole_model(r.job.model)) in places))
    for arm in (arm for arm in arms if arm.per_seed and arm.info.budgeted):
        if arm.plain and arm.ratio("epochs", arm.plain) not in (1, None):
            own, theirs = (counted(each.results[0].epochs, "epoch") for each in (arm, arm.plain))
            yield f"Unequal budgets for {arm.setting.label}: {arm.label} had {own}, and {spoken(arm.plain)} {theirs}."
    yield from _mixtures(findings, arms)
    tuned = [each for each in findings.tuning if each.arm in arms or not each.arm]
    if unbracketed := [each.label for each in tuned if "lr" in each.edges]:
        yield (
            f"The learning rate is not bracketed for {joined(unbracketed)}: the best one was the highest or lowest "
            f"tried.{BEYOND}"
        )
    if edges := [f"{each.label} ({name})" for each in tuned for name in each.edges if name != "lr"]:
        yield f"The best trial is at the edge of what was tried for {joined(edges)}." + BEYOND * (not unbracketed)
    if untried := [f"{each.label} ({name})" for each in tuned for name in each.untried]:
        yield f"The trials ran out before they reached {joined(untried, most=5)}. To tune those, raise tuning.trials."
    results = [result.run for arm in arms for result in arm.results]
    for kind, found in grouped((d for run in results for d in findings.doubts[run]), lambda d: d.kind).items():
        example = ". For example, " if found[1:] else ": "
        yield f"{kind} in {len(found)} of {counted(len(results), 'result')}{example}{found[0].reason}."
    for dataset, label in {arm.setting.dataset: arm.setting.dataset_label for arm in arms}.items():
        yield from _of_data(findings.abouts.get(dataset), label, f"data/{dataset}/about/about.json")


def _mixtures(findings: Findings, arms: Sequence[Arm]) -> Iterator[str]:
    records = {run.record.job.name: run.record for arm in arms for result in arm.results for run in result.runs}
    used: dict[str, Collection[str]] = {
        "precisions": {record.environment.precision for record in records.values()},
        "versions of torch": {record.environment.versions.get("torch", "?") for record in records.values()},
    }
    for kind, values in used.items():
        if len(values) > 1:
            yield f"Mixed {kind}: these runs trained with {joined(sorted(values))}. Each run.json says which."
    loops = {record.job.revisions["loop"] for record in records.values()}
    if len(loops) > 1 or any(len({str(result.job.revisions) for result in arm.results}) > 1 for arm in arms):
        yield "Mixed numerics: these runs trained with different revisions of the code. See each run.json."
    planned = (job for job in findings.plan.jobs if job.name in records)
    if changed := [job.name for job in planned if records[job.name].job.revisions != job.revisions]:
        yield f"The source code has changed since {joined(changed, most=3)} trained. Run dvc repro to train again."


def _of_data(about: About | None, label: str, listed: str) -> Iterator[str]:
    if about is None:
        yield f"It is unknown whether training images leak into the test set of {label}: {listed} is missing."
        return
    for kind, found, noun, harm in (
        ("Leak", about.leaks, "pair", " of related training and test images"),
        ("Leak", about.val_in_train, "pair", " of related training and validation images, which flatters the latter"),
        ("Leak", about.val_in_test, "pair", " of related validation and test images, so choices have seen test data"),
        ("Skipped", about.skipped, "unreadable file", ""),
        ("Left out", about.left_out, "image", " that would leak into another split, or that have two labels"),
        ("Blank", about.blank, "image", " stored as nearly one colour"),
        ("Cut", about.cut, "image", " that lost much to the centre cut, which `fit: pad` avoids"),
    ):
        if found:
            yield f"{kind} in {label}: {counted(len(found), noun)}{harm}. See {listed}."
