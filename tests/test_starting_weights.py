"""No method discards trained weights or thaws frozen ones, unless that defines it."""

import copy
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from ensemblab.config.keys import key
from ensemblab.errors import UserError
from ensemblab.methods import built_in
from ensemblab.models.surgery import fold
from ensemblab.plan.dry_run import dry_run_networks
from jobs import prepared, train, trainer_of
from studies import NO_GRID, make_study, tiny_params, write_npz

NETWORKS = """
import torch
from torch import nn

def fresh(classes):
    hidden = [layer for inputs in (432, 16, 16) for layer in (nn.Linear(inputs, 16), nn.Tanh())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(16, classes))

def loaded(classes):
    network, random = fresh(classes), torch.Generator().manual_seed(0)
    for parameter in network[:-1].parameters():
        parameter.detach().normal_(0, 0.1, generator=random)
    return network

def frozen(classes):
    network = loaded(classes)
    network[3].requires_grad_(False)
    return network
"""
MODELS = {
    "file": {"arch": "starts:fresh", "weights": "body.safetensors"},
    "loaded": {"arch": "starts:loaded"},
    "frozen": {"arch": "starts:frozen"},
    "still": {"arch": "starts:loaded", "body_lr": 0.0},
    "slow": {"arch": "starts:loaded", "body_lr": 1e-6},
    "fresh": {"arch": "starts:fresh"},
}
METHODS = {name: method for name, method in built_in().items() if name != "packed"}  # which refuses trained weights
STE = ("ste_dropout", "ste_dropconnect")
SETTINGS = {"swag": {"samples": 2, "rank": 2}, "mc_dropout": {"passes": 2}, "soup": {"members": 2}}
source = {}
exec(NETWORKS, source)
START = source["loaded"](3)


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starts")
    params = tiny_params(write_npz(folder / "toy.npz"), ine=NO_GRID, precision="float32")
    params["models"] = {name: model | {"epochs": 2, "lr": 0.01, "batch_size": 36} for name, model in MODELS.items()}
    arms = {name: SETTINGS.get(name, {}) for name, method in METHODS.items() if not method.starts_from}
    students = [{"name": name} for name in METHODS if name not in arms]
    params["compare"] = {"datasets": ["toy"], "models": list(MODELS), "arms": arms, "students": students}
    study = make_study(folder / "study", params)
    (study.networks / "starts.py").write_text(NETWORKS)
    save_file(START.state_dict(), study.networks / "body.safetensors")
    plan = prepared(study)
    for job in (job for job in plan.jobs if "teacher" in job.arm and job.model != "fresh"):
        train(study, plan, job)
    yield study, plan, {(job.model, job.arm): job for job in plan.jobs}
    sys.modules.pop("starts")


def middle_weights(model):
    """Of the second hidden layer of each network in `model`, however a method has wrapped it."""
    layers = [module for name, module in fold(model).named_modules() if name.removesuffix(".layer").endswith("3")]
    found = [layer.weight for layer in layers if isinstance(layer, nn.Linear) and layer.weight.shape == (16, 16)]
    assert found
    return found


@pytest.mark.parametrize("model", ["file", "loaded"])
@pytest.mark.parametrize("name", METHODS)
@torch.no_grad()
def test_a_method_starts_with_the_features_that_the_trained_weights_give(planned, tmp_path, model, name):
    study, _, jobs = planned
    built, seen = copy.deepcopy(trainer_of(study, jobs[model, name], tmp_path).method.model).eval(), []
    [module for module in built.modules() if isinstance(module, nn.Tanh)][-1].register_forward_hook(
        lambda _, __, features: seen.append(features)
    )
    built(images := torch.randn(8, 3, 12, 12, generator=torch.Generator().manual_seed(0)))
    # A teacher has taken two steps, and BatchEnsemble's members must differ a little.
    within = 0.2 if name == "batch_ensemble" else 0.05 if METHODS[name].starts_from else 1e-5
    assert (seen[0] - START[:-1](images)).norm() < within * seen[0].norm()


@pytest.mark.parametrize("model", ["frozen", "still", "slow"])
@pytest.mark.parametrize("name", METHODS)
def test_frozen_weights_end_as_they_started_in_every_member(planned, tmp_path, model, name):
    study, _, jobs = planned
    if model == "still" and name in STE:
        with pytest.raises(UserError, match="Every hidden dense layer is frozen"):
            trainer_of(study, jobs[model, name], tmp_path)
        return
    trainer = trainer_of(study, jobs[model, name], tmp_path)
    list(trainer.epochs())
    rounding = 0 if model != "slow" else 1e-3 if name == "swag" else 1e-6  # SWAG takes the root of its own
    for weight in middle_weights(trainer.method.predictor(trainer.method.finish().networks)):
        assert_close(weight, START[3].weight, rtol=0, atol=rounding)


def test_the_plan_refuses_ste_on_a_frozen_body(planned):
    study, plan, _ = planned
    with pytest.raises(UserError, match=r"models\.still, on toy: .*Every hidden dense layer is frozen"):
        dry_run_networks(plan, study)


def test_only_the_jobs_that_once_lost_their_weights_have_other_keys(planned):
    def marked(model):
        return {arm for (each, arm), job in planned[2].items() if each == model and '"keeps"' in key(job)}

    dense = {"dense", "dropout", *STE}
    assert marked("fresh") == set()
    assert marked("file") == dense
    assert marked("loaded") == dense | {"batch_ensemble", "mimo"}
    assert marked("frozen") == marked("loaded") | {"ine", "ine_plus", "ine_plus_plus", "ine_l2sp"}
