"""Losses, KL curves and schedules against values worked out elsewhere."""

import itertools

import pytest
import torch
from torch import nn

from ensemblab import ine_loss
from ensemblab.methods.transfer import L2Sp, StartingPoint
from ensemblab.training import optimizer
from ensemblab.training.metrics import kl_between_students, kl_teacher_student

HEADS = torch.tensor([[[2.0, 0, -1], [0, 1, 1]], [[1, 1, 0], [-2, 3, 0]]])
TEACHER = torch.tensor([[3.0, 0, -2], [-1, 2, 1]])
LABELS = torch.tensor([0, 2])


@pytest.mark.parametrize(
    ("objective", "reduction", "value"),
    [("none", "mean", 1.074459), ("l2", "sum", 5.074459), ("l2", "mean", 2.407792), ("kl", "mean", 0.729102)],
)
def test_objectives_match_the_reference_values(objective, reduction, value):
    loss = ine_loss(HEADS, TEACHER, LABELS, objective, noise=0, reduction=reduction)
    assert float(loss) == pytest.approx(value, abs=5e-6)


def test_kl_curves_match_the_reference_values():
    assert kl_teacher_student(TEACHER, HEADS) == pytest.approx(0.293391, abs=1e-6)
    assert kl_between_students(HEADS) == pytest.approx(0.641119, abs=1e-6)


def test_kl_between_students_is_the_mean_over_ordered_pairs():
    heads = torch.randn(4, 6, 5, generator=torch.Generator().manual_seed(0))
    pairs = itertools.permutations([torch.distributions.Categorical(logits=head) for head in heads], 2)
    expected = torch.stack([torch.distributions.kl_divergence(*pair) for pair in pairs]).mean()
    assert kl_between_students(heads) == pytest.approx(float(expected), rel=1e-5)


def test_noise_has_the_stated_deviation_and_is_fresh_for_each_head_image_and_step():
    torch.manual_seed(0)
    labels, noises = torch.zeros(5000, dtype=torch.long), []
    for _ in range(2):
        heads = torch.zeros(2, 5000, 3, requires_grad=True)
        distance = ine_loss(heads, torch.zeros(5000, 3), labels, noise=0.3) - ine_loss(heads, None, labels, "none")
        noises.append(torch.autograd.grad(distance, heads)[0] * heads.numel() / -2)
    assert torch.cat(noises).std(1).flatten().tolist() == pytest.approx([0.3] * 12, rel=0.05)
    assert (torch.corrcoef(torch.cat(noises).flatten(1)) - torch.eye(4)).abs().max() < 0.05


def test_noisy_kl_targets_that_go_negative_give_a_finite_gradient():
    torch.manual_seed(0)
    heads = torch.randn(2, 64, 100, requires_grad=True)
    loss = ine_loss(heads, torch.randn(64, 100), torch.zeros(64, dtype=torch.long), "kl", noise=0.1)
    assert loss.isfinite()
    assert torch.autograd.grad(loss, heads)[0].isfinite().all()


def test_the_loss_is_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        loss = ine_loss(HEADS.bfloat16(), TEACHER.bfloat16(), LABELS, "kl", noise=0)
    assert float(loss) == pytest.approx(0.729102, abs=5e-6)


def test_the_l2sp_gradient_is_a_times_the_drift_and_b_times_the_head():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Linear(2, 2), nn.Linear(2, 3))
    penalty = StartingPoint(model, model[3], L2Sp.Settings(sp_body=0.3, sp_head=0.7))
    for parameter in model.parameters():
        parameter.detach().add_(2)
    penalty().backward()
    for body in (model[0], model[2]):
        torch.testing.assert_close(body.weight.grad, torch.full_like(body.weight, 0.3 * 2))
    for parameter in model[3].parameters():
        torch.testing.assert_close(parameter.grad, 0.7 * parameter.detach())
    assert [model[0].bias.grad, model[1].weight.grad, model[1].bias.grad] == [None] * 3


def test_schedules_at_their_corners():
    plateau = [optimizer.plateau_decay(t, 0.1, 0.001) for t in (0, 0.5, 0.7, 0.9, 1)]
    assert plateau == pytest.approx([0.1, 0.1, 0.0505, 0.001, 0.001])
    cycle = [optimizer.triangle(u, 0.01, 0.0005) for u in (0, 0.25, 0.5, 0.75, 1, 1.5)]
    assert cycle == pytest.approx([0.01, 0.00525, 0.0005, 0.00525, 0.01, 0.0005])
    assert [optimizer.inverse_time(step, 0.01, 3e-4) for step in (0, 10_000)] == pytest.approx([0.01, 0.0025])
    assert [optimizer.step_decay(step, 9000, 0.01) for step in (0, 5999, 6000)] == pytest.approx([0.01, 0.01, 0.001])
