"""The warnings that tables carry, and long tables in LaTeX."""

import pytest

from ensemblab.analysis.findings import analyse
from ensemblab.report.notes import caveats
from ensemblab.report.tables.formats import as_latex
from ensemblab.report.tables.model import Column, Row, Table, words
from ensemblab.report.tables.scores import time_tables
from synthetic import finished_study, params, rewrite


def notes(study, plan, method):
    findings = analyse(study, plan)
    return " ".join(caveats(findings, [arm for arm in findings.arms if arm.key == method]))


@pytest.fixture
def finished(tmp_path):
    return finished_study(tmp_path, params(seeds=[1, 2]), images=12)


def test_a_clean_study_has_no_notes(finished):
    assert notes(*finished, "ine") == ""


def test_a_teacher_in_another_precision_is_noted_for_its_students_only(finished):
    rewrite(finished[0], "toy/cnn/sgd_teacher/seed2", environment={"precision": "bf16"})
    assert "bf16 and float32" in notes(*finished, "ine")
    assert notes(*finished, "sgd") == ""


def test_runs_that_differ_in_torch_or_in_numerics_are_noted(finished):
    study, plan = finished
    rewrite(study, "toy/cnn/sgd/seed2", environment={"versions": {"torch": "2.0.0"}})
    assert "Mixed versions of torch: these runs trained with 2.0.0 and" in notes(*finished, "sgd")
    revisions = next(job.revisions for job in plan.jobs if job.method == "swa")
    rewrite(study, "toy/cnn/swa/seed2", job={"revisions": {**revisions, "method": "another"}})
    assert "Mixed numerics" in notes(*finished, "swa")
    assert notes(*finished, "ine") == ""


def test_mixed_devices_are_noted_only_beside_times(finished):
    rewrite(finished[0], "toy/cnn/sgd/seed2", environment={"device": "NVIDIA H100"})
    [table] = time_tables(analyse(*finished))
    assert "NVIDIA H100, 1 thread; cpu, 1 thread. Times from different devices do not compare." in table.caption
    assert notes(*finished, "sgd") == ""


def test_runs_that_other_code_trained_are_named(finished):
    study, plan = finished
    rewrite(study, "toy/cnn/sgd/seed1", inputs={"code": "with another comment"})
    assert notes(study, plan, "sgd") == ""
    rewrite(study, "toy/cnn/sgd/seed2", job={"revisions": plan.jobs[0].revisions | {"method": "other"}})
    assert "changed since toy/cnn/sgd/seed2 trained" in notes(study, plan, "sgd")
    assert "Mixed numerics" in notes(study, plan, "sgd")


def test_leaks_and_skipped_files_are_counted_without_their_paths(tmp_path):
    about = {"leaks": [("/photos/a.jpg", "/photos/b.jpg")], "skipped": ["/photos/c.jpg", "/photos/d.jpg"]}
    found = notes(*finished_study(tmp_path, params(seeds=[1]), about=about), "sgd")
    assert "1 pair of related training and test images" in found
    assert "2 unreadable files" in found
    assert "/photos" not in found


def test_a_long_table_is_set_over_pages_that_each_repeat_its_section_and_notes():
    rows = [Row([words(f"class {index}")], "Birds") for index in range(70)]
    source = as_latex(Table("long", "Long", "", [Column("Class")], rows, notes=["Trial run"]))
    assert [source.count(piece) for piece in (r"\begin{table}", "Birds", "Trial run", r"\label")] == [3, 3, 3, 1]
    assert source.count("class ") == 70


def test_validation_images_that_are_test_images_are_noted(tmp_path):
    finished = finished_study(tmp_path, params(seeds=[1]), images=12, about={"val_in_test": [("a.jpg", "b.jpg")]})
    assert "have seen test data" in notes(*finished, "sgd")


def test_blank_and_heavily_cut_images_are_noted(tmp_path):
    found = notes(
        *finished_study(tmp_path, params(seeds=[1]), images=6, about={"blank": ["a", "b"], "cut": ["c"]}), "sgd"
    )
    assert "Blank in SVHN: 2 images" in found
    assert "Cut in SVHN: 1 image" in found
