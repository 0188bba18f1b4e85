"""Backbones with unusual classifiers, from a study's parameters to an export."""

import numpy as np
import pytest
import torch

from ensemblab.data.store import read_data
from ensemblab.export.predictor import Predictor, read_description
from ensemblab.export.write import export_run
from ensemblab.runs.folder import read_run
from jobs import job_of, prepared, train
from studies import edit_params


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("deit_tiny_distilled_patch16_224", {"depth": 1, "embed_dim": 12}),
        ("resnetv2_18", {"layers": [1], "channels": [16]}),
    ],
    ids=["two heads", "convolution"],
)
def test_a_split_backbone_trains_and_its_export_gives_its_logits(copied, tmp_path, name, args):
    study, _ = copied
    tuned = {"arch": f"timm/{name}", "args": args, "weights": "random", "epochs": 2, "lr": 1e-3, "resize": 32}
    edit_params(study, models__tuned=tuned)
    plan = prepared(study)
    for method in ("l2sp_teacher", "ine_l2sp"):
        train(study, plan, job := job_of(plan, method))
    export_run(study, job.name, tmp_path / "model")
    predictor = Predictor(read_description(tmp_path / "model"), tmp_path / "model")
    logits = predictor(torch.tensor(np.array(read_data(study.data("toy")).test.images))).detach()
    np.testing.assert_allclose(logits, read_run(study.run(job.name)).array("test_members").mean(0), atol=1e-4)
