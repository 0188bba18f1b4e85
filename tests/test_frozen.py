"""A frozen backbone runs once for each image, and every method trains a head on its stored features."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from ensemblab import load_export, load_study
from ensemblab.data.store import read_data
from ensemblab.errors import UserError
from ensemblab.evaluation.evaluate import due_evaluations
from ensemblab.evaluation.evaluator import write_evaluations
from ensemblab.export.write import export_run
from ensemblab.methods.logistic import folds_of
from ensemblab.models.frozen import Backbone
from ensemblab.plan.dry_run import dry_run_networks
from ensemblab.plan.load import load_params
from ensemblab.runs.folder import read_run, weights_file
from ensemblab.training.features import with_features
from jobs import job_of, prepared, train, tune_and_train
from studies import NO_GRID, edit_params, make_study, tiny_params, write_npz
from test_splits import picture

VIT = {"arch": "timm/vit_tiny_patch16_224", "args": {"depth": 3, "embed_dim": 12, "img_size": 32}, "resize": 32}
HEAD = {"frozen": True, "hidden": [8], "epochs": 4, "lr": 0.03, "batch_size": 16}
CNN = {"arch": "small-cnn", "args": {"width": 4}, "weights": "random", **HEAD}
ARMS = [
    "probe",
    "dropout",
    "ste_dropout",
    "ste_dropconnect",
    "ema",
    "swa",
    "mc_dropout",
    "mimo",
    "batch_ensemble",
    "soup",
]


def frozen_params(data, model=CNN, arms=("probe",), students=(), **changes):
    compare = {"datasets": ["toy"], "models": ["body"], "arms": {arm: {} for arm in arms}, "students": list(students)}
    return tiny_params(data, **{"ine": NO_GRID, "models": {"body": model}, "compare": compare, **changes})


def computed(capsys):
    return sum(map(int, re.findall(r"computed the features of (\d+) images", capsys.readouterr().out)))


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    model = {**VIT, "weights": "random", **HEAD}
    params = frozen_params(write_npz(folder / "toy.npz"), model, ARMS, [{"name": "ine", "alpha": 0.5}], seeds=[1, 2])
    study = make_study(folder / "study", params)
    return study, tune_and_train(study)[0]


def test_every_method_learns_from_the_features(heads):
    study, plan = heads
    dry_run_networks(plan, study)
    runs = load_study(study.root).runs
    assert set(runs.arm) == {*ARMS, "plain", "ine", "deep_ensemble"}
    assert runs.accuracy.min() > 50  # of three classes


def test_ste_members_of_a_new_head_start_apart(heads):
    study, plan = heads
    members = read_run(study.run(job_of(plan, "ste_dropout").name)).array("activations")
    assert np.corrcoef(members[0].ravel(), members[1].ravel())[0, 1] < 0.9


def test_the_backbone_is_charged_once_however_many_heads_share_it(heads):
    study, plan = heads
    runs, backbone = (
        load_study(study.root).runs.set_index("run"),
        read_run(study.run(plan.jobs[0].name)).record.backbone,
    )
    head = 2 * (24 * 8 + 8 * 3)  # a class token and the mean patch, of 12 each
    assert runs.flops_inference["toy/body/plain/seed1"] == backbone.flops + head
    assert runs.flops_inference["toy/body/probe/seed1"] == backbone.flops + 2 * 24 * 3
    assert runs.flops_inference["toy/body/deep_ensemble"] == backbone.flops + 2 * head
    assert 72 * backbone.flops < runs.flops_training["toy/body/deep_ensemble"] < 2 * 72 * backbone.flops


@pytest.mark.parametrize("run", ["ste_dropout/seed1", "ine/seed2", "deep_ensemble"])
def test_an_export_has_the_backbone_once_and_gives_the_runs_accuracy(heads, tmp_path, run):
    study, _ = heads
    export_run(study, f"toy/body/{run}", tmp_path / "model")
    assert [path.name for path in tmp_path.glob("model/backbone*")] == ["backbone0.safetensors"]
    test, model = read_data(study.data("toy")).test, load_export(tmp_path / "model")
    accuracy = 100 * (model(torch.tensor(test.images)).argmax(1).numpy() == test.labels).mean()
    assert accuracy == pytest.approx(load_study(study.root).runs.set_index("run").accuracy[f"toy/body/{run}"])
    (tmp_path / "model" / "backbone0.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"backbone0\.safetensors is damaged"):
        load_export(tmp_path / "model")


def test_adding_images_computes_only_their_features(tmp_path, capsys):
    def add(numbers):
        for number in numbers:
            (folder := tmp_path / "photos" / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
            picture(number, 16).save(folder / f"image-{number**3}.png")

    add(range(150))
    params = frozen_params(tmp_path / "photos", {**VIT, "weights": "body.safetensors", "tag": "augreg_in21k", **HEAD})
    params["own_datasets"]["toy"]["size"] = 16
    study = make_study(tmp_path / "study", params)
    save_file(
        timm.create_model("vit_tiny_patch16_224", **VIT["args"]).state_dict(), study.networks / "body.safetensors"
    )
    tune_and_train(study)
    assert computed(capsys) == 150
    add(range(150, 250))
    assert len(tune_and_train(study)[1]) == 2
    assert computed(capsys) == 100


def test_jobs_share_the_work_and_a_damaged_file_gives_the_same_features_again(tmp_path, capsys):
    study = make_study(tmp_path / "study", frozen_params(write_npz(tmp_path / "toy.npz", train=400)))
    job, data = prepared(study).jobs[0], read_data(study.data("toy"))

    def features(_=None):
        return with_features(study, job, data, torch.device("cpu"))[0].train.images

    first = features()
    (damaged, *_) = study.state.glob("features/*/*")
    lost = len(load_file(damaged)["digests"])
    damaged.write_bytes(damaged.read_bytes()[:100])
    assert computed(capsys) == 448
    with ThreadPoolExecutor(2) as threads:
        for again in threads.map(features, range(2)):
            np.testing.assert_array_equal(again, first)
    assert computed(capsys) == lost
    backbone = Backbone(job.network, 3, (12, 12), study.networks)
    inputs = (torch.tensor(data.train.images[:5]) / 255 - torch.tensor(data.info.mean)) / torch.tensor(data.info.std)
    np.testing.assert_allclose(backbone(inputs.permute(0, 3, 1, 2)).flatten(1), first[:5, 0, 0], atol=1e-5)


def test_heads_are_evaluated_on_corrupted_images_through_their_backbone(tmp_path):
    params = frozen_params(write_npz(tmp_path / "toy.npz"), evaluate={"shift": True, "corruptions": 1})
    study = make_study(tmp_path / "study", params)
    write_evaluations(study, due_evaluations(study, tune_and_train(study)[0]))
    runs = load_study(study.root).runs
    assert (runs.shift_accuracy < runs.accuracy).all()


def test_cross_validation_keeps_groups_whole_and_classes_even():
    labels, groups = np.repeat([0, 1], 40), np.arange(80) // 2
    folds = folds_of(labels, groups).numpy()
    assert (folds[::2] == folds[1::2]).all()
    assert np.bincount(folds + 5 * labels).tolist() == [8] * 10


def test_fine_tuning_leaves_the_first_blocks(tmp_path):
    model = {**VIT, "weights": "body.safetensors", "tag": "augreg_in21k", "epochs": 1, "lr": 1e-4, "pad": 0}
    params = frozen_params(write_npz(tmp_path / "toy.npz"), model | {"frozen_share": 0.5}, ())
    study = make_study(tmp_path / "study", params)
    torch.manual_seed(0)
    start = timm.create_model("vit_tiny_patch16_224", **VIT["args"]).state_dict()
    save_file(start, study.networks / "body.safetensors")
    plan = prepared(study)
    train(study, plan, plan.jobs[0])
    end = load_file(weights_file(study.run(plan.jobs[0].name), "final"))
    moved = {name.split(".")[1] for name in start if name.startswith("blocks") and not start[name].equal(end[name])}
    assert (moved, start["pos_embed"].equal(end["pos_embed"])) == ({"1", "2"}, True)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"frozen": False}, "hidden: these are the layers of a head"),
        ({"jitter": 0.2}, "jitter: a frozen backbone sees each image once"),
        ({"weights": None}, "weights: a frozen backbone needs a file"),
        ({"frozen_share": 0.5}, "frozen_share: this is for fine-tuning"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(tmp_path, change, said):
    study = make_study(tmp_path / "study", frozen_params(write_npz(tmp_path / "toy.npz")))
    edit_params(study, models__body=CNN | change)
    with pytest.raises(UserError, match=f"models.body.{said}"):
        load_params(study)
