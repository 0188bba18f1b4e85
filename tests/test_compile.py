"""When a job compiles its loss, and what it does if the compiler fails or is wrong. Its back end is a stand-in."""

import itertools

import pytest
import torch

from ensemblab.training import executor
from ensemblab.training.checkpoint import Checkpoints
from ensemblab.training.device import Runtime
from jobs import changed, job_of, train, trainer_of
from tape import Tapes

CPU = torch.device("cpu")


def losses(trainer):
    return [row["train_loss"] for row in trainer.epochs()]


@pytest.mark.parametrize(
    ("arch", "args", "steps", "compiles"),
    [
        ("vgg16", {}, 391 * 300, True),
        ("vgg16", {}, 391 * 60, False),
        ("wrn28x10", {"width": 1}, 10**9, True),
        ("preresnet164", {"depth": 65}, 10**9, False),
    ],
)
def test_only_a_long_job_on_a_network_of_few_layers_compiles(trained, tmp_path, arch, args, steps, compiles):
    study, plan = trained
    network = {"network__arch": arch, "network__args": args, "network__resize": 32}
    trainer = trainer_of(study, changed(job_of(plan, "sgd"), recipe__batch_size=2, **network), tmp_path)
    trainer.method.steps = steps * 64  # of 2 images, not 128
    assert executor.repays_compiling(trainer.step) == compiles


@pytest.mark.parametrize("method", ["ine", "ste_dropconnect"])
def test_a_loss_is_compiled_once_whatever_the_rate_and_the_last_batch(trained, tmp_path, monkeypatch, capsys, method):
    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    study, plan = trained
    graphs, real = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda loss, dynamic, **_: real(loss, backend=backend, dynamic=dynamic))
    runtimes = (Runtime(CPU, "float32", compiled) for compiled in (True, False))
    compiled, eager = (losses(trainer_of(study, job_of(plan, method), tmp_path, runtime)) for runtime in runtimes)
    assert (compiled, len(graphs)) == (eager, 1)
    assert "uncompiled" not in capsys.readouterr().out


def no_compiler(*_):
    raise RuntimeError("no C compiler")


FAULTS = {
    "compiling failed: no C compiler": no_compiler,
    "its loss differs from the eager step's by 5%": lambda loss: 1.05 * loss,
    "its gradient differs": lambda loss: 2 * loss - loss.detach(),
}


@pytest.mark.parametrize("reason", FAULTS)
@pytest.mark.parametrize("from_step", [0, 6])
def test_a_compiler_that_fails_or_errs_is_dropped_and_the_job_stays_captured(
    trained, tmp_path, monkeypatch, capsys, reason, from_step
):
    def compiled(*batch):
        loss, logits = offered.method.loss(*batch)
        return FAULTS[reason](loss) if offered.optimizer.steps >= from_step else loss, logits

    study, plan = trained
    monkeypatch.setattr(executor, "COMPILE_FROM_FLOP", 0)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: compiled)
    job, runtime, tapes = job_of(plan, "sgd"), Runtime(CPU, "float32", None), Tapes()
    offered, eager = (trainer_of(study, job, tmp_path, runtime, graphs=graphs) for graphs in (tapes, None))
    assert losses(offered) == losses(eager)
    assert tapes.captures == 1 + bool(from_step)
    _, line = capsys.readouterr().out.splitlines()
    assert f"runs uncompiled, because {reason}" in line


def test_a_job_that_chose_to_compile_is_recorded_as_compiled(copied, monkeypatch):
    study, plan = copied
    monkeypatch.setattr(Runtime, "captures", True)
    monkeypatch.setattr(executor, "capture_cuda_graphs", Tapes())
    monkeypatch.setattr(torch, "compile", lambda loss, **_: lambda *batch: loss(*batch))
    for epochs, threshold, end in ((1, 1e30, "CPU"), (2, 0, "CPU, compiled")):
        monkeypatch.setattr(executor, "COMPILE_FROM_FLOP", threshold)
        assert train(study, plan, changed(job_of(plan, "sgd"), recipe__epochs=epochs)).environment.device.endswith(end)


def test_a_job_that_stopped_compiling_does_not_start_again_when_it_resumes(trained, tmp_path, monkeypatch):
    def wrong_in_the_second_epoch(*batch):
        loss, logits = first.method.loss(*batch)
        return loss * (1 + (first.optimizer.steps == 3)), logits

    study, plan = trained
    first, second = (trainer_of(study, job_of(plan, "sgd"), tmp_path, Runtime(CPU, "float32", True)) for _ in range(2))
    monkeypatch.setattr(torch, "compile", lambda *_, **__: wrong_in_the_second_epoch)
    list(itertools.islice(first.epochs(), 2))
    Checkpoints(tmp_path, first).save()
    Checkpoints(tmp_path, second).restore()
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("it compiled again"))
    assert losses(second) == losses(first)
    assert second.device_name == first.device_name == f"{first.runtime.name}, partly compiled"
