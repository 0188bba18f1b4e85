"""Whether torch's bf16 kernels go wrong depends on the CPU, so most of these tests plant a fault of their own."""

import copy
import platform
import subprocess
import sys

import pytest
import torch
from torch import nn

from ensemblab.training import convolutions
from ensemblab.training.checkpoint import Checkpoints
from ensemblab.training.convolutions import wrong_in_bf16
from jobs import changed, job_of, prepared, train, trainer_of
from studies import edit_params

IMAGES = torch.zeros(2, 3, 8, 8)


@pytest.fixture
def plant(monkeypatch):
    """Call it with what a bf16 convolution should compute, given the real one and its arguments."""
    real = torch.convolution

    def install(fault):
        def convolution(maps, *rest):
            return fault(real, maps, *rest) if maps.dtype == torch.bfloat16 else real(maps, *rest)

        monkeypatch.setattr(torch, "convolution", convolution)
        convolutions._agrees.cache_clear()

    yield install
    convolutions._agrees.cache_clear()


def two_layers():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 5, stride=2, padding=2))


def doubled_gradient(tensor):
    return 2 * tensor - tensor.detach()


FAULTS = {
    "output": lambda real, maps, *rest: real(maps, *rest) + 3,
    "nan": lambda real, maps, *rest: real(maps, *rest) * torch.nan,
    "maps' gradient": lambda real, maps, *rest: real(doubled_gradient(maps), *rest),
    "weight's gradient": lambda real, maps, weight, *rest: real(maps, doubled_gradient(weight), *rest),
    "unwritten memory": lambda real, maps, *rest: real(maps, *rest) + (torch.empty(1 << 24).min() > 1e38) * 3,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_wrong_convolution_is_named_at_the_batch_size_where_it_is_wrong(plant, fault):
    if fault == "unwritten memory" and platform.libc_ver()[0] != "glibc":
        pytest.skip("needs glibc")
    plant(lambda real, maps, *rest: FAULTS[fault](real, maps, *rest) if maps.shape[:2] == (6, 8) else real(maps, *rest))
    assert str(wrong_in_bf16(two_layers(), IMAGES, 6)) == "a 5x5 convolution with stride 2x2 on maps of 8x8"
    assert wrong_in_bf16(two_layers(), IMAGES, 4) is None


def test_the_check_leaves_the_network_and_the_random_state_alone():
    network = nn.utils.spectral_norm(nn.Conv2d(3, 8, 3)).eval()  # keeps a tensor from each forward pass
    state = torch.get_rng_state()
    assert wrong_in_bf16(network, IMAGES, 4) is None
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in network.parameters())
    assert torch.equal(copy.deepcopy(network).weight, network.weight)


@pytest.mark.parametrize("fault", ["maps' gradient", "weight's gradient"])
def test_frozen_layers_are_tried_as_a_method_that_thaws_them_would_train_them(plant, fault):
    plant(FAULTS[fault])
    assert wrong_in_bf16(two_layers().requires_grad_(False), IMAGES, 4)


def test_grey_images_are_tried_in_their_own_layout(plant):
    images, strides = torch.zeros(2, 8, 8, 1).permute(0, 3, 1, 2), []
    plant(lambda real, maps, *rest: strides.append(maps.stride()) or real(maps, *rest))
    wrong_in_bf16(nn.Conv2d(1, 8, 3), images, 4)
    assert strides == [images.stride()]


def test_the_check_does_not_import_the_compiler():
    program = """
import sys, torch
from ensemblab.training.convolutions import wrong_in_bf16
wrong_in_bf16(torch.nn.Conv2d(3, 8, 3), torch.zeros(2, 3, 8, 8), 4)
print({"torch._dynamo", "sympy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_job_trains_in_float32_where_bf16_is_wrong_and_says_so(copied, plant, capsys):
    study, plan = copied
    job = job_of(plan, "sgd")
    exact = train(study, plan, changed(job, precision="float32"))
    plant(FAULTS["output"])
    record = train(study, plan, changed(job, precision="bf16"))
    said = capsys.readouterr()
    assert record.environment.precision == "float32"
    assert record.outcome.weights == exact.outcome.weights
    assert "trains in float32: on this CPU" in said.err
    assert "in bf16" not in said.out


def test_epochs_in_a_wrong_bf16_are_not_resumed(copied, plant, monkeypatch):
    study, plan = copied
    job = changed(job_of(plan, "sgd"), precision="bf16")
    exact = train(study, plan, changed(job, precision="float32"))

    def save_and_stop(checkpoints):
        checkpoints.save()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save_if_due", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            train(study, plan, job)
    plant(FAULTS["output"])
    assert train(study, plan, job).outcome.weights == exact.outcome.weights


def test_a_sound_network_stays_in_bf16(trained, tmp_path, capsys):
    study, plan = trained
    trainer = trainer_of(study, changed(job_of(plan, "sgd"), precision="bf16"), tmp_path)
    assert (trainer.runtime.precision, capsys.readouterr().err) == ("bf16", "")


def test_a_resnet_on_tiny_images_gets_no_gradient_for_weights_that_only_meet_padding(copied, tmp_path):
    """Its last stage strides over maps of one pixel, where the real kernels of torch 2.14 read unwritten memory."""
    study, _ = copied
    model = {"arch": "timm/resnet18", "weights": "random", "epochs": 2, "lr": 1e-3, "resize": 20, "crop": 16}
    edit_params(study, models__tuned=model)
    bench = trainer_of(study, job_of(prepared(study), "l2sp_teacher"), tmp_path).method.bench
    nn.init.ones_(bench.network.layer4[0].bn2.weight)  # timm starts it at zero, which would stop the gradient
    with convolutions._dirty_memory():
        with bench.runtime.autocast():
            logits = bench.network.train()(torch.randn(32, 3, 16, 16))
        logits.float().square().mean().backward()
    gradient = bench.network.layer4[0].conv1.weight.grad
    assert (gradient != 0).flatten(0, 1).any(0).tolist() == [[False] * 3, [False, True, False], [False] * 3]
