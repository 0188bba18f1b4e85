"""Which precision a device gets, and fp16's loss scaling. A CPU has the same scaling kernels as a GPU."""

import copy
import itertools

import pytest
import torch
from torch import nn

from ensemblab.config.settings import Recipe
from ensemblab.errors import Diverged
from ensemblab.methods.sgd import Sgd
from ensemblab.training import device
from ensemblab.training.checkpoint import Checkpoints
from ensemblab.training.optimizer import LossScale, Optimizer
from jobs import changed, job_of, train, trainer_of
from tape import Tapes

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("kind", "capability", "asked", "used", "warning"),
    [
        ("cuda", (9, 0), "auto", "bf16", ""),
        ("cuda", (8, 6), "bf16", "bf16", ""),
        ("cuda", (7, 5), "auto", "fp16", ""),  # a T4
        ("cuda", (7, 0), "auto", "fp16", ""),  # a V100
        ("cuda", (6, 0), "auto", "float32", ""),
        ("cuda", (7, 5), "bf16", "bf16", "emulate bf16, which is slow. `precision: auto` would use fp16"),
        ("mps", None, "auto", "float32", ""),
        ("mps", None, "bf16", "bf16", "emulate bf16"),
        ("cpu", None, "auto", "float32", ""),
        ("cpu", None, "bf16", "bf16", "wrongly in bf16"),
    ],
)
def test_each_device_gets_its_precision(monkeypatch, capsys, kind, capability, asked, used, warning):
    def has_bf16(including_emulation=True):
        return including_emulation or capability >= (8, 0)

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", has_bf16)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert device._precision(asked, torch.device(kind)) == used
    said = capsys.readouterr().err
    assert warning in said if warning else not said


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_scaled_updates_equal_those_of_torchs_scaler_through_overflows_and_growth(name):
    torch.manual_seed(0)
    ours, scaling = nn.Linear(5, 3), LossScale(CPU)
    theirs, scaler = copy.deepcopy(ours), torch.amp.GradScaler("cpu", init_scale=2.0**14)
    optimizer = Optimizer(ours, Recipe(optimizer=name, weight_decay=0.1, clip_norm=0.5), scaling=scaling)
    kind, options = (torch.optim.SGD, {"momentum": 0.9}) if name == "sgd" else (torch.optim.AdamW, {})
    reference, scales = kind(theirs.parameters(), 0.05, weight_decay=0.1, **options), []
    scaling.finite_steps.fill_(1998)
    scaler.load_state_dict(scaler.state_dict() | {"_growth_tracker": 1998})
    for step, inputs in enumerate(torch.randn(6, 8, 5)):
        factor = torch.inf if step == 3 else 1
        optimizer.backward(ours(inputs).square().sum() * factor)
        optimizer.update(torch.tensor(0.05))
        scaler.scale(theirs(inputs).square().sum() * factor).backward()
        scaler.unscale_(reference)
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        scaler.step(reference)
        scaler.update()
        reference.zero_grad()
        scales.append((float(scaling.scale), scaler.get_scale()))
    assert scales == [(2.0**power,) * 2 for power in (14, 15, 15, 14, 14, 14)]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_in_fp16_a_replayed_and_resumed_job_skips_the_same_steps_and_gives_the_eager_bits(trained, tmp_path, capsys):
    def outcome(trainer):
        list(trainer.epochs())
        return [row | {"seconds": 0} for row in trainer.history], float(trainer.optimizer.scaling.scale)

    study, plan = trained
    job = changed(job_of(plan, "sgd"), precision="fp16")
    eager, first, second = (trainer_of(study, job, tmp_path, graphs=graphs) for graphs in (None, Tapes(), Tapes()))
    for trainer in (eager, first):
        trainer.optimizer.scaling.scale.fill_(2.0**22)
    list(itertools.islice(first.epochs(), 1))
    Checkpoints(tmp_path, first).save()
    assert Checkpoints(tmp_path, second).restore()
    history, scale = outcome(eager)
    assert outcome(second) == (history, scale)
    assert 2**14 <= scale < 2**19
    assert history[-1]["train_loss"] < 0.8 * history[0]["train_loss"]
    assert "eagerly" not in capsys.readouterr().out


def test_a_run_whose_every_gradient_overflows_diverges_rather_than_ending_untrained(trained, tmp_path):
    class Overflowing(Sgd):
        def build(self, network):
            next(network.parameters()).register_hook(lambda gradient: gradient * torch.inf)
            return network

    study, plan = trained
    job = changed(job_of(plan, "sgd"), precision="fp16", recipe__epochs=10)
    with pytest.raises(Diverged, match="at step 24"):  # 22 halvings, the step that is taken, and the next one's loss
        list(trainer_of(study, job, tmp_path, method=Overflowing).epochs())


def test_a_job_that_was_begun_in_bf16_goes_on_in_float32_on_a_cpu_and_its_record_says_bf16(copied, monkeypatch, capsys):
    def save_and_stop(checkpoints):
        checkpoints.save()
        raise KeyboardInterrupt

    study, plan = copied
    job = changed(job_of(plan, "sgd"), recipe__epochs=2)
    with monkeypatch.context() as earlier:
        earlier.setattr(device, "_precision", lambda *_: "bf16")
        earlier.setattr(Checkpoints, "save_if_due", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            train(study, plan, job)
    assert (job.precision, train(study, plan, job).environment.precision) == ("auto", "bf16")
    assert f"in float32\n{job.name}: resuming after epoch 1" in capsys.readouterr().out
