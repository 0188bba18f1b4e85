import os

import pytest

# One thread a process: the suite runs a process on each core, and equal bits need equal thread counts.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"
for name in ("MLFLOW_TRACKING_URI", "DVC_ROOT", "ENSEMBLAB_TRACEBACK"):
    os.environ.pop(name, None)
os.environ["ENSEMBLAB_DEVICE"] = "cpu"


@pytest.fixture(autouse=True)
def private_download_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ENSEMBLAB_CACHE", str(tmp_path_factory.getbasetemp() / "downloads"))
