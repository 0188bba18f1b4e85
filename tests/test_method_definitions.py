"""Each method beyond the papers' against its definition, worked out the slow way."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from ensemblab.methods import built_in
from ensemblab.methods.batch_ensemble import EveryMember, RankOne
from ensemblab.methods.mc_dropout import Mask, Thinned
from ensemblab.models.build import build_model
from jobs import changed, job_of, trainer_of


@pytest.fixture
def start(trained, tmp_path):
    """A trainer of 5 epochs, each of 3 steps on 72 images, at the rate 0.05."""

    def start(method, recipe=(), network=(), **settings):
        study, plan = trained
        changes = {f"recipe__{key}": value for key, value in dict(recipe).items()}
        changes |= {f"network__{key}": value for key, value in dict(network).items()}
        job = changed(job_of(plan, "sgd"), precision="float32", settings=settings, **changes)
        return trainer_of(study, job, tmp_path / method, method=built_in()[method])

    return start


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def states(trainer):
    """The model's state at the start and after each step."""
    seen, own = [copy.deepcopy(trainer.method.model.state_dict())], trainer.method.between_steps
    trainer.method.between_steps = lambda *at: (own(*at), seen.append(copy.deepcopy(trainer.method.model.state_dict())))
    list(trainer.epochs())
    return seen


def batch(method):
    return next(method.bench.feeds["train"].shuffled(torch.Generator().manual_seed(0)))


def test_ema_is_the_recurrence_over_plain_trainings_weights_and_statistics(start):
    plain, ema = states(start("plain")), start("ema", decay=0.5)  # which takes over after the eighth step
    list(ema.epochs())
    for name, value in ema.method.predictor(ema.method.finish().networks).state_dict().items():
        if value.is_floating_point():
            average = plain[0][name]
            for t, state in enumerate(plain[1:], start=1):
                d = min(0.5, (1 + t) / (10 + t))
                average = d * average + (1 - d) * state[name]
            assert_close(value, average)


def test_ema_with_a_window_weighs_each_step_by_its_age_and_forgets_the_untrained_start(start):
    plain, ema = states(start("plain"))[1:], start("ema", window=0.4)
    list(ema.epochs())
    fading = torch.tensor([math.exp(-age / 6) for age in range(14, -1, -1)])  # 0.4 of 15 steps
    for name, value in ema.method.average.named_parameters():
        assert_close(value, torch.stack([state[name] for state in plain], -1) @ fading / fading.sum())


@pytest.mark.parametrize(
    ("points", "steps"), [(1, [9, 12, 15]), (5, [7, 9, 10, 12, 13, 15]), (30, [7, 8, 9, 10, 11, 12, 13, 14, 15])]
)
def test_swa_collects_within_epochs_only_to_reach_its_points(start, points, steps):
    trainer = start("swa", points=points)
    seen = states(trainer)
    for name, value in trainer.method.average.module.named_parameters():
        assert_close(value, torch.stack([seen[step][name] for step in steps]).mean(0))


def test_swag_has_its_full_rank_in_a_short_run(start):
    trainer = start("swag", {"batch_size": 8, "epochs": 5})  # it averages 3 epochs of 9 steps
    list(trainer.epochs())
    deviations = torch.stack([weights(trainer.method.predictor([name])) for name in trainer.method.deviations.values()])
    assert torch.linalg.matrix_rank(deviations.double()) == 20


def test_each_snapshot_cycle_opens_with_the_recipes_warm_up(start):
    warm, cold = (start("snapshot", {"warmup": 0.4}, members=3, warm_cycles=on).method for on in (True, False))
    assert [warm.rate(step) for step in range(15)] == pytest.approx(3 * [0.05 / 3, 0.1 / 3, 0.05, 0.0375, 0.0125])
    assert [cold.rate(step) for step in (0, 5, 10)] == pytest.approx(3 * [0.05])


@torch.no_grad()
def test_a_soups_members_differ_in_rate_and_in_augmentation(start):
    method, seen = start("soup", {"schedule": "constant"}, members=3).method, []
    assert [method.rate(step) for step in (0, 4, 5, 10)] == pytest.approx([0.025, 0.025, 0.05, 0.1])
    images, labels = torch.eye(2)[:, :, None, None].repeat(1, 2, 12, 12)[:, :3], torch.tensor([0, 1])
    method.model.register_forward_pre_hook(lambda _, inputs: seen.append(float(inputs[0][0, 1, 0, 0])))
    for step in (4, 10, 5):
        method.steps_done.fill_(step)
        loss, logits = method.loss(images, labels)
    assert seen[:2] == [0, 0]
    other = seen[2]
    assert 0 < other < 0.25
    assert_close(loss, F.cross_entropy(logits, torch.tensor([[1 - other, other, 0], [other, 1 - other, 0]])))


@pytest.mark.parametrize(("settings", "mean", "deviation"), [({}, 1, 0.5), ({"spread": 0.25}, 0.5, 0.75**0.5)])
def test_batch_ensemble_starts_around_one_unless_signs_are_asked_for(start, settings, mean, deviation):
    model = start("batch_ensemble", members=32, **settings).method.model
    drawn = torch.cat([layer.r_start.flatten() for layer in model.modules() if isinstance(layer, RankOne)])
    assert (float(drawn.mean()), float(drawn.std())) == pytest.approx((mean, deviation), abs=0.07)


@pytest.mark.parametrize("name", ["mimo", "packed"])
def test_each_member_gets_the_whole_gradient_of_its_loss(start, name):
    def gradient(**settings):
        method = start(name, members=3, **settings).method
        loss = method.loss(*batch(method))[0]
        return loss, torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(method.model.parameters()))])

    (loss, whole), (mean, third) = gradient(), gradient(reduction="mean")
    assert_close((loss, whole), (mean, 3 * third))


def test_snapshots_are_one_runs_weights_at_the_ends_of_its_cosine_cycles(start):
    trainer = start("snapshot", members=3)
    seen, method = states(trainer), trainer.method
    cycle = [0.05 / 2 * (math.cos(math.pi * t / 5) + 1) for t in range(5)]
    assert [method.rate(step) for step in range(15)] == pytest.approx(3 * cycle)
    for member, step in zip(method.predictor(method.finish().networks), (5, 10, 15), strict=True):
        assert_close(member.state_dict(), seen[step], rtol=0, atol=0)
    assert ["ensemble_accuracy" in row for row in trainer.history] == [False, True, False, True, True]


@pytest.mark.parametrize("recipe", [{}, {"optimizer": "adamw", "lr": 0.003, "warmup": 0.3}])
@pytest.mark.parametrize("name", ["soup", "split_ensemble"])
def test_a_later_member_is_a_plain_run_of_its_own_on_the_next_batches(start, name, recipe):
    alike = {"variety": 0.0} if name == "soup" else {}
    whole, alone = start(name, recipe | {"epochs": 4}, members=2, **alike), start("plain", recipe | {"epochs": 2})
    first = weights(alone.method.model)
    if name == "split_ensemble":
        alone.method.model.load_state_dict(alone.method.bench.another_network(1).state_dict())
        assert np.corrcoef(first[:108], weights(alone.method.model)[:108])[0, 1] < 0.3
    list(whole.epochs())
    for epoch in (3, 4):
        alone.train_epoch(epoch)
    assert_close(whole.method.predictor(["member2"]).state_dict(), alone.method.model.state_dict(), rtol=0, atol=0)


def test_a_budget_with_fewer_steps_than_members_has_a_member_a_step_and_says_so(start, capsys):
    trainer = start("snapshot", {"epochs": 1})
    list(trainer.epochs())
    assert len(trainer.method.finish().arrays["test_members"]) == 3
    assert "has 3 steps, and so as many members, not 4" in capsys.readouterr().err


def test_a_uniform_soup_has_the_mean_weights_and_statistics_of_its_own(start):
    trainer = start("soup", {"batch_size": 72, "pad": 0, "flip": False}, members=3)
    list(trainer.epochs())
    method = trainer.method
    mean = torch.stack([weights(member) for member in method.predictor(method.members)]).mean(0)
    soup = method.predictor(method.finish().networks)
    assert_close(weights(soup), mean)
    assert_close(soup.features[2].running_mean, soup.features[:2](batch(method)[0]).mean((0, 2, 3)))


def test_a_greedy_soup_goes_from_the_best_and_keeps_what_does_no_harm(start, monkeypatch):
    method = start("soup", greedy=True).method
    reached = {"a": 60, "b": 80, "c": 70, "d": 50, "bc": 79, "ba": 80, "bad": 85}
    for name, stand_in in {"predictor": "".join, "mix": "".join, "_accuracy": reached.get}.items():
        monkeypatch.setattr(method, name, stand_in)
    assert method.ingredients(list("abcd")) == list("bad")


@pytest.mark.parametrize("rank", [2, 20])
def test_swags_draws_have_the_mean_and_covariance_of_its_definition(start, rank):
    trainer, swa = start("swag", start=2, rank=rank, points=1), start("swa", start=2)
    iterates = np.array([weights(swa.method.model)[::97].double() for _ in swa.epochs()])[1:]
    list(trainer.epochs())
    trainer.method.settings = trainer.method.settings.model_copy(update={"samples": 4000})
    draws = np.array([draw[::97].double() for draw in trainer.method.draws()])
    d = np.array([w - iterates[: k + 1].mean(0) for k, w in enumerate(iterates)])[-rank:]
    covariance = 0.5 * (np.diag(iterates.var(0)) + d.T @ d / (len(d) - 1))
    sd = np.sqrt(np.diag(covariance)) + 1e-4  # below that, float32's squares are rounding
    assert np.abs((draws.mean(0) - iterates.mean(0)) / sd).max() < 0.08  # five standard errors
    assert np.abs((np.cov(draws.T) - covariance) / np.outer(sd, sd)).max() < 0.1


def test_each_swag_sample_has_its_own_batchnorm_statistics(start):
    trainer = start("swag", {"batch_size": 72, "pad": 0, "flip": False}, samples=2)
    list(trainer.epochs())
    for sample in trainer.method.predictor(trainer.method.finish().networks):
        maps = sample.features[:2](batch(trainer.method)[0])
        assert_close(sample.features[2].running_mean, maps.mean((0, 2, 3)))


@torch.no_grad()
def test_mc_dropout_is_added_before_the_classifier_and_leaves_batchnorm_fixed(start):
    method = start("mc_dropout", dropout=0.25).method
    images, predictor = batch(method)[0], method.predictor(method.finish().networks)
    masks = torch.cat([mask.mask_16 for mask in predictor.modules() if isinstance(mask, Mask)])
    features, head = method.model.eval().features(images), method.model.classifier[1]
    assert_close(predictor(images), torch.stack([head(features * mask) for mask in masks]))
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float((masks == 0).float().mean()) == pytest.approx(0.25, abs=0.07)
    assert len(masks.unique(dim=0)) > 25


@torch.no_grad()
def test_dropout_in_the_body_stays_on_too():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 6, 1), nn.Dropout2d(0.3), nn.Flatten(), nn.Linear(24, 3))
    images = torch.randn(2, 1, 2, 2)
    passes, usual = Thinned(network, 200, 1).eval()(images), torch.stack([network(images) for _ in range(2000)])
    assert_close(passes.std(0), usual.std(0), rtol=0.2, atol=0)
    assert_close(passes.mean(0), network.eval()(images), rtol=0, atol=float(usual.std(0).max()) / 4)


@pytest.mark.parametrize("repeat", [False, True])
@torch.no_grad()
def test_batch_ensemble_is_m_networks_with_explicit_weights(start, repeat):
    network = {"arch": "small-lenet", "args": {}}
    method, plain = start("batch_ensemble", (), network, members=3, repeat=repeat).method, start("plain", (), network)
    layers = {name: layer for name, layer in method.model.named_modules() if isinstance(layer, RankOne)}
    for parameter in method.model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    (images, labels), explicit, slow = batch(method), plain.method.model, []
    for i in range(3):
        for name, layer in layers.items():
            outer, shared = torch.outer((layer.s_start + layer.s)[i], (layer.r_start + layer.r)[i]), layer.layer.weight
            own = {"weight": torch.einsum("oi...,oi->oi...", shared, outer), "bias": layer.bias[i]}
            explicit.get_submodule(name).load_state_dict(own)
        slow.append(explicit(images))
    assert_close(EveryMember(method.model, 3)(images), torch.stack(slow), rtol=1e-4, atol=1e-4)
    losses = [F.cross_entropy(slow[i][n], labels[n]) for n in range(32) for i in range(3) if repeat or n % 3 == i]
    assert_close(method.loss(images, labels)[0], torch.stack(losses).mean())


@pytest.mark.parametrize(("name", "within"), [("mimo", 1e-5), ("batch_ensemble", 0.3)])
@torch.no_grad()
def test_trained_weights_start_with_the_features_that_they_had(trained, name, within):
    network, images = build_model("small-cnn", 3).eval(), torch.randn(4, 3, 12, 12)
    job = changed(job_of(trained[1], "sgd"), network__weights="some.safetensors")
    logits = built_in()[name].surgery(job, 3)(copy.deepcopy(network)).eval()(images)
    before = network(images)
    assert ((logits[0] if name == "mimo" else logits) - before).norm() < within * before.norm()


@pytest.mark.parametrize("rho", [0.0, 0.5, 1.0])
@torch.no_grad()
def test_each_mimo_head_is_judged_on_the_image_in_its_own_slot(start, rho):
    method, seen = start("mimo", rho=rho).method, []
    images, labels = torch.randn(200, 3, 12, 12), torch.arange(200) % 3
    images[:, 0, 0, 0] = torch.arange(200)
    method.model.network.register_forward_hook(lambda _, inputs, logits: seen.extend([inputs[0], logits]))
    loss, slots = method.loss(images, labels)[0], seen[0][:, ::3, 0, 0].long().T
    losses = [F.cross_entropy(seen[1][:, 3 * m : 3 * m + 3], labels[slot]) for m, slot in enumerate(slots)]
    assert_close(loss, sum(losses) / 3)
    assert float((slots == slots[0]).all(0).float().mean()) == pytest.approx(rho, abs=0.12)


def test_mimos_repetitions_count_against_the_budget(start):
    trainer = start("mimo", repetitions=4)
    trainer.train_epoch(1)
    assert trainer.step.draws[0].unique(return_counts=True)[1].tolist() == [4] * 18


@pytest.mark.parametrize(
    ("arch", "args"),
    [
        ("small-cnn", {"width": 5}),
        ("lenet5", {}),
        ("preresnet164", {"depth": 11}),
        ("wrn28x10", {"depth": 10, "width": 1}),
    ],
)
def test_no_parameter_of_a_packed_ensemble_reaches_two_members(start, arch, args):
    method = start("packed", (), {"arch": arch, "args": args}, members=3).method
    (images, labels), parameters = batch(method), list(method.model.parameters())
    members = method.model(images)
    losses = [F.cross_entropy(logits, labels) for logits in members]
    for reached in zip(*(torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses), strict=True):
        owners = torch.stack([(gradient != 0).reshape(3, -1).any(1) for gradient in reached])
        assert not (owners & ~torch.eye(3, dtype=torch.bool)).any()
    assert_close(method.loss(images, labels)[0], sum(losses) / 3)
    assert len(members[:, 0, 0].unique()) == 3
