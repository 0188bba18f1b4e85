"""Further seeds: those that a study plans for its undecided arms, and those that a user adds after a report."""

import shutil

import numpy as np
import pytest

from ensemblab.analysis.comparisons import LOOKS, looks_text, undecided_arms
from ensemblab.analysis.findings import analyse
from ensemblab.errors import UserError
from ensemblab.report.notes import caveats, verdict_notes
from synthetic import diverge, finished_study, params, rewrite

FIRST, FURTHER = [1, 2, 3], [4, 5, 6]


@pytest.fixture
def looked_twice(tmp_path):
    """SWA is far better than SGD, and FGE is like SGD. So FGE, its teacher and SGD have further seeds."""
    raw = params(seeds=FIRST + FURTHER, skip=["ine", "ine_plus"])
    study, plan = finished_study(tmp_path, raw, skill={"swa": 3})
    jobs = [job for job in plan.jobs if job.seed in FIRST or job.method != "swa"]
    return study, plan.model_copy(update={"seeds": FIRST, "second_look": True, "jobs": jobs})


def test_further_seeds_go_to_undecided_arms_their_baselines_and_their_teachers(looked_twice, tmp_path):
    study, plan = looked_twice
    root = shutil.copytree(study.root / "runs", tmp_path / "first", ignore=shutil.ignore_patterns("seed[456]"))
    assert undecided_arms(study, plan, root) == [("toy", "cnn", arm) for arm in ("fge", "sgd", "sgd_teacher")]
    assert undecided_arms(study, plan.model_copy(update={"second_look": False}), root) == []


def test_a_verdict_of_the_first_look_stands_and_the_ensemble_keeps_its_members(looked_twice):
    findings = analyse(*looked_twice)
    assert {c.arm.key: c.difference.seeds for c in findings.comparisons} == {"swa": 3, "fge": 6, "deep_ensemble": 3}
    assert findings.arms[-1].results[0].sources.split() == [f"toy/cnn/sgd/seed{seed}" for seed in FIRST]


def test_further_seeds_take_no_part_in_choosing_a_model(looked_twice):
    study, plan = looked_twice
    labels = np.arange(100) % 3
    for job in plan.jobs:  # one first seed of SWA has 19 mistakes and the others 20, but further seeds have none
        mistakes = 0 if job.seed in FURTHER else 20 - (job.name == "toy/cnn/swa/seed2")
        predicted = (labels + (np.arange(100) < mistakes)) % 3
        rewrite(study, job.name, {"val_logits": np.eye(3, dtype=np.float32)[predicted]})
    assert analyse(study, plan).choices[0].run == "toy/cnn/swa/seed2"


def test_a_further_seed_that_diverges_leaves_its_arm_with_the_first_look(looked_twice):
    diverge(*looked_twice, "toy/cnn/sgd/seed5")
    findings = analyse(*looked_twice)
    assert [(c.difference.seeds, c.difference.verdict) for c in findings.comparisons[:2]] == [
        (3, "better"),
        (3, "undecided"),
    ]
    assert "toy/cnn/sgd diverged" in " ".join(caveats(findings, findings.arms))


def report(folder, seeds, **options):
    """Returns what it says of earlier reports, and remembers this one as the report stage does."""
    for name in ("data", "runs"):
        shutil.rmtree(folder / name, ignore_errors=True)
    findings = analyse(*finished_study(folder, params(seeds=seeds, skip=["ine", "swa"]), images=6, **options))
    findings.study.reports.mkdir(exist_ok=True)
    (findings.study.reports / LOOKS).write_text(looks_text(findings.looks))
    return " ".join(note for note in verdict_notes(findings) if "seeds were changed" in note)


def test_seeds_added_after_a_report_are_charged_for_as_long_as_its_runs_are_judged(tmp_path):
    assert (
        report(tmp_path, [1]) == report(tmp_path, [1, 2]) == report(tmp_path, [1, 2]) == ""
    )  # one seed judged nothing
    said = report(tmp_path, [1, 2, 3])
    assert "(2, then 3 seeds)" in said
    assert "up to 10%, not 5%" in said
    assert report(tmp_path, [1, 2, 3]) == said
    assert "up to 15%" in report(tmp_path, [1, 2, 3, 4])
    assert report(tmp_path, [1, 2, 3, 4, 5], salt="all trained anew") == ""


def test_a_damaged_record_of_reports_is_named(tmp_path):
    report(tmp_path, [1, 2])
    (tmp_path / "reports" / LOOKS).write_text("<<<<<<< HEAD")
    with pytest.raises(UserError, match=r"looks\.json is damaged"):
        report(tmp_path, [1, 2])
