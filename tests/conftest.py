import os
import shutil

import pytest

# One thread a process: the suite runs a process on each core, and equal bits need equal thread counts.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
for name in ("MLFLOW_TRACKING_URI", "DVC_ROOT", "ENSEMBLAB_TRACEBACK"):
    os.environ.pop(name, None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a thousand stages would compile the package again
os.environ["ENSEMBLAB_DEVICE"] = "cpu"


@pytest.fixture(autouse=True)
def private_download_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ENSEMBLAB_CACHE", str(tmp_path_factory.getbasetemp() / "downloads"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A study with one finished run of every method, and its plan. Tests that change it take a copy."""
    from jobs import every_family, train_all
    from studies import make_study, write_npz

    folder = tmp_path_factory.mktemp("trained")
    study = make_study(folder / "a study", every_family(write_npz(folder / "toy.npz")))
    return study, train_all(study)


@pytest.fixture
def copied(trained, tmp_path):
    from ensemblab.study import Study

    study, plan = trained
    return Study.at(shutil.copytree(study.root, tmp_path / "a copy", ignore=shutil.ignore_patterns(".ensemblab"))), plan
