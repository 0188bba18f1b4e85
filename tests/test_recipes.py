"""Each piece of a recipe against torch, torchvision or timm, and all of them through every method's replayed step."""

import copy
import itertools

import numpy as np
import pytest
import torch
from scipy.stats import beta, ks_2samp, kstest
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import param_groups_weight_decay
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as TF

from ensemblab import Method
from ensemblab.config.catalog import METHODS
from ensemblab.config.settings import Recipe
from ensemblab.data.feed import Feed
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.data.store import Split
from ensemblab.data.transforms import ONE, Augmentation, Transform, draw_boxes, draw_mixtures
from ensemblab.models.surgery import Body
from ensemblab.training.checkpoint import Checkpoints
from ensemblab.training.optimizer import Optimizer, scheduled
from jobs import changed, job_of, trainer_of
from tape import Tapes

EVERYTHING = {
    "optimizer": "adamw",
    "lr": 3e-3,
    "schedule": "cosine",
    "warmup": 0.2,
    "body_lr": 0.5,
    "decay_all": False,
    "clip_norm": 0.5,
    "label_smoothing": 0.1,
    "balanced": True,
    "min_area": 0.5,
    "vertical_flip": True,
    "jitter": 0.3,
    "mixup": 0.4,
    "cutmix": 1.0,
    "epochs": 2,
}
PAPERS = [method.id for method in METHODS.values() if method.stage and method.compared]


def trainer(trained, folder, method, kind=None, graphs=None, **recipe):
    study, plan = trained
    job = changed(job_of(plan, method), precision="float32", **{f"recipe__{k}": v for k, v in recipe.items()})
    return trainer_of(study, job, folder, method=kind, graphs=graphs)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
@pytest.mark.parametrize("body_lr", [1.0, 0.1, 0.0])
def test_updates_equal_torchs_with_timms_groups_and_clipping(name, body_lr):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(5, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))
    theirs = copy.deepcopy(ours)
    recipe = Recipe(optimizer=name, momentum=0.8, weight_decay=0.3, decay_all=False, clip_norm=0.5, body_lr=body_lr)
    optimizer = Optimizer(ours, recipe, ours[:3].parameters())
    theirs[:3].requires_grad_(body_lr > 0)
    parts = [(theirs[:3], body_lr), (theirs[3:], 1)]
    groups = [group | {"lr": 0.05 * share} for part, share in parts for group in param_groups_weight_decay(part, 0.3)]
    reference = (
        torch.optim.SGD(groups, momentum=0.8) if name == "sgd" else torch.optim.AdamW(groups, betas=(0.8, 0.999))
    )
    for inputs in torch.randn(6, 8, 5):
        for model in (ours, theirs):
            model(inputs).square().sum().backward()
        optimizer.update(torch.tensor(0.05))
        assert nn.utils.clip_grad_norm_(theirs.parameters(), 0.5) > 0.5
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("shape", ["cosine", "step", "constant"])
def test_schedules_equal_torchs(shape):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    after = {
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, 54),
        "step": lambda: lr_scheduler.MultiStepLR(optimizer, [34]),
        "constant": lambda: lr_scheduler.ConstantLR(optimizer, 1),
    }[shape]()
    schedule = lr_scheduler.SequentialLR(optimizer, [lr_scheduler.LinearLR(optimizer, 1 / 7, 1, 6), after], [6])
    for step in range(60):
        assert scheduled(shape, step, 60, 0.3, warmup=0.1) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize("method", [name for name in PAPERS if name != "fge"])
def test_a_method_takes_the_recipes_schedule_and_criterion(trained, tmp_path, method):
    recipe = {"schedule": "cosine", "warmup": 0.25, "lr": 0.4}
    smooth, sharp = (trainer(trained, tmp_path, method, label_smoothing=s, **recipe).method for s in (0.2, 0.0))
    steps, final = getattr(smooth, "steps_before", smooth.steps), getattr(smooth, "swa_lr", 0)
    warm = steps // 4
    falling = final + (0.4 - final) * (1 + np.cos(np.linspace(0, np.pi, steps - warm, endpoint=False))) / 2
    assert [smooth.rate(step) for step in range(steps)] == pytest.approx(
        [*np.linspace(0, 0.4, warm + 2)[1:-1], *falling]
    )
    images, labels = next(smooth.bench.feeds["train"].shuffled(torch.Generator()))
    (loss, logits), (plain, _) = (torch.manual_seed(0) and each.loss(images, labels) for each in (smooth, sharp))
    expected = LabelSmoothingCrossEntropy(0.2)(logits, labels) - F.cross_entropy(logits, labels)
    assert (loss - plain).item() == pytest.approx(expected.item(), abs=2e-6)
    assert abs(expected) > 2e-5


@pytest.mark.parametrize("method", ["l2", "ine"])
def test_a_frozen_body_keeps_its_weights_while_the_classifier_learns(trained, tmp_path, method):
    training = trainer(trained, tmp_path, method, body_lr=0.0)
    before = {name: value.clone() for name, value in training.method.model.named_parameters()}
    next(training.epochs())
    moved = {name for name, value in training.method.model.named_parameters() if not value.equal(before[name])}
    assert moved == {name for name in before if "classifier" in name} != set()


def augmented(shape, crop=None, **recipe):
    """The pictures in [0, 1], their labels, the epoch's draws, and what the feed makes of them."""
    images, labels = np.random.default_rng(0).integers(256, size=(12, *shape), dtype=np.uint8), np.arange(12) % 5
    transform = Transform(Preprocessing(shape=shape, crop=crop, mean=[0] * shape[2], std=[1] * shape[2]), flip=True)
    feed = Feed(
        Split(images, labels), transform, 12, torch.device("cpu"), 10**9, Augmentation(Recipe(**recipe), transform, 5)
    )
    draws = feed.draw(torch.Generator().manual_seed(1))
    return feed.images[draws[0]].permute(0, 3, 1, 2) / 255, feed.labels[draws[0]], draws, feed.batch(draws)


@pytest.mark.parametrize(("shape", "crop"), [((20, 20, 3), 9), ((12, 17, 3), None), ((14, 14, 1), 12)])
def test_resized_crops_flips_and_jitter_equal_torchvisions(shape, crop):
    pictures, _, draws, (actual, _) = augmented(shape, crop, min_area=0.1, vertical_flip=True, jitter=0.6)
    assert set(draws[3].tolist()) == set(draws[8].tolist()) == {0, 1}
    assert 0.4 <= draws[9:].min() / ONE < 0.6 < 1.4 < draws[9:].max() / ONE <= 1.6
    for picture, image, column in zip(pictures, actual, draws.T.tolist(), strict=True):
        picture = TF.resized_crop(picture, *column[4:8], [crop, crop] if crop else shape[:2])
        picture = TF.horizontal_flip(picture) if column[3] else picture
        picture = TF.vertical_flip(picture) if column[8] else picture
        for adjust, factor in zip(
            (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation), column[9:], strict=True
        ):
            picture = adjust(picture, factor / ONE)
        torch.testing.assert_close(image, picture, atol=2e-5, rtol=0)


@pytest.mark.parametrize("min_area", [0.08, 0.97])
def test_boxes_are_drawn_as_torchvision_draws_them(min_area):
    torch.manual_seed(0)
    crop, picture = v2.RandomResizedCrop(8, scale=(min_area, 1)), [torch.zeros(1, 40, 40)]
    theirs = [crop.make_params(picture) for _ in range(1500)]
    ours = draw_boxes(np.random.default_rng(0), 1500, (40, 40), min_area)
    for row, name in zip(ours, ("top", "left", "height", "width"), strict=True):
        assert ks_2samp(row, [box[name] for box in theirs]).pvalue > 0.01


def test_mixed_images_and_labels_equal_torchvisions():
    pictures, labels, draws, (images, soft) = augmented((10, 14, 3), mixup=0.8, cutmix=1.0)
    pictures = pictures.flip(-1).where(draws[3].bool()[:, None, None, None], pictures)
    assert 2 < (draws[4] == ONE).sum() < 10
    for index, (kept, top, left, bottom, right) in enumerate(draws[4:].T.tolist()):
        box = {"box": (left, top, right, bottom), "lam_adjusted": 1 - (bottom - top) * (right - left) / 140}
        kind, params = (v2.CutMix, box) if kept == ONE else (v2.MixUp, {"lam": kept / ONE})
        mixer, params = kind(num_classes=5), params | {"labels": labels, "batch_size": 12}
        torch.testing.assert_close(images[index], mixer.transform(pictures, params)[index])
        torch.testing.assert_close(soft[index], mixer.transform(labels, params)[index])


def test_mixtures_are_drawn_as_torchvision_draws_them():
    torch.manual_seed(0)
    random, cutmix = np.random.default_rng(0), v2.CutMix(alpha=0.7)
    kept, top, _, bottom, _ = draw_mixtures(random, 1500, (20, 30), 0.4, 0)
    assert kstest(kept / ONE, beta(0.4, 0.4).cdf).pvalue > 0.01
    assert (top == bottom).all()
    kept, top, left, bottom, right = draw_mixtures(random, 1500, (20, 30), 0, 0.7)
    theirs = [cutmix.make_params([torch.zeros(2, 1, 20, 30)])["lam_adjusted"] for _ in range(1500)]
    assert ks_2samp(1 - (bottom - top) * (right - left) / 600, theirs).pvalue > 0.01
    assert (kept == ONE).all()


def test_balanced_epochs_are_those_of_torchs_weighted_sampler():
    labels = np.repeat([0, 1, 3], [900, 90, 10])
    transform = Transform(Preprocessing(shape=(8, 8, 1), mean=[0], std=[1]))
    feed = Feed(
        Split(np.zeros((1000, 8, 8, 1), np.uint8), labels), transform, 50, torch.device("cpu"), 0, balanced=True
    )
    order, weights = feed.draw(torch.Generator().manual_seed(0))[0], 1 / np.bincount(labels)[labels]
    assert order.tolist() == list(torch.utils.data.WeightedRandomSampler(weights, 1000, True, torch.manual_seed(0)))
    assert np.bincount(labels[order]) == pytest.approx([333, 333, 0, 333], abs=45)


class Manual(Method):
    capturable = True

    def loss(self, images, labels):
        logits = self.model(images).float()
        return F.cross_entropy(logits, labels, label_smoothing=0.1), logits


@pytest.mark.parametrize(("method", "kind"), [*((name, None) for name in PAPERS), ("sgd", Manual)])
def test_with_every_piece_a_replayed_and_resumed_method_gives_the_eager_bits(trained, tmp_path, capsys, method, kind):
    eager, first, second = (trainer(trained, tmp_path, method, kind, g, **EVERYTHING) for g in (None, Tapes(), Tapes()))
    list(itertools.chain(eager.epochs(), itertools.islice(first.epochs(), 1)))
    Checkpoints(tmp_path, first).save()
    assert Checkpoints(tmp_path, second).restore()
    list(second.epochs())
    assert [row | {"seconds": 0} for row in second.history] == [row | {"seconds": 0} for row in eager.history]
    torch.testing.assert_close(second.method.state.state_dict(), eager.method.state.state_dict(), atol=0, rtol=0)
    assert "eagerly" not in capsys.readouterr().out


def test_a_classifiers_bias_is_no_part_of_the_body_though_it_looks_like_one():
    network = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 4))
    torch.nn.init.zeros_(network[2].bias)
    assert set(Body(network).within(network)) == {*network[0].parameters(), *network[1].parameters()}
