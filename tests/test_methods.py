"""What every method beyond the papers' owes the pipeline, from scratch and on a pretrained ResNet."""

import itertools

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from ensemblab.config.settings import Range, Recipe
from ensemblab.data.store import read_data
from ensemblab.errors import UserError
from ensemblab.export.predictor import Description, Part, Predictor
from ensemblab.methods import built_in
from ensemblab.models.members import pool
from ensemblab.plan.dry_run import dry_run_networks
from ensemblab.plan.load import load_params
from ensemblab.plan.planner import make_plan
from ensemblab.runs.folder import read_run, weights_file
from ensemblab.tracking.store import open_store
from ensemblab.tracking.sync import sync
from ensemblab.training import optimizer
from ensemblab.training.checkpoint import Checkpoints
from ensemblab.training.device import Runtime, set_up
from jobs import changed, prepared, train, train_all, trainer_of
from mirrored import with_store
from studies import make_study, tiny_params, write_npz
from tape import Kernels, Tapes

ARMS = {  # settings, and the members that predict
    "ema": ({}, 0),
    "snapshot": ({"members": 2}, 2),
    "swag": ({"samples": 3, "start": 1}, 3),
    "mc_dropout": ({"passes": 5}, 5),
    "batch_ensemble": ({}, 4),
    "mimo": ({"rho": 0.3, "repetitions": 2}, 3),
    "packed": ({}, 4),
    "soup": ({"members": 2, "greedy": True}, 0),
    "split_ensemble": ({"members": 4}, 4),
}
PAIRS = [pair for pair in itertools.product(["cnn", "resnet"], ARMS) if pair != ("resnet", "packed")]
RESNET = {"arch": "timm/test_resnet", "args": {"channels": [8, 8, 8, 8], "stem_width": 8}}


def comparing(folder, model, arms, students=(), **changes):
    params = tiny_params(write_npz(folder / "toy.npz"), ine={"datasets": [], "models": []}, **changes)
    params["models"] = {"net": {"arch": "small-cnn", "epochs": 3, "lr": 0.02, "batch_size": 32, "pad": 1} | model}
    params["compare"] = {"datasets": ["toy"], "models": ["net"], "arms": arms, "students": list(students)}
    study = make_study(folder / "study", params)
    study.networks.mkdir(exist_ok=True)
    save_file(timm.create_model("test_resnet", **RESNET["args"]).state_dict(), study.networks / "body.safetensors")
    return study


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    frozen = {"weights": "body.safetensors", "body_lr": 0.0, "epochs": 2}
    models = {"cnn": {"arch": "small-cnn", "args": {"width": 4}}, "resnet": RESNET | frozen}
    found = {}
    for name, model in models.items():
        arms = {arm: ARMS[arm][0] for network, arm in PAIRS if network == name}
        study = comparing(tmp_path_factory.mktemp(name), model, arms, precision="float32")
        plan = prepared(study)
        dry_run_networks(plan, study)
        for job in plan.jobs:
            train(study, plan, job)
            found[name, job.arm] = study, job, read_run(study.run(job.name))
    return found


def rebuilt(study, job, run):
    files = {name: f"weights/{name}.safetensors" for name in run.outcome.networks}
    described = {"run": job.name, "network": job.network, "folded_heads": [], "weights": []}
    described |= {"classes": run.record.classes, "preprocessing": run.record.preprocessing}
    return Predictor(Description(**described, parts=[Part(job=job, files=files)]), run.folder, study.root)


@pytest.mark.parametrize("method", built_in().values())
def test_a_search_has_at_most_two_settings_and_only_values_that_they_take(method):
    assert len(method.search) <= 2
    for name, space in method.search.items():
        for value in (space.low, space.high) if isinstance(space, Range) else space:
            schema = Recipe if name in Recipe.model_fields else method.Settings
            assert getattr(schema.model_validate({name: value}), name) == value


@pytest.mark.parametrize(("model", "arm"), PAIRS)
@torch.no_grad()
def test_a_rebuilt_predictor_gives_the_runs_logits_in_any_batch(jobs, model, arm):
    study, job, run = jobs[model, arm]
    predictor, images = rebuilt(study, job, run), torch.tensor(read_data(study.data("toy")).test.images)
    for rows in ([7], [9, 2, 30, 7, 1]):
        logits = predictor.parts(images[rows])[0]
        assert logits.shape == (*filter(None, ARMS[arm][1:]), len(rows), 3)
        np.testing.assert_allclose(pool(logits), run.array("test_logits")[rows], atol=1e-4)
    assert run.outcome.steps == jobs[model, "plain"][2].outcome.steps
    assert set(run.outcome.weights) == set(run.outcome.networks)


@pytest.mark.parametrize("arm", ["mc_dropout", "batch_ensemble", "mimo", "packed"])
def test_a_new_kind_of_predictor_is_traced_for_any_batch(jobs, arm):
    study, job, run = jobs["cnn", arm]
    images, batch = torch.tensor(read_data(study.data("toy")).test.images), {0: torch.export.Dim("batch")}
    predictor = rebuilt(study, job, run).requires_grad_(False)
    program = torch.export.export(predictor, (images[:2],), dynamic_shapes=(batch,)).module()
    for size in (1, 7):
        np.testing.assert_allclose(program(images[:size]), run.array("test_logits")[:size], atol=1e-4)


RICH = {"optimizer": "adamw", "lr": 0.003, "schedule": "cosine", "warmup": 0.2, "clip_norm": 1.0, "decay_all": False}
RICH |= {"mixup": 0.4, "cutmix": 1.0, "label_smoothing": 0.1, "min_area": 0.5, "jitter": 0.2, "balanced": True}


@pytest.mark.parametrize("arm", ARMS)
def test_under_a_rich_recipe_a_replayed_and_resumed_job_gives_the_eager_bits(jobs, tmp_path, capsys, arm):
    def outcome(trainer):
        list(trainer.epochs())
        logits = trainer.method.finish().arrays["test_logits"].tolist()
        return [row | {"seconds": 0} for row in trainer.history], logits

    study, job, _ = jobs["cnn", arm]
    job = changed(job, **{f"recipe__{key}": value for key, value in RICH.items()})
    eager = outcome(trainer_of(study, job, tmp_path / "eager"))
    first, second = (trainer_of(study, job, tmp_path, graphs=Tapes()) for _ in range(2))
    list(itertools.islice(first.epochs(), 2))
    Checkpoints(tmp_path, first).save()
    assert Checkpoints(tmp_path, second).restore()
    assert outcome(second) == eager
    assert "eagerly" not in capsys.readouterr().out


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("arm", ARMS)
def test_under_a_rich_recipe_a_cuda_graph_gives_the_eager_bits(jobs, tmp_path, monkeypatch, arm):
    study, job, _ = jobs["cnn", arm]
    job, logits = changed(job, **{f"recipe__{key}": value for key, value in RICH.items()}), []
    monkeypatch.setenv("ENSEMBLAB_DEVICE", "cuda")
    try:
        for capture in "10":
            monkeypatch.setenv("ENSEMBLAB_CAPTURE", capture)
            trainer = trainer_of(study, job, tmp_path / capture, set_up("auto", deterministic=True))
            list(trainer.epochs())
            assert (trainer.executor.capture is not None) == (capture == "1")
            logits.append(trainer.method.finish().arrays["test_logits"].tolist())
    finally:
        torch.use_deterministic_algorithms(False)
    assert logits[0] == logits[1]


@pytest.mark.parametrize("arm", ARMS)
def test_a_step_makes_no_tensor_off_its_device(jobs, tmp_path, monkeypatch, arm):
    monkeypatch.setattr(optimizer, "adamw", lambda *_, **__: None)  # the meta device has no fused kernel
    study, job, _ = jobs["cnn", arm]
    recipe = RICH | {"balanced": False, "min_area": 1.0}  # nor has it labels to count, or autocast
    job = changed(job, **{f"recipe__{key}": value for key, value in recipe.items()})
    trainer = trainer_of(study, job, tmp_path, Runtime(torch.device("meta"), "float32"))
    with Kernels(torch.device("meta")) as kernels:
        trainer.step(32)
    assert kernels.faults == []


@pytest.mark.parametrize("arm", [arm for arm in ARMS if arm != "packed"])
def test_a_frozen_body_keeps_its_trained_weights_in_every_member(jobs, arm):
    study, _, run = jobs["resnet", arm]
    body = load_file(study.networks / "body.safetensors")
    for name in run.outcome.networks:
        saved = load_file(weights_file(run.folder, name))
        saved = {key.removeprefix("network.").replace(".layer.", "."): value for key, value in saved.items()}
        for key in (key for key in body if key.startswith("layer") and key.endswith(("weight", "bias"))):
            assert torch.equal(saved[key], body[key]), key


def test_mlflow_has_each_methods_curves(jobs):
    study = with_store(jobs["cnn", "plain"][0])
    sync(study, store := open_store(study))
    own = dict.fromkeys(["ema", "swag", "soup"], "average_accuracy")
    own |= dict.fromkeys(["snapshot", "split_ensemble", "mc_dropout"], "ensemble_accuracy")
    for arm in ARMS:
        run = jobs["cnn", arm][2]
        for key in ("train_loss", "heldout_nll", own.get(arm, "heldout_accuracy")):
            curve = store.client.get_metric_history(store.runs().get(run.record.uid).info.run_id, key)
            assert curve, (arm, key)
            assert {p.step: p.value for p in curve} == {row["epoch"]: row[key] for row in run.history() if key in row}


def test_parameters_and_flops_are_those_counted_by_hand(jobs):
    """The network has convolutions of 3, 4, 8, 16 and 16 channels, on 144, 36, 9 and 9 pixels, and 3 classes."""

    def network(*widths, heads=1):
        products = [9 * a * b for a, b in itertools.pairwise(widths)] + [widths[-1] * 3 * heads]
        return np.array(
            [sum(products) + 2 * sum(widths[1:]) + 3 * heads, 2 * np.dot(products, [144, 144 // 4, 9, 9, 1])]
        )

    one = network(3, 4, 8, 16, 16)
    vectors = (3 + 4) + (4 + 8) + (8 + 16) + (16 + 16) + (16 + 3)
    expected = {
        "ema": one,
        "soup": one,
        "snapshot": 2 * one,
        "swag": 3 * one,
        "split_ensemble": 4 * one,
        "mc_dropout": (one[0], one[1] + 4 * 2 * 16 * 3),
        "batch_ensemble": (one[0] + 4 * vectors + 3 * 3, 4 * one[1]),
        "mimo": network(9, 4, 8, 16, 16, heads=3),
        "packed": 4 * network(3, 2, 4, 8, 8),
    }
    for arm, counts in expected.items():
        outcome = jobs["cnn", arm][2].outcome
        assert (arm, outcome.parameters_inference, outcome.flops_inference) == (arm, *counts)
    batchnorm_passes = {"ema": 0, "snapshot": 0, "split_ensemble": 0, "mc_dropout": 0, "swag": 3, "soup": 3}
    for arm, passes in batchnorm_passes.items():
        more = jobs["cnn", arm][2].outcome.flops_training - jobs["cnn", "plain"][2].outcome.flops_training
        assert (arm, more) == (arm, passes * 72 * one[1])


WINDOWS = """
from torch import nn

def net(classes):
    rows = [nn.Flatten(0, 1), nn.Flatten(), nn.Linear(144, 4), nn.Unflatten(0, (-1, 3)), nn.Flatten()]
    return nn.Sequential(*rows, nn.Linear(12, classes))
"""


def test_each_can_continue_from_a_teacher_within_its_budget(tmp_path):
    students = [{"name": arm, "alpha": 0.6} | ARMS[arm][0] for arm in ARMS if arm != "packed"]
    study = comparing(tmp_path, {"args": {"width": 4}}, {}, students)
    for job in (job for job in train_all(study).jobs if job.teacher):
        outcome = read_run(study.run(job.name)).outcome
        assert (job.arm, outcome.steps, list(job.epochs)) == (job.arm, 3, [3])


@pytest.mark.parametrize(
    ("model", "arms", "students", "message"),
    [
        (RESNET, {"packed": {}}, [], "compare.arms.packed: only a built-in network can be packed"),
        ({"weights": "body.safetensors"}, {"packed": {}}, [], "cannot start from trained weights"),
        ({"body_lr": 0.5}, {"packed": {}}, [], "compare.arms.packed.body_lr: must be 1"),
        ({}, {}, [{"name": "packed"}], "cannot start from trained weights"),
        ({}, {}, [{"name": "ine", "teacher": "mimo"}], "teacher: mimo does not end as one plain network"),
        ({}, {"batch_ensemble": {"members": 33}}, [], "members: a batch of 32 cannot be divided among 33"),
        ({}, {"mimo": {"repetitions": 32}}, [], "repetitions: 32 leave a batch of 32 a single image"),
        ({}, {"snapshot": {"members": 1}}, [], "compare.arms.snapshot.members"),
        ({"arch": "windows:net"}, {"batch_ensemble": {}}, [], "BatchEnsemble does not fit windows:net.*rows"),
        ({"arch": "windows:net"}, {"mimo": {}}, [], "Mimo does not fit windows:net"),
    ],
)
def test_a_pairing_that_cannot_work_is_refused_before_training(tmp_path, model, arms, students, message):
    study = comparing(tmp_path, model, arms, students)
    (study.networks / "windows.py").write_text(WINDOWS)
    with pytest.raises(UserError, match=message):
        dry_run_networks(make_plan(load_params(study), study), study)
