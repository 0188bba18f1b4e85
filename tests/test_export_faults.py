"""A failed export says why, leaves nothing, and loses nothing."""

import errno
import io
import os
import resource
import shutil
import sys
from pathlib import Path

import pytest

from ensemblab import load_export
from ensemblab.errors import UserError
from ensemblab.export.predictor import write_predictions
from ensemblab.export.write import export_run
from ensemblab.runs.folder import weights_file
from jobs import job_of, prepared, train
from studies import edit_params

SGD, PAIR = "toy/cnn/sgd/seed1", "toy/cnn/ine_plus_plus-plain/seed1"
BRANCHING = """
from torch import nn

class Finite(nn.Module):
    def forward(self, x):
        return x if x.isfinite().all() else x.nan_to_num()

def mine(classes):
    return nn.Sequential(Finite(), nn.Flatten(), nn.Linear(432, classes))
"""


def flip_a_bit(path):
    """The lowest of a weight, so that the file loads and the logits hardly move."""
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.unlink()
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [flip_a_bit, Path.unlink])
@pytest.mark.parametrize(
    ("name", "member", "weights"), [("toy/cnn/deep_ensemble", "sgd/seed2", "final"), (PAIR, "swa/seed1", "epoch3")]
)
def test_a_damaged_or_missing_second_member_is_named_with_its_stage(copied, tmp_path, name, member, weights, harm):
    study, _ = copied
    edit_params(study, seeds=[1, 2])
    plan = prepared(study)
    job = train(study, plan, next(job for job in plan.jobs if job.name == f"toy/cnn/{member}")).job
    harm(weights_file(study.run(job.name), weights))
    with pytest.raises(
        UserError, match=rf"{member}/weights/{weights}.safetensors is (damaged|missing).*--force {job.name}"
    ):
        export_run(study, name, tmp_path / "new" / "model")
    assert not (tmp_path / "new").exists()


def test_weights_are_checked_again_when_an_export_is_loaded(trained, tmp_path):
    (tmp_path / "model" / ".unfinished-export-killed").mkdir(parents=True)
    export_run(trained[0], PAIR, tmp_path / "model")
    assert not list(tmp_path.glob("model/.*"))
    flip_a_bit(tmp_path / "model" / "member1.safetensors")
    with pytest.raises(UserError, match=r"member1\.safetensors is damaged"):
        write_predictions(tmp_path / "model", [tmp_path / "model" / "model.json"], 1, io.StringIO())
    (tmp_path / "model" / "member0.safetensors").unlink()
    with pytest.raises(UserError, match=r"member0\.safetensors is missing"):
        load_export(tmp_path / "model")


@pytest.mark.parametrize("share", [0.5, 1.0])
def test_a_write_that_fails_in_the_weights_or_the_program_leaves_the_folder_as_it_was(trained, tmp_path, share):
    size = weights_file(trained[0].run(SGD), "final").stat().st_size
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * size), before[1]))
    try:
        with pytest.raises(UserError, match=r"Nothing was exported.*File too large"):
            export_run(trained[0], SGD, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert list(tmp_path.iterdir()) == []


def test_a_disk_that_fills_at_the_very_end_is_named_and_gets_its_space_back(trained, tmp_path, monkeypatch):
    rename = Path.rename

    def full(path, target):
        if path.name == "model.json":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", full)
    with pytest.raises(UserError, match=r"Nothing was exported.*No space left"):
        export_run(trained[0], SGD, tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


def test_a_file_that_appears_in_the_folder_meanwhile_is_kept(trained, tmp_path, monkeypatch):
    copy = shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda *a, **k: ((tmp_path / "model.json").write_text("?"), copy(*a, **k)))
    with pytest.raises(UserError, match="not an empty folder"):
        export_run(trained[0], SGD, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["?"]


def test_onnx_without_its_packages_names_them(trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UserError, match="`pip install onnxscript`"):
        export_run(trained[0], SGD, tmp_path / "model", onnx=True)


def test_a_network_that_branches_on_its_data_is_refused(copied, tmp_path):
    study, _ = copied
    (study.networks / "branching.py").write_text(BRANCHING)
    edit_params(study, models__cnn={"arch": "branching:mine", "epochs": 5, "lr": 0.01})
    plan = prepared(study)
    train(study, plan, job_of(plan, "sgd"))
    with pytest.raises(UserError, match=f"torch.export cannot trace {SGD} .*data-dependent"):
        export_run(study, SGD, tmp_path / "model")
    assert not (tmp_path / "model").exists()
