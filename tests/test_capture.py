"""Whether a step is captured, and that replaying it changes nothing. `Tapes` stands in for CUDA's graphs."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch import nn

from ensemblab.config.methods import METHODS
from ensemblab.methods.sgd import Sgd
from ensemblab.training import pace
from ensemblab.training.checkpoint import Checkpoints
from ensemblab.training.device import Runtime
from ensemblab.training.flops import training_flops
from jobs import changed, job_of, trainer_of
from tape import Tapes

TRAINED = [method.id for method in METHODS.values() if method.stage]
CALLS = 0


def outcome(trainer):
    history = [{**row, "seconds": 0} for row in trainer.epochs()]
    return history, {key: value.tolist() for key, value in trainer.method.state.state_dict().items()}


def both_ways(trained, folder, method="sgd", kind=None, **changes):
    """The outcome with graphs on offer, the eager one, and the graphs."""
    global CALLS
    study, plan = trained
    job, tapes, outcomes = changed(job_of(plan, method), precision="float32", **changes), Tapes(), []
    for graphs in (tapes, None):
        CALLS = 0
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        trainer = trainer_of(study, job, folder, method=kind, graphs=graphs)
        outcomes.append(outcome(trainer))
    return *outcomes, tapes


@pytest.mark.parametrize("method", TRAINED)
def test_a_replayed_method_gives_the_eager_bits(trained, tmp_path, capsys, method):
    replayed, eager, tapes = both_ways(trained, tmp_path, method)
    assert replayed == eager
    assert 1 <= tapes.captures <= 2
    assert "eagerly" not in capsys.readouterr().out


def test_streamed_data_is_replayed_through_the_same_step(trained, tmp_path, monkeypatch):
    resident = both_ways(trained, tmp_path)[1]
    monkeypatch.setattr(Runtime, "room", 0)
    replayed, eager, tapes = both_ways(trained, tmp_path)
    assert (replayed, eager, tapes.captures) == (resident, resident, 1)


def test_a_replayed_job_resumes_exactly(trained, tmp_path):
    study, plan = trained
    job = changed(job_of(plan, "swa"), precision="float32")
    whole = outcome(trainer_of(study, job, tmp_path))
    first, second = (trainer_of(study, job, tmp_path, graphs=Tapes()) for _ in range(2))
    list(itertools.islice(first.epochs(), 3))
    Checkpoints(tmp_path, first).save()
    assert Checkpoints(tmp_path, second).restore()
    assert outcome(second) == (whole[0][3:], whole[1])


def scaled_by(factor, prepare=lambda self: None):
    class Scaled(Sgd):
        capturable = True

        def __init__(self, bench):
            super().__init__(bench)
            prepare(self)

        def loss(self, images, labels):
            loss, logits = super().loss(images, labels)
            return loss * factor(self, loss, labels), logits

    return Scaled


def late_attribute(self, *_):
    self.count += 1
    return 1.0 if self.count < 10 else 0.5


def late_global(*_):
    global CALLS
    CALLS += 1
    return 1.0 if CALLS < 10 else 0.5


def late_list(self, *_):
    self.seen["all"].append(None)
    return 1.0 if len(self.seen["all"]) < 10 else 0.5


def late_array(self, *_):
    self.count += 1
    return 1.0 if self.count[0] < 10 else 0.5


def closure():
    count = 0

    def factor(*_):
        nonlocal count
        count += 1
        return 1.0 if count < 10 else 0.5

    return factor


class Annealed(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return x if self.calls < 10 else x / 2


class Decayed(scaled_by(lambda self, *_: self.factor)):
    capturable, factor = True, 1.0

    def between_steps(self, done, optimizer):
        self.factor = 1.0 if done < 8 else 0.5


def having(**attributes):
    return lambda self: vars(self).update({name: make() for name, make in attributes.items()})


UNFIT = {
    "item": (scaled_by(lambda _, loss, __: 1 / loss.item()), "reads a value back"),
    "branch": (scaled_by(lambda _, loss, __: 1.0 if loss > 0.8 else 0.5), "reads a value back"),
    "tolist": (scaled_by(lambda _, __, labels: 1 + labels.tolist()[0]), "with `tolist`"),
    "mask": (scaled_by(lambda _, __, labels: labels[labels > 0].float().mean()), "depends on the data"),
    "unique": (scaled_by(lambda _, __, labels: len(labels.unique()) / 3), "depends on the data"),
    "host": (scaled_by(lambda *_: torch.tensor([0.5]).sum()), "on the host"),
    "attribute": (scaled_by(late_attribute, having(count=int)), "changes `self.count`"),
    "array": (scaled_by(late_array, having(count=lambda: np.zeros(1))), "changes `self.count"),
    "list": (scaled_by(late_list, having(seen=lambda: {"all": []})), "changes `self.seen.all"),
    "global": (scaled_by(late_global), "changes `CALLS`"),
    "closure": (scaled_by(lambda self, *_: self.factor(), having(factor=closure)), "changes `factor.closure`"),
    "random": (scaled_by(lambda *_: 1.0 if random.random() < 0.9 else 0.5), "`random`"),
    "numpy": (scaled_by(lambda *_: np.random.beta(1, 1)), "`numpy.random`"),  # noqa: NPY002
    "iterator": (scaled_by(lambda self, *_: 1 / next(self.n), having(n=lambda: itertools.count(1))), "`self.n` is an"),
    "network": (scaled_by(lambda *_: 1, lambda self: self.model.features.append(Annealed())), ".calls`"),
    "between": (Decayed, "its `between_steps` could change"),
    "undeclared": (type("Mine", (scaled_by(lambda *_: 1),), {}), "Mine does not declare `capturable = True`"),
}


@pytest.mark.parametrize("case", UNFIT)
def test_a_step_that_a_graph_would_get_wrong_runs_eagerly_untouched_and_says_why_once(trained, tmp_path, capsys, case):
    kind, reason = UNFIT[case]
    offered, eager, tapes = both_ways(trained, tmp_path, kind=kind)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("toy/cnn/sgd/seed1: runs eagerly")
    assert reason in line
    assert (offered, tapes.captures) == (eager, 0)


def test_a_number_from_outside_python_is_not_frozen(trained, tmp_path, capsys):
    assert both_ways(trained, tmp_path, kind=scaled_by(lambda *_: 1 + time.perf_counter() % 1e-3))[2].captures == 0
    assert "other numbers each time" in capsys.readouterr().out


def test_python_state_that_changes_between_epochs_is_captured_anew(trained, tmp_path):
    class Stepped(scaled_by(lambda self, *_: self.factor, having(factor=lambda: 1.0))):
        capturable = True

        def end_epoch(self, epoch):
            self.factor = 0.5 if epoch >= 3 else 1.0

    replayed, eager, tapes = both_ways(trained, tmp_path, kind=Stepped)
    assert (replayed, tapes.captures) == (eager, 2)


def test_python_state_that_changes_as_an_epoch_is_drawn_is_captured_anew(trained, tmp_path):
    class Counted(scaled_by(lambda self, *_: 1 / max(1, self.epoch), having(epoch=int))):
        capturable = True

        def arrange_images(self, shuffled):
            self.epoch += 1
            return shuffled

    replayed, eager, tapes = both_ways(trained, tmp_path, kind=Counted)
    assert replayed == eager
    assert tapes.captures > 1


def test_a_rehearsal_sees_real_crops(trained, tmp_path):
    """On CUDA, a kernel that refuses NaN would end the process."""
    study, plan = trained
    step = trainer_of(study, changed(job_of(plan, "sgd"), recipe__min_area=0.5), tmp_path).step
    step.rehearse(step.feed.sizes[0])
    assert step.losses[0].isfinite()


def test_the_hook_after_each_step_is_replayed_with_the_steps_count(trained, tmp_path):
    class Counting(Sgd):
        capturable = True

        def __init__(self, bench):
            super().__init__(bench)
            self.state.register_buffer("total", torch.zeros(()))

        def end_step(self):
            self.state.total.add_(self.steps_done)

    replayed, eager, tapes = both_ways(trained, tmp_path, kind=Counting)
    assert (replayed[1]["total"], eager[1]["total"], tapes.captures) == (sum(range(16)), sum(range(16)), 1)


def test_a_capture_that_fails_halfway_leaves_an_eager_job_with_the_same_bits(trained, tmp_path, monkeypatch, capsys):
    def fail(self, step):
        step.rehearse(32)
        step.method.loss(*step.feed.batch(step.draws[:, :8]))[0].backward()
        raise RuntimeError("operation not permitted when stream is capturing\nmore")

    monkeypatch.setattr(Tapes, "capture", fail)
    offered, eager, _ = both_ways(trained, tmp_path)
    assert offered == eager
    assert capsys.readouterr().out.endswith("capturing it failed: operation not permitted when stream is capturing\n")


@pytest.mark.parametrize(
    ("arch", "args", "steps", "compiles"),
    [
        ("vgg16", {}, 391 * 300, True),
        ("vgg16", {}, 391 * 60, False),
        ("wrn28x10", {"width": 1}, 10**9, True),
        ("preresnet164", {}, 10**9, False),
    ],
)
def test_only_a_long_job_on_a_network_of_few_layers_compiles(trained, tmp_path, arch, args, steps, compiles):
    study, plan = trained
    network = {"network__arch": arch, "network__args": args, "network__resize": 32}
    trainer = trainer_of(study, changed(job_of(plan, "sgd"), recipe__batch_size=2, **network), tmp_path)
    trainer.method.steps = steps * 64  # of 2 images, not 128
    assert pace.repays_compiling(trainer.step) == compiles


def test_a_grouped_convolution_counts_toward_compiling_at_its_true_cost(trained, tmp_path, monkeypatch):
    class Depthwise(Sgd):
        def build(self, network):
            layers = nn.LazyConv2d(64, 1), nn.Conv2d(64, 64, 7, groups=64), nn.AdaptiveAvgPool2d(1), nn.Flatten()
            model = nn.Sequential(*layers, nn.Linear(64, self.classes))
            model(next(self.bench.feeds["train"].in_order(2)))
            return model

    study, plan = trained
    step = trainer_of(study, job_of(plan, "sgd"), tmp_path, method=Depthwise).step
    monkeypatch.setattr(pace, "COMPILE_FROM_FLOP", 2 * training_flops(step))
    assert not pace.repays_compiling(step)


def test_a_job_that_chose_to_compile_and_cannot_is_captured_uncompiled(trained, tmp_path, monkeypatch, capsys):
    def broken(*_):
        raise RuntimeError("no C compiler")

    study, plan = trained
    monkeypatch.setattr(pace, "COMPILE_FROM_FLOP", 0)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    runtime, tapes = Runtime(torch.device("cpu"), "float32", None), Tapes()
    replayed, eager = (
        outcome(trainer_of(study, job_of(plan, "sgd"), tmp_path, runtime, None, g)) for g in (tapes, None)
    )
    assert (replayed, tapes.captures) == (eager, 1)
    assert "runs uncompiled, because compiling failed: no C compiler" in capsys.readouterr().out
