"""Which GPU a job gets, and how many share one, on a machine whose nvidia-smi is a mock."""

import os
import platform

import joblib
import pytest

from ensemblab.errors import OUT_OF_MEMORY, UserError
from ensemblab.schedule import sharing
from ensemblab.schedule.placement import Machine, Resources, local_jobs, memory_share, this_machine, visible_gpus
from tasks import run_tasks, until


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Four of them."""
    mock = tmp_path / "bin/nvidia-smi"
    mock.parent.mkdir()
    mock.write_text("#!/bin/sh\nprintf '%s\\n' GPU-a0 GPU-b1 GPU-c2 GPU-d3\n")
    mock.chmod(0o755)
    monkeypatch.setenv("PATH", f"{mock.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return mock


@pytest.mark.parametrize(
    ("device", "listed", "chosen"),
    [
        ("cuda:0", None, ("0",)),
        ("cuda:3", None, ("3",)),
        ("cuda:1", "2,0", ("0",)),
        ("cuda:0", "GPU-c,1", ("GPU-c",)),
        ("cuda", "2,0", ("2", "0")),
        ("auto", None, ("GPU-a0", "GPU-b1", "GPU-c2", "GPU-d3")),
        ("cpu", "2,0", ()),
    ],
)
def test_a_numbered_gpu_is_counted_among_the_visible_ones(gpus, monkeypatch, device, listed, chosen):
    if listed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert this_machine(device).gpus == chosen


def test_every_job_gets_the_numbered_gpu_and_no_other(gpus, tmp_path, monkeypatch):
    commands = {name: f"echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $ENSEMBLAB_DEVICE > {name}" for name in "ab"}
    monkeypatch.setenv("ENSEMBLAB_DEVICE", "cuda:1")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert local_jobs(Resources(), this_machine("cuda:1")) == 1
    assert run_tasks(tmp_path, commands, Resources(per_gpu=2)) == {}
    assert {(tmp_path / name).read_text() for name in "ab"} == {"1 PCI_BUS_ID cuda\n"}


@pytest.mark.parametrize(
    ("device", "listed", "message"),
    [
        ("cuda:4", None, "the last GPU is cuda:3"),
        ("cuda:1", "2", "only cuda:0 is visible"),
        ("cuda:1", "0,7", "only cuda:0 is visible"),
        ("cuda", "", "no GPU is visible"),
        ("gpu", None, "takes auto, cpu, mps, cuda or cuda:N"),
    ],
)
def test_a_missing_gpu_is_refused_before_any_job(gpus, tmp_path, monkeypatch, device, listed, message):
    monkeypatch.setenv("ENSEMBLAB_DEVICE", device)
    if listed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    with pytest.raises(UserError, match=message):
        run_tasks(tmp_path, {"a": "touch a"}, Resources())
    assert not (tmp_path / "a").exists()


def test_torch_counts_the_gpus_where_nvidia_smi_cannot(gpus, monkeypatch):
    gpus.write_text("#!/bin/sh\nexit 9\n")
    gpus.with_name("torch.py").write_text("class cuda:\n    device_count = lambda: 2\n")
    monkeypatch.setenv("PYTHONPATH", str(gpus.parent))
    assert this_machine("cuda:1").gpus == ("1",)
    with pytest.raises(UserError, match="the last GPU is cuda:1"):
        this_machine("cuda:2")


def test_workers_are_spread_over_the_gpus_and_share_the_cores(tmp_path, monkeypatch, gpus):
    meet = until("test $(ls *.here | wc -l) = 4")
    commands = {n: f"touch {n}.here; {meet}; echo $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS > {n}" for n in "abcd"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    monkeypatch.setenv("ENSEMBLAB_DEVICE", "auto")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(joblib, "cpu_count", lambda **_: 12)
    assert run_tasks(tmp_path, commands, Resources(per_gpu=2)) == {}
    assert sorted((tmp_path / name).read_text() for name in "abcd") == ["1 3\n", "1 3\n", "3 3\n", "3 3\n"]


@pytest.mark.parametrize(
    ("listed", "visible"),
    [
        ("", ()),
        ("-1", ()),
        ("1, 0", ("1", "0")),
        ("2,-1,3", ("2",)),
        ("2,4,3", ("2",)),
        ("GPU-b,MIG-1a,GPU-f,0", ("GPU-b", "MIG-1a")),
    ],
)
def test_visible_gpus_are_read_as_cuda_reads_them(monkeypatch, gpus, listed, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_gpus() == visible


def test_by_default_there_is_a_job_for_each_gpu_or_else_for_each_core():
    server, laptop = Machine("a", 64, (), ("0", "1", "2")), Machine("b", 8, (), ())
    assert [local_jobs(Resources(), server), local_jobs(Resources(), laptop)] == [3, 8]
    assert local_jobs(Resources(threads=4), laptop) == 2
    with pytest.raises(UserError, match="needs a GPU"):
        local_jobs(Resources(per_gpu=2), laptop)


def test_apples_gpu_counts_as_one(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert (this_machine(None).gpus, this_machine("cpu").gpus) == (("mps",), ())


def test_a_gpus_memory_counts_as_full_where_nvidia_smi_cannot_tell(gpus):
    assert memory_share("0") == 1
    gpus.write_text("#!/bin/sh\necho '4000, 16000'\n")
    assert memory_share("0") == 0.25


@pytest.mark.parametrize(
    ("load", "memory", "expected"),
    [(1, 0.1, 1), (0.5, 0.1, 2), (0.35, 0.1, 3), (0.1, 0.1, 4), (0.1, 0.3, 2), (0.1, 0.5, 1)],
)
def test_jobs_join_a_gpu_for_as_long_as_it_gets_faster_and_has_room(monkeypatch, load, memory, expected):
    """A job alone takes 2 s an epoch, keeps the GPU busy for the share `load`, and first compiles for a minute."""
    shared, epochs = sharing.Sharing("0"), []
    monkeypatch.setattr(sharing, "memory_share", lambda _: memory * len(epochs))
    for second in range(1500):
        epochs = (epochs + [-30.0] * shared.limit)[: shared.limit]
        epochs = [done + 0.5 / max(1, load * sum(other >= 0 for other in epochs)) for done in epochs]
        shared.observe(second, {str(job): max(0, int(done)) for job, done in enumerate(epochs)})
    assert shared.limit == expected


def test_the_pool_lets_a_second_job_in_and_one_that_runs_out_of_memory_there_goes_on_alone(gpus, tmp_path, monkeypatch):
    monkeypatch.setenv("ENSEMBLAB_DEVICE", "cuda:0")
    for name, value in (("SECONDS", 0), ("EPOCHS", 1), ("memory_share", lambda _: 0.1)):
        monkeypatch.setattr(sharing, name, value)
    first = "touch running; " + until("echo 'a: epoch 1/2' && test -e tried") + "; sleep 0.5; rm running"
    second = "test -e running || { test -e tried; exit; }; touch tried; echo 'error: '\"$MESSAGE\"; exit 1"
    monkeypatch.setenv("MESSAGE", OUT_OF_MEMORY)
    assert run_tasks(tmp_path, {"a": first, "b": second}, Resources(), epochs={"a": 2}) == {}
