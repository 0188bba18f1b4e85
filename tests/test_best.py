"""`best`: what validation images favour, in the report, the progress display and the export."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

from ensemblab import load_export, load_study
from ensemblab.analysis.best import Selector
from ensemblab.analysis.findings import analyse
from ensemblab.data.store import read_data
from ensemblab.errors import UserError
from ensemblab.export.write import export_run
from ensemblab.report.build import build_report
from ensemblab.runs.planned import read_planned
from ensemblab.study import Study
from jobs import prepared, train, tune_and_train
from studies import make_study, run, write_npz
from synthetic import diverge, finished_study, params, rewrite
from test_distillation import params_with

PLAIN = {"ine": {}, "compare": {"datasets": ["toy"], "models": ["cnn", "lenet"]}, "seeds": [1, 2]}


def two_models(folder, second=2.0):
    """Each model has a noise of its own, which its seeds share. The first has a signal of 2."""
    study, plan = finished_study(folder, params(**PLAIN), images=2000)
    data = read_data(study.data("toy"))
    for job in plan.jobs:
        noise, signal = np.random.default_rng(len(job.model)), 2.0 if job.model == "cnn" else second
        logits = {
            f"{name}_logits": (signal * np.eye(3)[split.labels] + noise.normal(size=(len(split), 3))).astype("f4")
            for name, split in (("val", data.val), ("test", data.test))
        }
        rewrite(study, job.name, logits)
    return study, plan


def best_of(study, plan):
    return Selector(plan).best(read_planned(study, plan).values())["toy"]


def test_models_that_err_apart_are_joined_and_copies_are_not(tmp_path):
    best = best_of(*two_models(tmp_path))
    assert sorted(member.job.model for member in best.members) == ["cnn", "lenet"]
    assert best.score == pytest.approx(95.9, abs=1.5)  # for a signal of 2√2 against two rivals
    assert [member.scale for member in best.members] == pytest.approx([1, 1], abs=0.2)  # half of the calibrated 2


def test_a_model_that_knows_nothing_stays_out(tmp_path):
    study, plan = two_models(tmp_path, second=0.0)
    [member] = best_of(study, plan).members
    assert (member.job.name, member.scale) == (analyse(study, plan).choices[0].run, None)


def test_no_test_score_helps_to_choose(tmp_path):
    study, plan = two_models(tmp_path, second=0.0)
    before, labels = best_of(study, plan), read_data(study.data("toy")).test.labels
    rewrite(study, "toy/lenet/plain/seed2", {"test_logits": 9 * np.eye(3, dtype="f4")[labels]})
    assert best_of(study, plan) == before


def test_the_survivors_of_an_arm_that_diverged_are_not_recommended(tmp_path):
    study, plan = two_models(tmp_path)
    diverge(study, plan, "toy/cnn/plain/seed2")
    assert {member.job.model for member in best_of(study, plan).members} == {"lenet"}


def test_the_report_has_its_score_cost_and_classes_beside_the_single_networks(tmp_path):
    study, plan = two_models(tmp_path)
    for job in plan.jobs:
        rewrite(study, job.name, outcome={"flops_inference": 3_000_000 if job.model == "cnn" else 1_000_000})
    build_report(study, plan)
    found, runs = json.loads((study.reports / "best.json").read_bytes())["toy"], read_planned(study, plan)
    said = sum(m.scale * runs[m.job.name].array("test_logits") for m in best_of(study, plan).members).argmax(1)
    labels = read_data(study.data("toy")).test.labels
    assert found["accuracy"] == pytest.approx(100 * (said == labels).mean())
    assert found["accuracy"] > found["single"]["accuracy"] + 5
    recall, precision = 100 * (said[labels == 1] == 1).mean(), 100 * (labels[said == 1] == 1).mean()
    assert found["classes"][1] == pytest.approx(
        {"class": "dog", "images": 667, "recall": recall, "precision": precision}
    )
    first_screen = (study.reports / "index.html").read_text(encoding="utf-8").partition("</section>")[0]
    for text in ("ensemblab export best model", "4.00 MFLOP an image", "The best single network", f"{recall:.1f}%"):
        assert text in first_screen


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Three models that see the images at different sizes, one of them frozen."""
    folder = tmp_path_factory.mktemp("mixed")
    study = make_study(folder / "study", params_with(write_npz(folder / "toy.npz", 400, 100, classes=12, size=8)))
    return study, tune_and_train(study)[0]


def test_its_export_joins_different_models_as_the_report_does(mixed, tmp_path, monkeypatch):
    study, _ = mixed
    monkeypatch.setattr("ensemblab.analysis.best.GAIN", -9)  # takes in all that it can, and no loss is clear
    monkeypatch.setattr(np.linalg, "norm", lambda _: np.inf)
    export_run(study, "best", tmp_path / "model")
    model, data = load_export(tmp_path / "model"), read_data(study.data("toy"))
    assert {part.job.model for part in model.description.parts} == {"large", "small", "body"}
    images = load_study(study.root).images.query("split == 'test'")
    logs = log_softmax(model(torch.tensor(data.test.images)).numpy(), 1)[range(100), data.test.labels]
    np.testing.assert_allclose(np.sort(np.exp(logs)), images.label_probability, atol=1e-4)


def test_it_can_be_exported_as_soon_as_one_run_has_finished(mixed, tmp_path, capsys):
    ignored = shutil.ignore_patterns("runs", ".ensemblab", "jobs")
    study = Study.at(shutil.copytree(mixed[0].root, tmp_path / "study", ignore=ignored))
    plan = prepared(study)
    with pytest.raises(UserError, match="No run has finished yet"):
        export_run(study, "best", tmp_path / "model")
    train(study, plan, plan.jobs[0])
    export_run(study, "best", tmp_path / "model")
    assert [part.job.name for part in load_export(tmp_path / "model").description.parts] == [plan.jobs[0].name]
    assert "the best model so far" in capsys.readouterr().err
    shown = run(study, "ensemblab", "train").stdout
    assert f"best {best_of(study, plan).score:.2f}% on validation images" in shown
