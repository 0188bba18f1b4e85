"""Without a GPU, the meta device stands in: it refuses a CPU tensor beside its own, and has no value to wait for."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ensemblab.config.methods import METHODS
from ensemblab.errors import UserError
from ensemblab.runs.folder import read_run
from ensemblab.training import device, optimizer
from ensemblab.training.checkpoint import Checkpoints
from ensemblab.training.device import Runtime, find_device, set_up
from ensemblab.training.rehearsal import Kernels
from ensemblab.training.workbench import evaluation_batch
from jobs import job_of, train, trainer_of
from studies import run

TRAINED = [method.id for method in METHODS.values() if method.stage]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("method", TRAINED)
def test_an_epoch_stays_on_the_device_and_never_reads_a_value_back(trained, tmp_path, monkeypatch, method):
    study, plan = trained
    stepped = []
    monkeypatch.setattr(optimizer, "sgd", lambda *lists, **_: stepped.extend(t for each in lists for t in each))
    trainer = trainer_of(study, job_of(plan, method), tmp_path, Runtime(torch.device("meta"), "float32"))
    outputs = [*trainer.train_epoch(1), trainer.method.bench.heldout_logits(trainer.method.model)]
    with Kernels(torch.device("meta")) as kernels:
        trainer.step.rehearse(32)
    assert kernels.faults == []
    assert stepped
    assert {tensor.device.type for tensor in outputs + stepped} == {"meta"}


@pytest.mark.parametrize("asked", ["tpu", "cuda:x", "cuda:99"])
def test_a_device_that_is_not_there_is_named(monkeypatch, asked):
    monkeypatch.setenv("ENSEMBLAB_DEVICE", asked)
    with pytest.raises(UserError, match=asked):
        set_up()


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Call it with the line that nvidia-smi should print. torch is the CUDA 13 build, and finds no GPU."""

    def install(line):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ENSEMBLAB_DEVICE", "auto")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return install


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("NVIDIA A100, 8.0, 535.104.05", r"pip install .* torch==\S+ torchvision==\S+ --index-url \S+/cu126"),
        ("Tesla T4, 470.82", r"driver to 525 or later\. Install .*/cu126"),
        ("NVIDIA GeForce RTX 5090, 12.0, 570.86", r"driver to 580 or later\. To train"),
        ("Tesla K80, 3.7, 470.82", "No build"),
        ("NVIDIA H100, 9.0, 580.65", "The build fits"),
    ],
)
def test_a_gpu_that_torch_does_not_see_is_named_with_the_remedy(nvidia_smi, monkeypatch, capsys, line, remedy):
    nvidia_smi(line)
    assert set_up().device.type == "cpu"
    assert re.search(f"Running on the CPU.*{line.partition(',')[0]}.*{remedy}", capsys.readouterr().err)
    monkeypatch.setenv("ENSEMBLAB_DEVICE", "cuda")
    with pytest.raises(UserError, match=remedy):
        set_up()


def test_a_gpu_without_kernels_is_refused_before_training(nvidia_smi, monkeypatch):
    nvidia_smi("Tesla V100, 7.0, 580.65")
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (7, 0), "get_device_name": "V100"}
    for name, answer in {**answers, "get_arch_list": ["sm_75", "sm_90", "sm_120", "compute_120"]}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(UserError, match=r"V100, compute capability 7\.0.*/cu126"):
        set_up()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    assert find_device() == torch.device("cuda", 0)


@pytest.mark.parametrize(("variable", "value"), [("ENSEMBLAB_DEVICE", "cpu"), ("CUDA_VISIBLE_DEVICES", "")])
def test_a_cpu_that_was_asked_for_gets_no_warning(nvidia_smi, monkeypatch, capsys, variable, value):
    nvidia_smi("NVIDIA A100, 8.0, 535.104.05")
    monkeypatch.setenv(variable, value)
    assert (set_up().device.type, capsys.readouterr().err) == ("cpu", "")


@pytest.mark.parametrize(
    ("value", "deterministic", "autotunes", "compiled"),
    [("", False, True, None), ("0", False, False, False), ("1", False, True, True), ("", True, False, None)],
)
def test_cuda_autotunes_and_the_variables_force_either_way(monkeypatch, value, deterministic, autotunes, compiled):
    monkeypatch.setattr(device, "find_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch, "use_deterministic_algorithms", lambda _: None)
    monkeypatch.setattr(torch.backends, "cudnn", SimpleNamespace())
    for name in ("AUTOTUNE", "COMPILE", "CAPTURE"):
        monkeypatch.setenv(f"ENSEMBLAB_{name}", value)
    runtime = set_up("float32", deterministic)
    assert (torch.backends.cudnn.benchmark, runtime.compiled, runtime.captures) == (autotunes, compiled, value != "0")


def test_evaluation_on_a_gpu_starts_large_and_halves_until_it_fits(trained, tmp_path):
    study, plan = trained
    bench = trainer_of(study, job_of(plan, "sgd"), tmp_path).method.bench
    expected, sizes = bench.final_logits(bench.network), []
    bench.evaluation_batch = evaluation_batch(bench.job, Runtime(torch.device("cuda"), "bf16"), bench.preprocessing)

    def small_memory(_, inputs):
        if len(inputs[0]) > 20:
            raise torch.OutOfMemoryError
        sizes.append(len(inputs[0]))

    assert bench.evaluation_batch == 4096
    bench.network.register_forward_pre_hook(small_memory)
    torch.testing.assert_close(bench.final_logits(bench.network), expected)
    assert sizes == [16, 8, 16, 16, 16]


@pytest.mark.parametrize("start", ["stages.train", "ensemblab.cli.app"])
def test_a_stage_and_a_command_let_idle_threads_sleep(copied, start):
    arguments = ["toy/cnn/sgd/seed1"] if start == "stages.train" else ["predict", "none", "none"]
    program = f"import runpy; runpy.run_module('{start}', run_name='__main__').get('main', int)()"
    variables = {"OMP_DISPLAY_ENV": "verbose", "ENSEMBLAB_MIRROR": "off"}
    shown = run(copied[0], "env", "-uOMP_WAIT_POLICY", "python", "-c", program, *arguments, check=False, **variables)
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", shown.stdout)) == {"0"}


@needs_gpu
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("method", TRAINED)
def test_a_graph_gives_the_eager_bits_across_a_resume(trained, tmp_path, monkeypatch, method, streamed):
    study, plan = trained
    monkeypatch.setenv("ENSEMBLAB_DEVICE", "cuda")
    monkeypatch.setattr(Runtime, "room", 0 if streamed else 1 << 30)
    job, runtime = job_of(plan, method), set_up("auto", deterministic=True)
    first, second = (trainer_of(study, job, tmp_path, runtime) for _ in range(2))
    next(first.epochs())
    Checkpoints(tmp_path, first).save()
    Checkpoints(tmp_path, second).restore()
    list(second.epochs())
    monkeypatch.setenv("ENSEMBLAB_CAPTURE", "0")
    eager = list(trainer_of(study, job, tmp_path, runtime).epochs())
    torch.use_deterministic_algorithms(False)
    assert second.pace.graphs is not None
    assert [row["train_loss"] for row in second.history] == [row["train_loss"] for row in eager]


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
