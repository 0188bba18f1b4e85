import csv
import io
import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import chdir

import numpy as np
import psutil
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.special import softmax
from typer.testing import CliRunner

from ensemblab.cli.app import app
from ensemblab.data.store import read_data
from ensemblab.errors import UserError
from ensemblab.export.predictor import write_predictions
from ensemblab.export.write import export_run
from ensemblab.runs.folder import read_run
from jobs import job_of, prepared, train
from studies import edit_params, environment, run

INE = "toy/cnn/ine-plain/seed1"
WITHOUT_ENSEMBLAB = """
import sys; sys.modules["ensemblab"] = sys.modules["timm"] = None
import numpy, torch
images = torch.from_numpy(numpy.load(sys.argv[1]))
for folder in sys.argv[2:]:
    program = torch.export.load(folder + "/model.pt2").module()
    numpy.save(folder + "/logits.npy", torch.cat([program(part) for part in images.split([1, 2, 45])]).detach())
"""
OWN_NETWORK = """
from torch import nn

class Mine(nn.Module):
    def __init__(self, classes, hidden):
        super().__init__()
        self.conv, self.hidden, self.out = nn.Conv2d(3, 4, 3), nn.Linear(400, hidden), nn.Linear(hidden, classes)

    def forward(self, x):
        x = self.conv(x).relu()
        return self.out(self.hidden(x.view(x.size(0), -1)).relu())
"""


def logits_of(study, name, kind="logits"):
    return read_run(study.run(name)).array(f"test_{kind}")


def exported_logits(study, folders):
    images = study.data("toy") / "arrays" / "test_images.npy"
    subprocess.run([sys.executable, "-c", WITHOUT_ENSEMBLAB, images, *folders], check=True)
    return [np.load(folder / "logits.npy") for folder in folders]


@pytest.fixture(scope="module")
def model(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "my model"
    with chdir(trained[0].root):
        assert CliRunner().invoke(app, ["export", INE, str(folder)]).exit_code == 0
    return folder


def test_programs_reproduce_their_runs_logits_at_any_batch_size_without_ensemblab(copied, tmp_path):
    study, _ = copied
    (study.networks / "mine.py").write_text(OWN_NETWORK)
    edit_params(
        study,
        models__tuned={"arch": "timm/resnet18", "weights": "random", "epochs": 2, "lr": 1e-3, "resize": 20, "crop": 16},
    )
    edit_params(study, models__lenet={"arch": "mine:Mine", "args": {"hidden": 9}, "epochs": 1, "lr": 0.01})
    plan = prepared(study)
    for method in ("l2sp_teacher", "ine_l2sp", "ste_dropconnect"):
        train(study, plan, job_of(plan, method))
    names = [job_of(plan, method).name for method in ("ine_l2sp", "ste_dropconnect", "fge")]
    folders = [tmp_path / name for name in ("resnet", "own", "fge", "plus_plus")]
    for name, folder in zip([*names, "toy/cnn/ine_plus_plus-plain/seed1"], folders, strict=True):
        export_run(study, name, folder)
    *singles, plus_plus = exported_logits(study, folders)
    for name, logits in zip(names[:2], singles, strict=False):
        np.testing.assert_allclose(logits, logits_of(study, name), atol=1e-4)
    np.testing.assert_allclose(softmax(singles[2], -1), softmax(logits_of(study, names[2]), -1), atol=1e-5)
    pair = [softmax(logits_of(study, "toy/cnn/ine_plus-plain/seed1", kind), -1) for kind in ("logits", "teacher")]
    np.testing.assert_allclose(softmax(plus_plus, -1), np.mean(pair, 0), atol=1e-5)

    stock = timm.create_model("resnet18", num_classes=3)
    stock.load_state_dict(load_file(folders[0] / "model.safetensors"))
    stated = json.loads((folders[0] / "model.json").read_text())["preprocessing"]
    images = torch.tensor(np.array(read_data(study.data("toy")).test.images)).permute(0, 3, 1, 2) / 255
    images = torch.nn.functional.interpolate(images, 20, mode="bilinear", antialias=True)[..., 2:18, 2:18]
    images = (images - torch.tensor(stated["mean"])[:, None, None]) / torch.tensor(stated["std"])[:, None, None]
    np.testing.assert_allclose(stock.eval()(images).detach(), logits_of(study, names[0]), atol=1e-3)


def test_predict_gives_the_runs_probabilities_and_names_unreadable_files_at_the_end(trained, model, tmp_path):
    study, _ = trained
    (tmp_path / "sub").mkdir()
    for name, image in zip(["a é.PNG", "sub/b.bmp"], read_data(study.data("toy")).test.images, strict=False):
        Image.fromarray(image).save(tmp_path / name)
    (tmp_path / "Thumbs.db").write_text("clutter")
    (tmp_path / "empty.jpg").touch()
    output = io.StringIO()
    with pytest.raises(OSError, match=r"(?s)1 of 3 images.*empty.jpg"):
        write_predictions(model, [tmp_path], 1, output)
    rows, expected = list(csv.DictReader(output.getvalue().splitlines())), softmax(logits_of(study, INE)[:2], -1)
    assert [int(row["label"]) for row in rows] == expected.argmax(-1).tolist()
    assert [float(row["probability"]) for row in rows] == pytest.approx(expected.max(-1), abs=1e-5)
    done = CliRunner().invoke(app, ["predict", str(model), str(tmp_path / "sub"), "--top", "2"])
    assert (done.exit_code, len(done.stdout.splitlines())) == (0, 3)


def test_the_mlflow_model_answers_under_mlflow_models_serve(trained, model, tmp_path):
    study, _ = trained
    moved = shutil.copytree(model / "mlflow", tmp_path / "elsewhere")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        "mlflow",
        "models",
        "serve",
        "-m",
        moved,
        "--env-manager",
        "local",
        "--host",
        "127.0.0.1",
        "-p",
        str(port),
    ]
    server = psutil.Popen(command, cwd=tmp_path, env=environment())
    try:
        while socket.socket().connect_ex(("127.0.0.1", port)):
            assert server.poll() is None
            time.sleep(0.2)
        body = json.dumps({"inputs": read_data(study.data("toy")).test.images[:3].tolist()}).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"}
        )
        answer = json.load(urllib.request.urlopen(request))
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()
    np.testing.assert_allclose(answer["predictions"], softmax(logits_of(study, INE)[:3], -1), atol=1e-5)


def test_export_refuses_an_unknown_run_and_a_folder_in_use(trained, model, tmp_path):
    with pytest.raises(UserError, match=f"The nearest are: {INE}"):
        export_run(trained[0], "toy/cnn/ine-plan/seed1", tmp_path / "new")
    with pytest.raises(UserError, match="not an empty folder"):
        export_run(trained[0], INE, model)
    assert not list(tmp_path.iterdir())


def test_export_refuses_a_network_whose_code_changed_since_it_trained(copied, tmp_path):
    study, _ = copied
    (study.networks / "edited.py").write_text(OWN_NETWORK)
    edit_params(study, models__cnn={"arch": "edited:Mine", "args": {"hidden": 9}, "epochs": 2, "lr": 0.01})
    plan = prepared(study)
    train(study, plan, job_of(plan, "sgd"))
    (study.networks / "edited.py").write_text(OWN_NETWORK.replace("relu", "sigmoid"))
    done = run(study, "ensemblab", "export", "toy/cnn/sgd/seed1", tmp_path / "model", check=False)
    assert "no longer gives the logits" in done.stdout
    assert not (tmp_path / "model").exists()
