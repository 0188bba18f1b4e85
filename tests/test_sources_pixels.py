"""`fit` and `intensity`, from the files to the store and on to an export's predictions."""

import csv
import io
import json

import numpy as np
import pytest
import tifffile
from PIL import Image
from ruamel.yaml import YAML

from ensemblab.analysis.results import required_array
from ensemblab.config.specs import DataSpec
from ensemblab.data.store import read_about, read_data
from ensemblab.errors import UserError
from ensemblab.export.predictor import write_predictions
from ensemblab.export.write import export_run
from ensemblab.migrate.defaults import migrated_params
from ensemblab.migrate.upgrade import misreading
from ensemblab.plan.load import parse_params
from ensemblab.plan.planner import make_plan
from ensemblab.runs.folder import read_run
from ensemblab.sources.images import fit
from ensemblab.sources.prepare import prepare
from ensemblab.study import Study
from jobs import job_of, prepared, train
from studies import edit_params, make_study, tiny_params


@pytest.fixture(autouse=True)
def no_copies(monkeypatch):
    """These few stripes are all copies of each other, which would leave nothing to split."""
    monkeypatch.setattr("ensemblab.sources.related.COPY", -1)
    monkeypatch.setattr("ensemblab.sources.related.first_alike", lambda images: np.arange(len(images)))


def write(root, images):
    for name, pixels in images.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(root / name, pixels) if name.endswith("tif") else Image.fromarray(pixels).save(root / name)
    return root


def stored(source, **settings):
    study = Study.at(source.parent / "study")
    prepare(DataSpec(name="own", path=str(source), **{"size": 8, "validation": 0.0, **settings}), study)
    return read_data(study.data("own")), read_about(study.data("own"))


def halves(left, right, dtype="u2"):
    return np.array([[left, right]], dtype).repeat(8, 0).repeat(4, 1)


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_dim_16_bit_images_get_one_scaling_from_the_training_images(tmp_path, capsys, suffix):
    hot = halves(20, 120)
    hot[7, 7] = 65_535
    images = {"train/a/1": hot, "train/b/2": halves(60, 220), "test/a/3": halves(100, 250)}
    root = write(tmp_path / "scans", {f"{name}.{suffix}": pixels for name, pixels in images.items()})
    data, about = stored(root)
    assert data.info.intensity == (20, 220)
    assert data.train.images[:, 0, ::7, 0].tolist() == [[0, 128], [51, 255]]
    assert data.test.images[:, 0, ::7, 0].tolist() == [[102, 255]]
    assert not about.blank
    assert "blank" not in capsys.readouterr().err
    assert stored(root, intensity=[0, 255])[0].test.images[0, 0, ::7, 0].tolist() == [100, 250]


@pytest.mark.parametrize(
    ("white", "dtype", "intensity", "expected"),
    [(4095, "u2", None, 255), (0.5, "f4", None, 255), (32_768, "u2", None, 128), (32_768, "u2", "auto", 255)],
    ids=["12 bits", "floats", "16 bits", "16 bits, stretched"],
)
def test_by_default_only_images_that_use_much_of_16_bits_keep_that_range(tmp_path, white, dtype, intensity, expected):
    images = {f"{name}/1.tif": np.roll(halves(0, white, dtype), 2 * n) for n, name in enumerate(["train/a", "train/b"])}
    root = write(tmp_path / "scans", images | {"test/a/1.tif": halves(white, 0, dtype)})
    assert stored(root, intensity=intensity)[0].test.images[0, 0, ::7, 0].tolist() == [expected, 0]


def test_intensity_leaves_8_bit_images_alone_and_says_so(tmp_path, capsys):
    names = ("train/a/1.png", "train/b/2.png", "test/a/3.png")
    data, _ = stored(write(tmp_path / "photos", {name: halves(10, 90, "u1") for name in names}), intensity="auto")
    assert data.test.images[0, 0, ::7, 0].tolist() == [10, 90]
    assert "intensity changes nothing" in capsys.readouterr().err


def test_the_pages_of_a_stack_are_not_dropped_in_silence(tmp_path, capsys):
    flat = halves(10, 90, "u1")
    root = write(
        tmp_path / "scans", {"train/a/1.tif": flat, "train/b/2.tif": flat, "test/a/3.tif": np.stack([flat] * 8)}
    )
    assert stored(root)[1].stacks == ["test/a/3.tif"]
    assert "only the first is read" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["folder", "npz"])
def test_a_mark_at_one_end_is_cut_with_a_warning_and_kept_by_pad_and_squash(tmp_path, capsys, kind):
    strip = np.full((16, 48), 100, np.uint8)
    strip[:, :12] = 200
    if kind == "npz":
        np.savez(source := tmp_path / "strips.npz", train_images=[strip] * 4, train_labels=[0, 0, 1, 1])
    else:
        source = write(tmp_path / "strips", {f"{'ab'[n % 2]}/{n}.png": strip for n in range(4)})
    data, about = stored(source, size=12, fit="crop")
    assert (data.train.images.max(), len(about.cut)) == (100, 4)
    assert "set own_datasets.own.fit: pad or squash" in capsys.readouterr().err
    padded, squashed = (stored(source, size=12, fit=how)[0].train.images[0, ..., 0].copy() for how in ("pad", "squash"))
    assert (padded[:, 0].tolist(), padded[6, -1]) == ([0] * 4 + [200] * 4 + [0] * 4, 100)
    assert (squashed[:, 0].tolist(), squashed[6, -1]) == ([200] * 12, 100)
    assert "centre cut" not in capsys.readouterr().err


def test_new_studies_pad_and_earlier_ones_go_on_cropping(tmp_path):
    own = {name: {"path": str(tmp_path)} for name in ("other", "toy")}
    study = make_study(
        tmp_path.with_name("padded"), tiny_params(tmp_path, own_datasets=own, evaluate={"ood": ["other"]})
    )

    def stored_as(text):
        plan = make_plan(parse_params(YAML(typ="safe").load(text), study), study)
        return {(data.fit, str(data.intensity)) for data in plan.datasets}

    assert stored_as(study.params.read_text()) == {("pad", "None")}
    study.pin.unlink()  # as in 0.1
    assert stored_as(migrated_params(study)[0]) == {("crop", "None")}
    edit_params(study, own_datasets__toy__fit="squash", own_datasets__toy__intensity=[0, 9])
    assert stored_as(migrated_params(study)[0]) == {("squash", "[0.0, 9.0]")}


@pytest.mark.parametrize(
    ("recorded", "why"),
    [({}, "None"), ({"classes": ["1", "1.0", "2"]}, "'1.0' should not"), ({"intensity": None}, "no contrast")],
)
def test_an_upgrade_tells_which_prepared_data_was_misread(tmp_path, recorded, why):
    names = ("train/1/a.tif", "train/1.0/b.tif", "train/2/c.tif", "test/2/d.tif")
    root = write(tmp_path / "scans", {name: np.roll(halves(0, 4095), 2 * n) for n, name in enumerate(names)})
    info, study = stored(root)[0].info, Study.at(tmp_path / "study")
    (study.data("own") / "arrays/info.json").write_text(info.model_copy(update=recorded).model_dump_json())
    assert why in str(misreading(study, DataSpec(name="own", path=str(root))))


def test_a_sliver_is_padded_to_at_least_one_row():
    assert fit(Image.new("L", (1000, 1), 9), (8, 8, 1), "pad").sum() == 8 * 9


@pytest.mark.parametrize("value", ["Auto", [5, 5], [9, 1], [1], 4095, [0, "x"]])
def test_a_wrong_intensity_gets_one_message(tmp_path, value):
    params = tiny_params(tmp_path)
    params["own_datasets"]["toy"]["intensity"] = value
    with pytest.raises(UserError, match=r"1 problem:\n  own_datasets.toy.intensity: should be auto, or two numbers"):
        parse_params(params, Study.at(tmp_path.parent / "study"))


def test_an_export_reads_files_as_its_training_data_was_read(tmp_path):
    rng = np.random.default_rng(0)
    images = {f"{'ab'[n % 2]}/{n}.tif": rng.integers(0, 100 + 100 * (n % 2), (8, 24), np.uint16) for n in range(20)}
    root = write(tmp_path / "scans", images)
    own = {"toy": {"path": str(root), "size": 12, "fit": "pad", "intensity": [0, 200]}}
    study = make_study(tmp_path / "study", tiny_params(root, own_datasets=own))
    plan = prepared(study)
    train(study, plan, job := job_of(plan, "sgd"))
    export_run(study, job.name, tmp_path / "model")
    kept = json.loads((tmp_path / "model" / "model.json").read_text())["preprocessing"]
    assert (kept["fit"], kept["intensity"]) == ("pad", [0, 200])
    tested = [root / name for name in read_about(study.data("toy")).test_names]
    write_predictions(tmp_path / "model", tested, 1, output := io.StringIO())
    odds = np.exp(required_array(read_run(study.run(job.name)), "test_logits"))
    predicted = [float(row["probability"]) for row in csv.DictReader(output.getvalue().splitlines())]
    assert predicted == pytest.approx(odds.max(1) / odds.sum(1), abs=1e-4)
