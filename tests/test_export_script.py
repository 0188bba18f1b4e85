"""The script that an export ships, and its temperature."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from imagecodecs import png_encode
from mlflow.pyfunc import load_model
from PIL import Image, ImageCms
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from ensemblab import load_export
from ensemblab.analysis.results import collect_results
from ensemblab.errors import UserError
from ensemblab.export.classify import write_csv
from ensemblab.export.predictor import write_predictions
from ensemblab.export.write import export_run
from ensemblab.runs.folder import read_run
from ensemblab.runs.planned import read_planned
from jobs import train_all
from studies import make_study, tiny_params
from test_sources_files import HEIC

OWN_METHOD = """
from torch import nn
from ensemblab import Method

class Bounded(Method):
    def build(self, network):
        return nn.Sequential(network, nn.Softsign())
"""
# Each fit is a data set, and exports another kind of result.
RUNS = {"crop": "crop/cnn/plain/seed1", "pad": "pad/cnn/deep_ensemble", "squash": "squash/cnn/mine/seed1"}
WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def blotches(rng, height, width, channels):
    coarse = rng.integers(0, 256, (channels, 5, 4), np.uint8)
    smooth = np.dstack([Image.fromarray(plane).resize((width, height)) for plane in coarse])
    return (smooth + rng.normal(0, 9, smooth.shape)).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for height, width in [(1, 1), (1, 40), (7, 5), (12, 12), (33, 101), (403, 211)]:
        Image.fromarray(blotches(rng, height, width, 3)).save(folder / f"{height}x{width}.jpg")
    rgba = Image.fromarray(blotches(rng, 37, 58, 4))
    rgb, deep = rgba.convert("RGB"), np.array(rgba, np.uint16) * 15 + 7
    exif = Image.Exif()
    for orientation in range(1, 10):
        exif[0x0112] = orientation
        for suffix in ("jpg", "png", "tif", "webp"):
            rgb.save(folder / f"turned{orientation}.{suffix}", exif=exif)
    for mode, suffixes in {"RGBA": "png webp tif", "LA": "png", "L": "jpg tif", "1": "png tif", "CMYK": "jpg"}.items():
        for suffix in suffixes.split():
            rgba.convert(mode).save(folder / f"{mode}.{suffix}")
    rgb.quantize(8).save(folder / "palette.gif", transparency=2)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    rgb.save(folder / "profile.jpg", icc_profile=swapped)
    rgb.save(folder / "damaged profile é.png", icc_profile=b"nonsense")
    shutil.copy(HEIC, folder)
    for name, values in {"grey": deep[..., 0], "rgb": deep[..., :3], "rgba": deep * np.uint16([1, 1, 1, 17])}.items():
        (folder / f"deep {name}.png").write_bytes(png_encode(values.copy()))
    Image.fromarray(deep[..., 0] * 17).save(folder / "deep.pgm")
    tifffile.imwrite(folder / "deep grey.tif", deep[..., 0], photometric="miniswhite")
    tifffile.imwrite(folder / "deep rgb.tif", deep[..., :3], extratags=[(0x0112, "H", 1, 6)], iccprofile=swapped)
    planes = deep[..., :3].transpose(2, 0, 1)
    tifffile.imwrite(folder / "deep planes.tif", planes, photometric="rgb", planarconfig="separate")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The study, its plan, and the folder with an export for each fit."""
    folder, rng = tmp_path_factory.mktemp("fits"), np.random.default_rng(1)
    for index in range(90):
        label = index % 3 if index % 4 else rng.integers(3)  # some are wrong, which a temperature needs
        pixels = blotches(rng, 16, 24, 3) // 2
        pixels[..., index % 3] += 100
        (home := folder / "data" / ["cat", "=1+1", "größe, x"][label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(home / f"{index}.png")
    own = {fit: {"path": str(folder / "data"), "size": 12, "fit": fit, "validation": 0.4} for fit in RUNS}
    own["pad"]["intensity"], own["squash"]["validation"] = [100, 3000], 0.0
    params = tiny_params(folder, own_datasets=own, seeds=[1, 2])
    params["models"]["cnn"] |= {"resize": 17, "crop": 14, "batch_size": 16}
    arms = {"plain": {}, "mine": {"method": "mine:Bounded"}}
    params["compare"] = {"datasets": list(RUNS), "models": ["cnn"], "arms": arms}
    study = make_study(folder / "study", {key: params[key] for key in params.keys() - {"ine", "ste", "transfer"}})
    (study.methods / "mine.py").write_text(OWN_METHOD)
    plan = train_all(study)
    for fit, name in RUNS.items():
        export_run(study, name, folder / fit, onnx=fit == "pad")
    return study, plan, folder


def script(model, *arguments):
    absent = "ensemblab timm torchvision mlflow " + ("torch" if (model / "model.onnx").exists() else "onnxruntime")
    command = [sys.executable, "-c", WITHOUT, absent, model / "classify.py", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)


@pytest.mark.parametrize(("fit", "flags"), [("crop", []), ("pad", ["--calibrated"])])
def test_the_script_agrees_with_predict_where_ensemblab_cannot_be_imported(exported, photos, tmp_path, fit, flags):
    model = exported[2] / fit
    (tmp_path / "empty.jpg").touch()
    done = script(model, *flags, tmp_path, photos[0].parent)
    assert (done.returncode, done.stderr.splitlines()[-1].split(":")[0].strip()) == (1, str(tmp_path / "empty.jpg"))
    write_predictions(model, photos, 1, output := io.StringIO(), calibrated="--calibrated" in flags)
    found, expected = (pd.read_csv(io.StringIO(text)) for text in (done.stdout, output.getvalue()))
    pd.testing.assert_frame_equal(found, expected, atol=1e-5, rtol=0)
    assert set(found.label) > {"'=1+1"}
    stated = json.loads((model / "model.json").read_bytes())["preprocessing"]
    assert [stated[key] for key in ("fit", "fit_filter", "resize_filter")] == [fit, "bicubic", "bilinear"]


def test_labels_and_paths_stay_text_in_a_spreadsheet_and_numbers_stay_numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("=a.png", os.fsdecode(b"\xe9.png")):
        Image.new("L", (4, 4)).save(name)
    stated = {"shape": (4, 4, 1), "fit": "pad", "intensity": None}
    model = {"classes": ["-1", "+2.5", "-1+A1", "@a", "\t=1"], "preprocessing": stated}
    write_csv([Path()], model, lambda images: [np.zeros((len(images), 5))], 5, output := io.StringIO())
    rows = pd.read_csv(io.StringIO(output.getvalue()), dtype=str)
    assert rows.label[:5].tolist() == ["-1", "+2.5", "'-1+A1", "'@a", "'\t=1"]
    assert rows.path[::5].tolist() == ["./=a.png", r"\xe9.png"]


def test_the_script_refuses_a_damaged_program_and_what_the_export_lacks(exported, photos, tmp_path):
    for name in ("classify.py", "model.json", "model.pt2"):
        (tmp_path / name).write_bytes((exported[2] / "squash" / name).read_bytes() + b"\n")
    for flags, cause in [([], "model.pt2 is damaged"), (["--onnx"], "no model.onnx"), (["--calibrated"], "no valid")]:
        done = script(tmp_path, *flags, photos[0])
        assert (done.returncode, done.stdout, cause in done.stderr) == (1, "", True)


@pytest.mark.parametrize(("fit", "seeds"), [("crop", [1]), ("pad", [1, 2])])
def test_the_temperature_is_the_best_on_validation_images_and_the_reports(exported, fit, seeds):
    study, plan, folder = exported
    runs = [read_run(study.run(f"{fit}/cnn/plain/seed{seed}")) for seed in seeds]

    def scaled(split, temperature):
        mean = np.mean([softmax(run.array(f"{split}_logits").astype(float), -1) for run in runs], 0)
        return log_softmax(np.log(mean) / temperature, -1)

    def nll(split, temperature):
        return -np.take_along_axis(scaled(split, temperature), runs[0].array(f"{split}_labels")[:, None], 1).mean()

    model = load_export(str(folder / fit), calibrated=True)
    temperature = json.loads((folder / fit / "model.json").read_bytes())["temperature"]
    assert temperature == pytest.approx(minimize_scalar(lambda t: nll("val", t), bounds=(0.01, 100)).x, rel=1e-3)
    assert abs(temperature - 1) > 0.05
    reported = {result.run: result.nll_scaled for result in collect_results(plan, read_planned(study, plan))}
    assert nll("test", temperature) == pytest.approx(reported[RUNS[fit]], abs=1e-5)
    images = np.load(study.data(fit) / "arrays" / "test_images.npy")
    np.testing.assert_allclose(model(torch.tensor(images)).log_softmax(-1), scaled("test", temperature), atol=1e-4)
    served = load_model(str(folder / fit / "mlflow"))
    for params, used in (({"calibrated": True}, temperature), (None, 1)):
        np.testing.assert_allclose(served.predict(images, params), np.exp(scaled("test", used)), atol=1e-4)


def test_no_temperature_is_fitted_on_test_images(exported, photos):
    with pytest.raises(UserError, match="no temperature: its data set had no validation images"):
        write_predictions(exported[2] / "squash", photos, 1, io.StringIO(), calibrated=True)
