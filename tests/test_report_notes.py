"""The warnings that tables carry, and long tables in LaTeX."""

import pytest

from ensemblab.analysis.findings import analyse
from ensemblab.report.figures.canvas import fitted, over_epochs, panels
from ensemblab.report.notes import find_caveats
from ensemblab.report.tables.formats import as_latex
from ensemblab.report.tables.model import Column, Table, TableRow, words
from synthetic import finished_study, params, rewrite


def notes(study, plan, method, timed=False):
    findings = analyse(study, plan)
    return " ".join(find_caveats(study, findings).notes([a for a in findings.arms if a.key == method], timed))


@pytest.fixture
def finished(tmp_path):
    return finished_study(tmp_path, params(seeds=[1, 2]), images=12)


def test_a_clean_study_has_no_notes(finished):
    assert notes(*finished, "ine", timed=True) == ""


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
    assert "NVIDIA H100" in notes(*finished, "sgd", timed=True)
    assert notes(*finished, "sgd") == ""


def test_runs_that_other_code_trained_are_named(finished):
    study, plan = finished
    rewrite(study, "toy/cnn/sgd/seed1", inputs={"code": "with another comment"})
    assert notes(study, plan, "sgd") == ""
    rewrite(study, "toy/cnn/sgd/seed2", job={"revisions": plan.jobs[0].revisions | {"method": "other"}})
    assert "changed since 1 of these 2 runs trained (toy/cnn/sgd/seed2)" in notes(study, plan, "sgd")
    assert "Mixed numerics" in notes(study, plan, "sgd")


def test_a_table_whose_runs_differ_in_torch_says_so(finished):
    for seed, version in ((1, "2.11.0"), (2, "2.12.1")):
        rewrite(finished[0], f"toy/cnn/sgd/seed{seed}", environment={"versions": {"torch": version}})
    assert "Mixed versions of torch: these runs trained with 2.11.0 and 2.12.1." in notes(*finished, "sgd")


def test_leaks_and_skipped_files_are_counted_without_their_paths(tmp_path):
    about = {"leaks": [("/photos/a.jpg", "/photos/b.jpg")], "skipped": ["/photos/c.jpg", "/photos/d.jpg"]}
    found = notes(*finished_study(tmp_path, params(seeds=[1]), about=about), "sgd")
    assert "1 pair of identical training and test images" in found
    assert "2 unreadable files" in found
    assert "/photos" not in found


def test_a_long_table_is_set_over_pages_that_each_repeat_its_section_and_notes():
    rows = [TableRow([words(f"class {index}")], "Birds") for index in range(70)]
    source = as_latex(Table("long", "Long", "", [Column("Class")], rows, notes=["Trial run"]))
    assert [source.count(piece) for piece in (r"\begin{table}", "Birds", "Trial run", r"\label")] == [3, 3, 3, 1]
    assert source.count("class ") == 70


def test_validation_images_that_are_test_images_are_noted(tmp_path):
    finished = finished_study(tmp_path, params(seeds=[1]), images=12, about={"val_in_test": [("a.jpg", "b.jpg")]})
    assert "has seen test data" in notes(*finished, "sgd")


@pytest.mark.parametrize("epochs", [[10], [9, 10], [1, 2, 3]])
def test_a_figures_epoch_ticks_are_whole_numbers(epochs):
    _, [axes] = panels(1)
    axes.plot(epochs, epochs)
    over_epochs(axes, "", "")
    low, high = axes.get_xlim()
    assert [tick for tick in axes.get_xticks() if low <= tick <= high] == epochs


def test_a_label_that_the_figures_font_lacks_stays_legible():
    assert fitted("é青", 40) == "é[U+9752]"
