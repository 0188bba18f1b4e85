"""Without a GPU, the meta device stands in: it refuses a CPU tensor beside its own, and has no value to wait for."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from ensemblab.config.catalog import METHODS
from ensemblab.errors import UserError, plain_errors
from ensemblab.methods.batch_ensemble import EveryMember
from ensemblab.runs.folder import read_run
from ensemblab.schedule.placement import wait_politely
from ensemblab.training import device, optimizer
from ensemblab.training.checkpoint import Checkpoints
from ensemblab.training.context import evaluation_batch
from ensemblab.training.device import Runtime, find_device, set_up
from jobs import changed, job_of, train, trainer_of
from tape import Kernels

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
        trainer.step(trainer.step.seek(0))
    assert kernels.faults == []
    assert stepped
    assert {tensor.device.type for tensor in outputs + stepped} == {"meta"}


@pytest.mark.parametrize("asked", ["tpu", "cuda:x", "cuda:99", "mps:1"])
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
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch, "use_deterministic_algorithms", lambda _: None)
    monkeypatch.setattr(torch.backends, "cudnn", SimpleNamespace())
    for name in ("AUTOTUNE", "COMPILE", "CAPTURE"):
        monkeypatch.setenv(f"ENSEMBLAB_{name}", value)
    assert set_up("auto", begun_in="fp16").precision == "fp16"
    runtime = set_up("float32", deterministic)
    assert (torch.backends.cudnn.benchmark, runtime.compiled, runtime.captures) == (autotunes, compiled, value != "0")


def test_apples_gpu_is_chosen_and_runs_eagerly_in_float32(monkeypatch):
    monkeypatch.setenv("ENSEMBLAB_COMPILE", "1")
    monkeypatch.setenv("ENSEMBLAB_DEVICE", "mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match="no Apple GPU"):
        set_up()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setenv("ENSEMBLAB_DEVICE", "auto")
    runtime = set_up()
    assert (runtime, runtime.captures) == (Runtime(torch.device("mps"), "float32", compiled=False), False)
    assert runtime.name == "Apple GPU"


def test_an_operation_with_no_deterministic_form_is_a_plain_message():
    torch._C._set_deterministic_algorithms(True)  # the public function imports the compiler
    try:
        with pytest.raises(SystemExit, match=r"no deterministic form of put_\. Set `deterministic: false`"):
            plain_errors()(torch.zeros(3).put_)(torch.tensor([0]), torch.ones(1))
    finally:
        torch._C._set_deterministic_algorithms(False)


@pytest.mark.parametrize(("channels", "members", "size"), [(1, 1, 32768), (160, 1, 512), (160, 4, 128), (640, 256, 2)])
def test_an_evaluation_batch_shrinks_with_channels_and_members(channels, members, size):
    """2²⁷ values, over those of one image's largest activation, down to a power of two."""
    network = nn.Sequential(nn.Conv2d(3, channels, 1), nn.MaxPool2d(32), nn.Flatten()).to("meta")
    feed = SimpleNamespace(in_order=lambda count: iter([torch.zeros(count, 3, 32, 32, device="meta")]))
    assert evaluation_batch(EveryMember(network, members), feed) == size


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 20.00 GiB",
        "MPS backend out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input.",
        "FIND was unable to find an engine to execute this computation",
        "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true, but got false.",
        "input tensor must fit into 32-bit index math",
    ],
)
def test_a_batch_that_is_too_large_is_halved_with_the_cache_emptied(trained, tmp_path, monkeypatch, message):
    def refuse(_, inputs):
        events.append(len(inputs[0]))
        if len(inputs[0]) > 20:
            raise RuntimeError(message)

    study, plan = trained
    bench, events = trainer_of(study, job_of(plan, "sgd"), tmp_path).method.bench, []
    expected = bench.final_logits(bench.network)
    monkeypatch.setattr(Runtime, "empty_cache", lambda _: events.append("emptied"))
    bench._sizes_batches, bench._largest_batch = True, 64  # as on CUDA
    bench.network.register_forward_pre_hook(refuse)
    torch.testing.assert_close(bench.final_logits(bench.network), expected)
    assert events == [2, 24, "emptied", 24, "emptied", 16, 8, 2, 16, 16, 16]
    message, bench._largest_batch = "mat1 and mat2 shapes cannot be multiplied", 64
    with pytest.raises(RuntimeError, match=message):
        bench.final_logits(bench.network)
    assert events[11:] == [2, 24]


def test_a_run_records_its_devices_peak_memory(copied, monkeypatch):
    study, plan = copied
    job = changed(job_of(plan, "sgd"), recipe__epochs=1)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: 3 << 30)
    assert [Runtime(torch.device(kind), "float32").peak_memory for kind in ("cpu", "cuda")] == [None, 3 << 30]
    monkeypatch.setattr(Runtime, "peak_memory", 3 << 30)
    train(study, plan, job)
    assert read_run(study.run(job.name)).outcome.peak_memory == 3 << 30


@pytest.mark.parametrize(("given", "spins"), [({}, "10000"), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0")])
def test_idle_threads_spin_briefly_unless_the_user_has_chosen(monkeypatch, given, spins):
    """As torch's own copy of OpenMP reads it."""
    libraries = list(Path(torch.__file__).parent.glob("lib/libgomp*")) or pytest.skip("needs GNU OpenMP")
    monkeypatch.setattr(os, "environ", {"OMP_DISPLAY_ENV": "verbose", **given})
    wait_politely()
    command = [sys.executable, "-S", "-c", f"import ctypes; ctypes.CDLL({str(libraries[0])!r})"]
    shown = subprocess.run(command, env=os.environ, capture_output=True, text=True, check=True).stderr
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown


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
    assert second.executor.capture is not None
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
