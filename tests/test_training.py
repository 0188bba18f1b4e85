import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.special import softmax
from torch.nn import functional as F

from ensemblab import build_model
from ensemblab.config.catalog import METHODS
from ensemblab.errors import UserError
from ensemblab.runs.folder import read_run, weights_file
from ensemblab.runs.planned import read_planned
from ensemblab.training import optimizer
from ensemblab.training.randomness import generator
from jobs import changed, job_of, prepared, train, trainer_of
from studies import edit_params

STEPS_PER_EPOCH = 3  # 72 training images in batches of 32


def test_every_single_network_method_takes_the_same_number_of_optimiser_steps(copied, monkeypatch):
    study, plan = copied
    calls, counted = [], {}
    monkeypatch.setattr(optimizer, "sgd", lambda *_, **options: calls.append(options["lr"]))
    for job in plan.jobs:
        calls.clear()
        steps = train(study, plan, job).outcome.steps
        calls.pop()  # the step that counts FLOPs, and is undone
        assert steps == len(calls)
        counted[job.name] = len(calls)
    for job in (job for job in plan.jobs if METHODS[job.method].compared):
        teacher = counted[job.teacher.run] if job.teacher else 0
        if job.method == "ine_plus":  # its teacher is the SWA run as it stood at that epoch
            teacher = teacher * int(job.teacher.weights.removeprefix("epoch")) // 5
        assert teacher + counted[job.name] == (3 if job.code.startswith("ste:") else 5) * STEPS_PER_EPOCH, job.name


@pytest.mark.parametrize(
    ("method", "rates"),
    [
        ("sgd", {0: 0.05, 7: 0.05, 14: 0.0005}),
        ("sgd_teacher", {0: 0.05, 4: 0.05, 9: 0.0005}),
        ("swa", {0: 0.05, 3: 0.05, 6: 0.01, 14: 0.01}),
        ("fge", {0: 0.01, 3: 0.0005, 6: 0.01}),
        ("ine", {0: 0.05, 3: 0.05, 6: 0.0005}),
        ("dropout", {0: 0.02, 8: 0.02 / 1.0024}),
        ("l2", {9: 0.05, 10: 0.005}),
        ("l2_swa", {8: 0.05, 9: 0.025}),
    ],
)
def test_each_method_follows_its_schedule(trained, tmp_path, method, rates):
    study, plan = trained
    rate = trainer_of(study, job_of(plan, method), tmp_path).method.rate
    assert {step: rate(step) for step in rates} == pytest.approx(rates)


@pytest.mark.parametrize("nesterov", [False, True])
def test_in_float32_the_fast_loop_follows_a_plain_one_on_the_same_batches(trained, tmp_path, nesterov):
    study, plan = trained
    job = changed(job_of(plan, "sgd"), precision="float32", recipe__nesterov=nesterov, recipe__weight_decay=0.05)
    trainer = trainer_of(study, job, tmp_path)
    plain = build_model("small-cnn", 3, width=4)
    plain.load_state_dict(trainer.method.model.state_dict())
    sgd = torch.optim.SGD(plain.parameters(), 1, momentum=0.9, weight_decay=0.05, nesterov=nesterov, foreach=False)
    expected = []
    for epoch in job.epochs:
        for images, labels in trainer.method.bench.feeds["train"].shuffled(generator(job.seed, "batches", epoch)):
            sgd.param_groups[0]["lr"] = np.interp(len(expected) / 15, [0.5, 0.9], [0.05, 0.0005])
            loss = F.cross_entropy(plain(images.contiguous()), labels)
            sgd.zero_grad()
            loss.backward()
            sgd.step()
            expected.append(loss.item())
    actual = torch.cat([trainer.train_epoch(epoch)[0] for epoch in job.epochs])
    assert actual.tolist() == pytest.approx(expected, rel=1e-4)


def test_swa_is_the_mean_of_the_epochs_ends_with_batchnorm_recomputed(trained, tmp_path):
    study, plan = trained
    job = changed(job_of(plan, "swa"), precision="float32", settings__start=2)
    trainer = trainer_of(study, job, tmp_path)
    ends = [copy.deepcopy(trainer.method.model.state_dict()) for _ in trainer.epochs()]
    trainer.method.finish()
    for name, epoch in (("epoch3", 3), ("final", 5)):
        saved = load_file(weights_file(tmp_path, name))
        for key, _ in trainer.method.model.named_parameters():
            torch.testing.assert_close(saved[key], sum(end[key] for end in ends[1:epoch]) / (epoch - 1))
        batches = trainer.method.bench.feeds["train"].shuffled(generator(job.seed, "batchnorm", epoch))
        maps = [F.max_pool2d(F.conv2d(images, saved["features.0.weight"], padding=1), 2) for images, _ in batches]
        torch.testing.assert_close(saved["features.2.running_mean"], sum(x.mean((0, 2, 3)) for x in maps) / 3)
        torch.testing.assert_close(saved["features.2.running_var"], sum(x.var((0, 2, 3)) for x in maps) / 3)


@pytest.mark.parametrize("method", ["ine", "ine_plus", "ine_l2sp"])
def test_fine_tuning_changes_the_student_and_nothing_of_the_teacher(trained, tmp_path, method):
    study, plan = trained
    job = job_of(plan, method)
    trainer = trainer_of(study, job, tmp_path)
    list(trainer.epochs())
    stored = load_file(weights_file(study.run(job.teacher.run), job.teacher.weights))
    assert any("running_mean" in key for key in stored)
    torch.testing.assert_close(trainer.method.teacher.state_dict(), stored, atol=0, rtol=0, check_stride=False)
    student = trainer.method.model.state_dict()
    assert not any(torch.equal(student[key], stored[key]) for key in stored if key.startswith("features"))


def test_ine_saves_folded_logits_that_are_the_mean_of_its_heads_and_both_kl_curves(trained):
    study, plan = trained
    run = read_run(study.run(job_of(plan, "ine").name))
    np.testing.assert_allclose(run.array("test_logits"), run.array("test_members").mean(0), atol=1e-5)
    teacher = read_run(study.run(job_of(plan, "sgd_teacher").name))
    np.testing.assert_array_equal(run.array("test_teacher"), teacher.array("test_logits"))
    assert [row["epoch"] for row in run.history()] == [4, 5]
    for row in run.history():
        assert min(row["kl_teacher_student"], row["kl_between_students"]) > 0
        assert {"head_1_accuracy", "head_2_accuracy"} <= set(row)


def test_fge_takes_a_member_in_the_middle_of_each_cycle_and_averages_probabilities(copied):
    study, plan = copied
    job = changed(job_of(plan, "fge"), recipe__epochs=7, settings__cycle=4)
    assert train(study, plan, job).outcome.networks == ["epoch5", "epoch9"]
    run = read_run(study.run(job.name))
    members = softmax(run.array("test_members"), -1)
    assert not np.allclose(members[0], members[1])
    np.testing.assert_allclose(softmax(run.array("test_logits"), -1), members.mean(0), atol=1e-6)


def test_ste_restores_the_epoch_with_the_lowest_validation_loss(copied):
    study, plan = copied
    job = changed(job_of(plan, "ste_dropout"), precision="float32", recipe__epochs=12, recipe__lr=0.1)
    outcome = train(study, plan, job).outcome
    losses = [row["heldout_nll"] for row in read_run(study.run(job.name)).history()]
    assert outcome.selected_epoch == 1 + np.argmin(losses) < 12
    assert outcome.metrics["val_nll"] == pytest.approx(min(losses), abs=1e-5)
    hidden = (16 * 3 * 3 + 1) * 120 + 121 * 84
    assert outcome.parameters_trained - outcome.parameters_inference == 2 * hidden


def test_a_seeds_methods_share_their_initial_weights_and_seeds_do_not(trained, tmp_path):
    study, plan = trained

    def start(method, seed=1):
        return trainer_of(study, changed(job_of(plan, method), seed=seed), tmp_path).method.model.state_dict()

    torch.testing.assert_close(start("sgd"), start("swa"), atol=0, rtol=0)
    torch.testing.assert_close(start("dense"), start("dropout"), atol=0, rtol=0)
    ste, dense = start("ste_dropconnect"), start("dense")
    assert all(torch.equal(ste[key] if ste[key].ndim == dense[key].ndim else ste[key][0], dense[key]) for key in dense)
    assert not torch.equal(start("sgd")["features.0.weight"], start("sgd", seed=2)["features.0.weight"])


def test_how_often_the_average_is_looked_at_changes_no_result(copied):
    study, plan = copied
    job = job_of(plan, "swa")
    before = read_run(study.run(job.name)).array("test_logits")
    train(study, plan, changed(job, settings=job.settings | {"evaluate_every": 1, "keep": []}))
    np.testing.assert_array_equal(read_run(study.run(job.name)).array("test_logits"), before)


def test_a_non_finite_loss_names_the_step(copied):
    study, plan = copied
    with pytest.raises(UserError, match=r"no longer finite at step \d "):
        train(study, plan, changed(job_of(plan, "ine"), recipe__lr=1e6, settings__strength=1e6))


@pytest.mark.parametrize(("arch", "size"), [("resnet101", 32), ("inception_v3", 80)])
def test_the_papers_backbones_take_a_real_training_step(trained, tmp_path, arch, size):
    study, plan = trained
    job = changed(job_of(plan, "l2sp"), network__arch=f"timm/{arch}", network__args={}, network__resize=size)
    trainer = trainer_of(study, changed(job, recipe__batch_size=2), tmp_path)
    first = next(trainer.method.model.parameters())
    before = first.detach().clone()
    loss, _ = trainer.method.loss(*next(trainer.method.bench.feeds["train"].shuffled(generator(0, "test"))))
    loss.backward()
    trainer.optimizer.update(0.01)
    assert loss.isfinite()
    assert not torch.equal(first, before)


def test_a_weights_file_fills_the_body_and_brings_the_backbones_normalisation(copied, tmp_path):
    study, _ = copied
    stored = build_model("timm/test_resnet", 1000).state_dict()
    save_file(stored, study.networks / "start.safetensors")
    edit_params(study, models__tuned={"arch": "timm/test_resnet", "weights": "start.safetensors"})
    bench = trainer_of(study, job_of(prepared(study), "l2"), tmp_path).method.bench
    assert torch.equal(bench.network.state_dict()["conv1.0.weight"], stored["conv1.0.weight"])
    assert bench.network.fc.out_features == 3
    assert (bench.preprocessing.mean, bench.preprocessing.std) == ([0.5] * 3, [0.5] * 3)
    edit_params(study, models__tuned__arch="timm/resnet18")
    with pytest.raises(UserError, match=r"start\.safetensors does not fit"):
        trainer_of(study, job_of(prepared(study), "l2"), tmp_path)


def test_a_job_refuses_a_network_that_was_edited_after_the_plan(copied):
    study, _ = copied
    source = "from ensemblab import build_model\ndef net(classes): return build_model('small-cnn', classes, width={})"
    (study.networks / "late.py").write_text(source.format(2))
    edit_params(study, models__cnn={"arch": "late:net", "epochs": 5})
    plan = prepared(study)
    (study.networks / "late.py").write_text(source.format(4))
    with pytest.raises(UserError, match="networks/ has changed since the plan"):
        train(study, plan, job_of(plan, "sgd"))


def test_activation_maps_average_to_each_heads_logit_without_its_bias(trained, tmp_path):
    study, plan = trained
    trainer = trainer_of(study, job_of(plan, "ine_l2sp"), tmp_path)
    arrays = trainer.method.finish().arrays
    chosen, labels = [0, 9, 18, 28, 37, 47], arrays["map_labels"]
    for maps, logits, head in zip(arrays["map_heads"], arrays["test_members"], trainer.method.heads.heads, strict=True):
        torch.testing.assert_close(maps.mean((1, 2)) + head.bias[labels], logits[chosen, labels])
    np.testing.assert_array_equal(arrays["map_images"], trainer.method.bench.data.test.images[chosen])


def test_runs_from_other_settings_or_another_teacher_are_refused(copied):
    study, plan = copied
    train(study, plan, changed(job_of(plan, "sgd_teacher"), recipe__lr=0.01))
    with pytest.raises(UserError, match=r"(?s)sgd_teacher/seed1: trained with other settings.*fge.*another teacher"):
        read_planned(study, plan)


def test_an_offset_gives_the_run_of_the_seed_that_much_higher(copied):
    study, plan = copied
    job = job_of(plan, "sgd")
    first, second, offset = (
        train(study, plan, changed(job, **changes)).outcome.weights
        for changes in ({}, {"seed": 8}, {"recipe__seed_offset": 7})
    )
    assert first != second == offset
