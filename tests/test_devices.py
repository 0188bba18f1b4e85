"""Without a GPU, the meta device stands in: it refuses a CPU tensor beside its own, and has no value to wait for."""

import numpy as np
import pytest
import torch

from ensemblab.config.methods import METHODS
from ensemblab.errors import UserError
from ensemblab.results.folder import read_run
from ensemblab.training import optimizer
from ensemblab.training.device import Runtime, set_up
from jobs import job_of, train, trainer_of

TRAINED = [method.id for method in METHODS.values() if method.stage]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("method", TRAINED)
def test_an_epoch_stays_on_the_device_and_never_reads_a_value_back(trained, tmp_path, monkeypatch, method):
    study, plan = trained
    stepped = []
    monkeypatch.setattr(optimizer, "sgd", lambda *lists, **_: stepped.extend(t for each in lists for t in each))
    trainer = trainer_of(study, job_of(plan, method), tmp_path, Runtime(torch.device("meta"), "float32"))
    outputs = [*trainer.train_epoch(1), trainer.method.bench.heldout_logits(trainer.method.model)]
    assert stepped
    assert {tensor.device.type for tensor in outputs + stepped} == {"meta"}


@pytest.mark.parametrize("asked", ["tpu", "cuda:x", "cuda:99"])
def test_a_device_that_is_not_there_is_named(monkeypatch, asked):
    monkeypatch.setenv("ENSEMBLAB_DEVICE", asked)
    with pytest.raises(UserError, match=asked):
        set_up()


@needs_gpu
@pytest.mark.parametrize("method", TRAINED)
def test_cuda_gives_equal_bits_when_deterministic(copied, monkeypatch, method):
    study, plan = copied
    monkeypatch.setenv("ENSEMBLAB_DEVICE", "cuda")
    job, logits = job_of(plan, method).model_copy(update={"deterministic": True}), []
    for _ in range(2):
        assert "CPU" not in train(study, plan, job).environment.device
        logits.append(read_run(study.run(job.name)).array("test_logits"))
    torch.use_deterministic_algorithms(False)
    np.testing.assert_array_equal(*logits)


@needs_gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_cuda_follows_the_cpus_losses(trained, tmp_path, compiled):
    study, plan = trained
    runtimes = Runtime(torch.device("cpu"), "float32"), Runtime(torch.device("cuda"), "float32", compiled)
    cpu, cuda = (
        [r["train_loss"] for r in trainer_of(study, job_of(plan, "sgd"), tmp_path, on).epochs()] for on in runtimes
    )
    assert cuda == pytest.approx(cpu, rel=0.02)
