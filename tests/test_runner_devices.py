"""Which GPU a job gets, on a machine whose nvidia-smi is a mock, and what the driver shows of it."""

import os

import psutil
import pytest

from ensemblab.errors import UserError
from ensemblab.runner import placement
from ensemblab.runner.display import Board
from ensemblab.runner.placement import Machine, Resources, local_jobs, this_machine, visible_gpus
from ensemblab.runner.run import raise_failures, run_stages
from test_runner import stage, stub_study

pytestmark = pytest.mark.filterwarnings("ignore:_NoneStep.value:DeprecationWarning")  # from within DVC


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
    command = "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $ENSEMBLAB_DEVICE > $DVC_STAGE"
    study = stub_study(tmp_path, stage("a", command) | stage("b", command))
    monkeypatch.setenv("ENSEMBLAB_DEVICE", "cuda:1")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert local_jobs(Resources(), this_machine("cuda:1")) == 1
    raise_failures(run_stages(study, Resources(per_gpu=2)))
    assert {(study.root / name).read_text() for name in "ab"} == {"1 PCI_BUS_ID cuda\n"}


@pytest.mark.parametrize(
    ("device", "listed", "message"),
    [
        ("cuda:4", None, "the last GPU is cuda:3"),
        ("cuda:1", "2", "only cuda:0 is visible"),
        ("cuda:1", "0,7", "only cuda:0 is visible"),
        ("cuda", "", "no GPU is visible"),
        ("gpu", None, "takes auto, cpu, cuda or cuda:N"),
    ],
)
def test_a_missing_gpu_is_refused_before_any_stage(gpus, tmp_path, monkeypatch, device, listed, message):
    study = stub_study(tmp_path, stage("a", "touch a"))
    monkeypatch.setenv("ENSEMBLAB_DEVICE", device)
    if listed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    with pytest.raises(UserError, match=message):
        run_stages(study, Resources())
    assert not (study.root / "a").exists()


def test_torch_counts_the_gpus_where_nvidia_smi_cannot(gpus, monkeypatch):
    gpus.write_text("#!/bin/sh\nexit 9\n")
    gpus.with_name("torch.py").write_text("class cuda:\n    device_count = lambda: 2\n")
    monkeypatch.setenv("PYTHONPATH", str(gpus.parent))
    assert this_machine("cuda:1").gpus == ("1",)
    with pytest.raises(UserError, match="the last GPU is cuda:1"):
        this_machine("cuda:2")


def test_a_jobs_device_and_warnings_are_shown_while_it_runs(tmp_path, monkeypatch):
    """Each job ends only once the driver has shown its last line."""
    command = (
        "printf 'x/%s: on' $DVC_STAGE; sleep 0.3; echo ' a CPU, 5 epochs'; echo 'warning: slow' >&2; echo epoch 1;"
        "echo x/$DVC_STAGE: runs eagerly;"
        "for i in $(seq 600); do test -e $DVC_STAGE && exit; sleep 0.1; done; exit 1"
    )
    study, shown = stub_study(tmp_path, stage("a", command) | stage("b", command)), []

    def say(_, text):
        shown.append(text)
        if text.endswith("runs eagerly"):
            (study.root / text[2]).touch()

    monkeypatch.setattr(Board, "say", say)
    raise_failures(run_stages(study, Resources(jobs=2)))
    assert sorted(text for text in shown if not text.startswith(("started", "finished"))) == [
        "warning: slow",
        *(f"x/{name}: {news}" for name in "ab" for news in ("on a CPU, 5 epochs", "runs eagerly")),
    ]


def test_workers_are_spread_over_the_gpus_and_share_the_cores(tmp_path, monkeypatch, gpus):
    meet = "touch $DVC_STAGE.here; for i in $(seq 600); do test $(ls *.here | wc -l) = 4 && break; sleep 0.1; done"
    command = f"{meet}; echo $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS > $DVC_STAGE"
    study = stub_study(tmp_path, {name: stage(name, command)[name] for name in "abcd"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    monkeypatch.setenv("ENSEMBLAB_DEVICE", "auto")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(placement, "cpu_count", lambda: 12)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 12)
    raise_failures(run_stages(study, Resources(per_gpu=2)))
    assert sorted((study.root / name).read_text() for name in "abcd") == ["1 3\n", "1 3\n", "3 3\n", "3 3\n"]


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
