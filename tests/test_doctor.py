"""`ensemblab doctor`, on two methods and the smallest networks."""

import re
import sys

import pytest
import torch
from typer.testing import CliRunner

from ensemblab.cli.app import app
from ensemblab.doctor import checks, speed
from ensemblab.methods import built_in
from ensemblab.studies import estimate
from ensemblab.studies.scaffold import presets
from ensemblab.study import Study
from ensemblab.training import executor
from ensemblab.training.device import Runtime
from ensemblab.training.optimizer import Optimizer
from tape import Tapes

EXACT = Runtime(torch.device("cpu"), "float32")


def test_it_prints_its_three_tables_without_dvc_or_mlflow_and_leaves_no_file(tmp_path, monkeypatch):
    for name in [name for name in ("dvc", "mlflow", *sys.modules) if name.partition(".")[0] in ("dvc", "mlflow")]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checks, "built_in", lambda: {name: built_in()[name] for name in ("plain", "ste_dropout")})
    monkeypatch.setattr(speed, "presets", lambda: {"default": presets()["default"]})
    monkeypatch.setattr(speed, "NETWORKS", ["small-cnn"])
    monkeypatch.setattr(speed, "SECONDS", 0.01)
    monkeypatch.setattr(estimate, "ENOUGH", 0.01)
    result = CliRunner().invoke(app, ["doctor"], catch_exceptions=False)
    for line in (r"plain, killed +\| eager .*\| ok", r"small-cnn +\| 128 +(\| [\d,.]+ +){3}", r"default .*\d (min|h) "):
        assert re.search(rf"(?m)^\| {line}", result.output), result.output
    assert (result.exit_code, result.output.splitlines()[-1]) == (0, "All 4 checks passed.")
    assert not list(tmp_path.iterdir())


def test_a_failed_check_fails_the_command(monkeypatch):
    monkeypatch.setattr(checks, "check_methods", lambda _: [("swa", "eager", "-", "-", "it left no checkpoint")])
    result = CliRunner().invoke(app, ["doctor", "--no-timing"])
    assert (result.exit_code, str(result.exception)[:25]) == (1, "These checks failed: swa.")


@pytest.mark.parametrize("method", built_in())
def test_every_built_in_method_can_be_set_up_and_agrees_with_float32_in_fp16(method):
    runtimes = Runtime(torch.device("cpu"), "fp16"), EXACT
    found, expected = (checks._first_step(checks.job_of(method, batch_size=8), each, True) for each in runtimes)
    assert executor.beyond_rounding(found.errors(expected), "fp16") is None


def refuse(_step):
    raise RuntimeError("refused")


@pytest.mark.parametrize(
    ("owner", "name", "fault", "result"),
    [
        (executor, "capture_cuda_graphs", Tapes(), "ok"),
        (executor, "capture_cuda_graphs", refuse, "runs eagerly, without a CUDA graph, because capturing its step"),
        (Optimizer, "load_state_dict", lambda *_: None, "resuming changed its logits by"),
        (Optimizer, "backward", lambda self, loss: (loss * (2**15 if self.scaling else 1)).backward(), "its gradient"),
        (Optimizer, "load_state_dict", lambda *_: 1 / 0, "ZeroDivisionError: division by zero"),
    ],
)
def test_a_planted_fault_is_named(monkeypatch, owner, name, fault, result):
    monkeypatch.setattr(Runtime, "captures", owner is executor)
    monkeypatch.setattr(owner, name, fault)
    fast = Runtime(torch.device("cpu"), "fp16") if name == "backward" else EXACT
    assert checks._row("plain", checks.job_of("plain"), fast, EXACT)[-1].startswith(result)


def test_a_presets_time_is_its_images_at_the_measured_speed(tmp_path, monkeypatch):
    monkeypatch.setattr(estimate, "_seconds_an_image", lambda *_: (1e-4, 0.0, 0))
    found = {name: rest for name, *rest in speed.time_presets(estimate.Stopwatch(Study.at(tmp_path)), EXACT)}
    assert found.keys() == presets().keys()
    assert found["ine-cifar"] == ["240", f"{30_550 * 50_000 * 1e-4 / 3600:.1f} h"]  # the counts that the preset states
