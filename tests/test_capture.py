"""Whether a step is captured, and that replaying it changes nothing. `Tapes` stands in for CUDA's graphs."""

import itertools
import random
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from ensemblab.config.catalog import METHODS
from ensemblab.methods.sgd import Sgd
from ensemblab.training.checkpoint import Checkpoints
from ensemblab.training.device import Runtime
from ensemblab.training.executor import capture_cuda_graphs
from jobs import changed, job_of, trainer_of
from tape import Tapes

TRAINED = [method.id for method in METHODS.values() if method.stage]


def outcome(trainer):
    history = [{**row, "seconds": 0} for row in trainer.epochs()]
    return history, {key: value.tolist() for key, value in trainer.method.state.state_dict().items()}


def both_ways(trained, folder, method="sgd", kind=None, **changes):
    """The outcome with graphs on offer, the eager one, and the graphs."""
    study, plan = trained
    job, tapes, outcomes = changed(job_of(plan, method), precision="float32", **changes), Tapes(), []
    for graphs in (tapes, None):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        trainer = trainer_of(study, job, folder, method=kind, graphs=graphs)
        outcomes.append(outcome(trainer))
    return *outcomes, tapes


@pytest.mark.parametrize("method", TRAINED)
def test_a_replayed_method_gives_the_eager_bits(trained, tmp_path, capsys, method):
    replayed, eager, tapes = both_ways(trained, tmp_path, method)
    assert replayed == eager
    assert tapes.captures == 1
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


def late_list(self, *_):
    self.seen["all"].append(None)
    return 1.0 if len(self.seen["all"]) < 10 else 0.5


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


def rebound(self, *_):
    self.state.total = self.state.total + 1
    return 1 / self.state.total


UNFIT = {
    "item": (scaled_by(lambda _, loss, __: 1 / loss.item()), "capturing its step failed"),
    "mask": (scaled_by(lambda _, __, labels: labels[labels > 0].float().mean()), "capturing its step failed"),
    "frozen batch": (scaled_by(lambda _, __, labels: 1 + sum(labels.tolist()) / 50), "its loss differs"),
    "attribute": (scaled_by(late_attribute, having(count=int)), "changes `count`"),
    "list": (scaled_by(late_list, having(seen=lambda: {"all": []})), "changes a list"),
    "buffer": (scaled_by(rebound, lambda self: self.state.register_buffer("total", torch.ones(()))), "changes `total`"),
    "random": (scaled_by(lambda *_: 1.0 if random.random() < 0.9 else 0.5), "a random generator"),
    "numpy": (scaled_by(lambda *_: np.random.beta(1, 1)), "a random generator"),  # noqa: NPY002
    "network": (scaled_by(lambda *_: 1, lambda self: self.model.features.append(Annealed())), "changes `calls`"),
    "between": (Decayed, "its `between_steps` could change"),
    "undeclared": (type("Mine", (scaled_by(lambda *_: 1),), {}), "Mine does not declare `capturable = True`"),
}


@pytest.mark.parametrize("case", UNFIT)
def test_a_step_that_a_graph_would_get_wrong_runs_eagerly_untouched_and_says_why_once(trained, tmp_path, capsys, case):
    kind, reason = UNFIT[case]
    offered, eager, _ = both_ways(trained, tmp_path, kind=kind)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("toy/cnn/sgd/seed1: runs eagerly")
    assert reason in line
    assert offered == eager


@pytest.mark.parametrize(
    ("kind", "tensor"),
    [
        ("gradient", lambda step: step.optimizer.velocities[0]),
        ("update", lambda step: step.optimizer.parameters[0].detach()),
        ("other state", lambda step: step.method.model.features[2].running_mean),
    ],
)
def test_a_graph_that_goes_wrong_in_a_later_epoch_is_dropped_before_it_trains(trained, tmp_path, capsys, kind, tensor):
    def faulty(step):
        def wrong(replay):
            return lambda: (replay(), tensor(step).add_(0.01 * (step.optimizer.steps >= 6)))

        return {size: wrong(replay) for size, replay in Tapes()(step).items()}

    study, plan = trained
    offered, eager = (trainer_of(study, job_of(plan, "sgd"), tmp_path, graphs=graphs) for graphs in (faulty, None))
    assert outcome(offered) == outcome(eager)
    (line,) = capsys.readouterr().out.splitlines()
    assert f"because its {kind} differs from the eager step's by" in line


@pytest.mark.parametrize(("deterministic", "kept"), [(False, True), (True, False)])
def test_a_graph_may_scatter_as_eager_steps_do_unless_deterministic(trained, tmp_path, deterministic, kept):
    class Scattered(Sgd):
        """As kernels that add in no fixed order."""

        capturable = True

        def end_step(self):
            for parameter in self.model.parameters():
                parameter.add_(torch.empty_like(parameter).normal_(0, 1e-4, generator=unseeded))

    study, plan = trained
    job, unseeded = changed(job_of(plan, "sgd"), deterministic=deterministic), torch.Generator()
    trainer = trainer_of(study, job, tmp_path, method=Scattered, graphs=Tapes())
    trainer.train_epoch(1)
    assert bool(trainer.executor.replays) == kept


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
        step(32)
        step.method.loss(*step.feed.batch(step.draws[:, :8]))[0].backward()
        raise RuntimeError("operation not permitted when stream is capturing\nmore")

    monkeypatch.setattr(Tapes, "__call__", fail)
    offered, eager, _ = both_ways(trained, tmp_path)
    assert offered == eager
    assert capsys.readouterr().out.endswith("its step failed: operation not permitted when stream is capturing\n")


@pytest.mark.parametrize("fails", [False, True])
def test_cudas_graphs_share_a_pool_and_a_failure_leaves_cuda_as_it_was(trained, tmp_path, monkeypatch, fails):
    def graph(_graph, pool, _stream):
        pools.append(pool)
        if fails:
            raise RuntimeError("refused")
        return nullcontext()

    study, plan = trained
    step, pools, modes, states = trainer_of(study, job_of(plan, "sgd"), tmp_path).step, [], [], []
    noise = SimpleNamespace(clone_state=lambda: "as it was", graphsafe_set_state=states.append)
    fakes = {"graph": graph, "graph_pool_handle": object, "Stream": object, "stream": nullcontext, "synchronize": int}
    fakes |= {"CUDAGraph": lambda: SimpleNamespace(replay=int), "set_sync_debug_mode": modes.append}
    for name, fake in (fakes | {"default_generators": [noise]}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    with pytest.raises(RuntimeError, match="refused") if fails else nullcontext():
        assert list(capture_cuda_graphs(step)) == [32, 8]
    assert (len(set(pools)), "error" in modes, modes[-1], states) == (1, True, "default", ["as it was"] * fails)
