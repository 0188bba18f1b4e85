"""The probe against its definition, and arms that join one of the papers' sections."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

from ensemblab.errors import UserError
from ensemblab.export.write import export_run
from ensemblab.methods.probe import STRENGTHS
from ensemblab.models.surgery import output_layers
from ensemblab.plan.load import parse_params
from ensemblab.plan.planner import make_plan
from ensemblab.report.build import build_report
from ensemblab.runs.folder import read_run
from ensemblab.study import Study
from jobs import job_of, prepared, train_all, trainer_of
from studies import make_study, tiny_params, write_npz
from tape import Tapes

GRID = {"datasets": ["toy"], "models": ["cnn"]}


def params(data, arms=None, joins="transfer", **changes):
    found = tiny_params(data, compare={**GRID, "joins": joins, "arms": arms or {"probe": {}}}, **changes)
    found["models"]["cnn"] |= {"weights": "random", "epochs": 2, "crop": 10, "mixup": 0.5}
    return found | {"ine": {}, joins: GRID, "precision": "float32"}


@pytest.mark.parametrize(("classes", "validation", "balanced"), [(3, 0.25, False), (2, 0.25, True), (3, 0.0, False)])
def test_the_head_minimises_the_penalised_loss_on_the_untouched_bodys_features(tmp_path, classes, validation, balanced):
    arrays = dict(np.load(write_npz(tmp_path / "toy.npz", classes=classes)))
    arrays["train_labels"][:30] = 0  # uneven, and not separable
    np.savez(tmp_path / "toy.npz", **arrays)
    settings = params(tmp_path / "toy.npz", {"probe": {"balanced": balanced}})
    settings["own_datasets"]["toy"]["validation"] = validation
    study = make_study(tmp_path / "study", settings)
    trainer = trainer_of(study, job_of(prepared(study), "probe"), tmp_path, graphs=Tapes())
    model, feeds = trainer.method.model, trainer.method.bench.feeds
    head = model.get_submodule(name := output_layers(model)[0])
    body = {key: value.clone() for key, value in model.state_dict().items() if not key.startswith(name)}
    [row] = trainer.epochs()
    assert all(model.state_dict()[key].equal(value) for key, value in body.items())

    def features(split):
        seen = []
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            model.eval()(feeds[split].transform(feeds[split].images))
        return seen[0].double()

    train, labels = features("train"), feeds["train"].labels
    mean, deviation = train.mean(0), train.var(0, correction=0).mean().sqrt()

    def minimum(strength, split):
        """A binary model has one row, which is two that each take half, under twice the penalty."""
        weight, bias = (torch.zeros(classes, *shape).double().requires_grad_() for shape in (mean.shape, ()))
        optimizer = torch.optim.LBFGS([weight, bias], max_iter=300, line_search_fn="strong_wolfe")

        def loss():
            optimizer.zero_grad()
            weights = 1 / labels.bincount().double() if balanced else None
            total = F.cross_entropy(F.linear((train - mean) / deviation, weight, bias), labels, weights)
            total = total + strength * (1 if classes == 2 else 0.5) * weight.square().sum()
            total.backward()
            return total

        optimizer.step(loss)
        return F.linear((features(split) - mean) / deviation, weight, bias).detach().float()

    actual = trainer.method.finish().arrays["test_logits"].softmax(1)
    torch.testing.assert_close(actual, minimum(row["strength"], "test").softmax(1), atol=0.02, rtol=0)
    if validation and not balanced:
        right = [(minimum(each, "val").argmax(1) == feeds["val"].labels).float().mean() for each in STRENGTHS]
        assert row["heldout_accuracy"] == pytest.approx(100 * max(right))
        assert min(right) < max(right)


def test_a_joined_probe_is_judged_against_the_sections_plain_training_and_exports(tmp_path):
    settings = params(write_npz(tmp_path / "toy.npz"), seeds=[1, 2], skip=["l2_swa", "l2sp", "ine_l2sp"])
    study = make_study(tmp_path / "study", settings)
    build_report(study, plan := train_all(study))
    assert {job.method for job in plan.jobs} == {"l2", "probe"}
    rows = pd.read_csv(study.reports / "runs.csv").groupby("arm", sort=False).first()
    assert rows.epochs.to_dict() == {"l2": 2, "probe": 1, "deep_ensemble": 4}
    assert rows.sources["deep_ensemble"] == "toy/cnn/l2/seed1 toy/cnn/l2/seed2"
    assert "Linear probe (one pass),L²," in (study.reports / "tables" / "differences.csv").read_text(encoding="utf-8")
    assert "0.5× the epochs" in (study.reports / "index.html").read_text(encoding="utf-8")
    probe, plain = (read_run(study.run(f"toy/cnn/{arm}/seed1")) for arm in ("probe", "l2"))
    assert probe.outcome.flops_training < plain.outcome.flops_training / 4
    export_run(study, "toy/cnn/probe/seed1", tmp_path / "model")
    images = torch.from_numpy(np.load(study.data("toy") / "arrays" / "test_images.npy"))
    logits = torch.export.load(tmp_path / "model" / "model.pt2").module()(images)
    np.testing.assert_allclose(logits.detach(), probe.array("test_logits"), atol=1e-2)


def test_arms_that_join_transfer_have_its_plain_trainings_decay_and_schedule(tmp_path):
    arms = {"ema": {}, "own": {"method": "ema", "weight_decay": 0.1, "schedule": "cosine"}}
    settings, study = params(write_npz(tmp_path / "toy.npz"), arms), Study.at(tmp_path / "study")
    recipes = {job.arm or job.method: job.recipe for job in make_plan(parse_params(settings, study), study).jobs}
    assert recipes["ema"] == recipes["l2"].model_copy(update={"schedule": "step"})
    assert (recipes["own"].weight_decay, recipes["own"].schedule) == (0.1, "cosine")


def test_arms_that_join_ine_have_its_baselines_and_its_one_deep_ensemble(tmp_path):
    settings, study = params(write_npz(tmp_path / "toy.npz"), joins="ine", skip=["fge"]), Study.at(tmp_path / "study")
    settings["compare"]["students"] = [{"name": "again", "method": "ine_plus"}]
    plan = make_plan(parse_params(settings, study), study)
    assert {name: info.baselines for name, info in plan.arms.items() if info.compared} == {
        "probe": ("sgd",),
        "again": ("sgd", "swa"),
    }


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"arms": {"probe": {"epochs": 3}}}, "compare.arms.probe: a probe is one pass"),
        ({"models": ["lenet"]}, "compare.models: it joins transfer, whose models lack `lenet`"),
    ],
)
def test_the_plan_refuses_what_cannot_work(tmp_path, change, fault):
    settings = params(write_npz(tmp_path / "toy.npz"))
    settings["compare"] |= change
    with pytest.raises(UserError, match=fault):
        parse_params(settings, Study.at(tmp_path / "study"))
