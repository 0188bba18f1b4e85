"""A student that learns from several finished runs, which may be of larger models."""

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, rel_entr, softmax

from ensemblab import load_export, load_study
from ensemblab.data.store import read_data
from ensemblab.errors import UserError
from ensemblab.export.write import export_run
from ensemblab.methods.predictors import method_of
from ensemblab.plan.load import load_params
from ensemblab.plan.planner import make_plan
from ensemblab.runs.folder import read_run
from jobs import job_of, trainer_of, tune_and_train
from studies import NO_GRID, edit_params, make_study, tiny_params, write_npz
from test_frozen import CNN

TEACHERS = ["large/deep_ensemble", "body/probe/seed1"]


def params_with(data, *students):
    small = {"arch": "small-cnn", "args": {"width": 2}, "epochs": 3, "lr": 0.05, "batch_size": 16, "pad": 0}
    models = {"large": small | {"args": {"width": 8}, "resize": 16}, "small": small, "body": CNN}
    arms = {"probe": {"models": ["body"], "seeds": 1}}
    compare = {"datasets": ["toy"], "models": list(models), "arms": arms, "students": list(students)}
    return tiny_params(data, ine=NO_GRID, seeds=[1, 2], models=models, compare=compare)


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    students = [{"name": name, "models": ["small"], "teacher": TEACHERS} for name in ("distillation", "ine")]
    students += [{"name": "head", "method": "distillation", "models": ["body"], "teacher": "deep_ensemble"}]
    study = make_study(folder / "study", params_with(write_npz(folder / "toy.npz"), *students))
    return study, tune_and_train(study)[0]


@pytest.mark.parametrize("arm", ["small/distillation", "body/head"])
def test_the_teacher_is_the_mean_of_its_runs_probabilities(taught, tmp_path, arm):
    study, plan = taught
    job = next(job for job in plan.jobs if job.name == f"toy/{arm}/seed2")
    bench = trainer_of(study, job, tmp_path, method=method_of(study, job)).method.bench
    expected = np.mean([softmax(read_run(study.run(name)).array("val_logits"), 1) for name in job.taught_by], 0)
    assert len(job.taught_by) == (3 if "small" in arm else 2)
    np.testing.assert_allclose(bench.heldout_logits(bench.teachers).softmax(1), expected, atol=5e-3)


def test_the_loss_is_hintons(taught, tmp_path):
    study, plan = taught
    job = job_of(plan, "distillation")
    method = trainer_of(study, job, tmp_path, method=method_of(study, job)).method
    images, labels = next(method.bench.feeds["train"].in_order()), method.bench.feeds["train"].labels[:16]
    loss, logits = method.loss(images, labels)
    z, t = logits.detach().double().numpy(), method.teacher(images).double().numpy()
    hard, soft = -log_softmax(z, 1)[range(16), labels].mean(), rel_entr(softmax(t / 2, 1), softmax(z / 2, 1)).sum() / 16
    assert loss.item() == pytest.approx(0.1 * hard + 0.9 * 4 * soft, rel=1e-5)


@pytest.mark.parametrize("arm", ["distillation", "ine"])
def test_a_student_is_charged_for_its_teachers_and_predicts_alone(taught, tmp_path, arm):
    study, _ = taught
    runs = load_study(study.root).runs.set_index("run")
    student, plain = runs.loc[f"toy/small/{arm}/seed1"], runs.loc["toy/small/plain/seed1"]
    teachers = runs.loc[["toy/large/deep_ensemble", "toy/body/probe/seed1"]]
    expected = plain.flops_training + teachers.flops_training.sum() + 3 * 72 * teachers.flops_inference.sum()
    assert student.flops_training == pytest.approx(expected, rel=1e-3)
    assert (student.epochs, student.flops_inference) == (3 + 6 + 1, plain.flops_inference)
    export_run(study, student.name, tmp_path / "model")
    logits = load_export(tmp_path / "model")(torch.tensor(read_data(study.data("toy")).test.images))
    np.testing.assert_allclose(logits, read_run(study.run(student.name)).array("test_logits"), atol=1e-4)


def test_a_new_teacher_retrains_its_student_and_tuning_uses_the_real_teachers(tmp_path):
    student = {"name": "distillation", "models": ["small"], "teacher": ["large/plain"], "seeds": 1}
    study = make_study(tmp_path / "study", params_with(write_npz(tmp_path / "toy.npz"), student))
    edit_params(study, seeds=[1], tuning={"trials": 2, "ranges": {"plain": {"lr": "pinned"}}})
    plan, _ = tune_and_train(study)
    assert {name for job in plan.trials for name in job.taught_by} == {"toy/large/plain/seed1"}
    edit_params(study, models__large__lr=0.02)
    again = tune_and_train(study)[1]
    assert {name.rpartition("/")[0] for name in again} == {"toy/large/plain", "toy/small/distillation"}
    assert "toy/small/distillation/trial1" in again


def test_an_arm_teaches_the_student_of_its_own_seed(tmp_path):
    student = {"name": "ine", "models": ["small"], "teacher": "large/plain"}
    study = make_study(tmp_path / "study", params_with(write_npz(tmp_path / "toy.npz"), student))
    edit_params(study, compare__arms={}, second_look=True)
    plan = make_plan(load_params(study), study)
    students = [job for job in (*plan.jobs, *plan.second_jobs) if job.arm == "ine"]
    assert [job.taught_by for job in students] == [[f"toy/large/plain/seed{seed}"] for seed in (1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"teacher": ["lage/plain"]}, "toy/large/plain"),
        ({"teacher": ["body/probe"]}, "toy/body/probe has no seed 2"),
        ({"teacher": ["distillation"]}, "teacher: .*toy/small/distillation"),
        ({"models": ["body"]}, "heads on the same frozen backbone"),
        ({"models": ["tiny"]}, "models: .*tiny"),
        ({"method": "fge"}, "fge cannot learn from other runs"),
        ({"alpha": 0.5}, "takes no alpha"),
    ],
)
def test_teachers_that_cannot_teach_are_refused(tmp_path, change, said):
    student = {"name": "distillation", "models": ["small"], "teacher": TEACHERS} | change
    study = make_study(tmp_path / "study", params_with(write_npz(tmp_path / "toy.npz"), student))
    with pytest.raises(UserError, match=said):
        load_params(study)
