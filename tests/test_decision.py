"""A recall or a coverage: set on images of its own, reported for the test images, and carried into every export."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest

from ensemblab import load_export
from ensemblab.analysis import recommendation
from ensemblab.config.sections import Decision
from ensemblab.data.store import read_data
from ensemblab.errors import UserError
from ensemblab.export.predictor import write_predictions
from ensemblab.export.write import export_run
from ensemblab.plan.load import load_params
from ensemblab.report.build import build_report
from ensemblab.runs.folder import read_run
from ensemblab.runs.planned import Member
from ensemblab.schedule.phases import train_phase
from ensemblab.schedule.placement import Resources
from jobs import prepared, tune_and_train
from studies import edit_params, make_study, write_npz
from synthetic import finished_study, params, rewrite
from test_frozen import frozen_params
from test_splits import picture


@pytest.mark.parametrize("asked", [{"recall": {"dog": 0.9}}, {"coverage": 0.9}], ids=["recall", "coverage"])
def test_the_target_is_met_on_average_from_few_images(tmp_path, asked):
    """19 images put the threshold at the second lowest score, which 18 in 20 new ones reach."""
    study, plan = finished_study(tmp_path, params(seeds=[1], ine={}, compare={"datasets": ["toy"], "models": ["cnn"]}))
    rng, job, reached = np.random.default_rng(0), plan.jobs[0], []
    for _ in range(150):
        arrays = {}
        for split, count in (("calibration", 19), ("test", 200)):
            arrays[f"{split}_labels"] = np.ones(count, np.int64)
            arrays[f"{split}_logits"] = rng.normal(size=(count, 3)).astype("f4")
        rewrite(study, job.name, arrays)
        found = recommendation.tested(Decision(**asked), [Member.whole(job)], {job.name: read_run(study.run(job.name))})
        reached.append(found.reached)
    assert np.mean(reached) == pytest.approx(0.9, abs=0.015)
    assert found.interval == pytest.approx(binomtest(round(200 * found.reached), 200).proportion_ci())


@pytest.fixture(scope="module")
def decided(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decided")
    data = write_npz(folder / "toy.npz", 900, 240, classes=6, size=8)
    with np.load(data) as arrays:  # a class is more than one brightness, so that the model has doubts
        np.savez(data, **{k: v // 2 if "labels" in k else v for k, v in dict(arrays).items()})
    model = {"arch": "small-cnn", "args": {"width": 2}, "weights": "random", "frozen": True, "epochs": 1}
    study = make_study(folder / "study", frozen_params(data, model, decision={"recall": {1: 0.95}, "calibration": 0.3}))
    tune_and_train(study)
    return study


def test_calibration_images_come_out_of_training_and_leave_the_other_splits(decided, tmp_path):
    without = make_study(tmp_path / "study", frozen_params(load_params(decided).own_datasets["toy"].path))
    prepared(without)
    before, after = (pd.read_csv(each.data("toy") / "about" / "splits.csv").split for each in (without, decided))
    assert set(zip(before, after, strict=True)) - {(s, s) for s in before} == {("train", "calibration")}
    data = read_data(decided.data("toy"))
    assert (len(data.train), len(data.calibration)) == (473, 202)


def test_adding_images_moves_none_into_or_out_of_calibration(tmp_path):
    def places(numbers):
        for number in numbers:
            (folder := tmp_path / "photos" / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
            picture(number, 16).save(folder / f"image-{number**3}.png")
        prepared(study)
        return pd.read_csv(study.data("toy") / "about" / "splits.csv").set_index("path").split

    study = make_study(tmp_path / "study", frozen_params(tmp_path / "photos", decision={"coverage": 0.8}))
    before, after = places(range(100)), places(range(100, 200))
    assert after[before.index].equals(before)
    assert [(each == "calibration").sum() for each in (before, after)] == pytest.approx([9, 18], abs=1)


def test_a_sources_own_validation_split_gives_half_and_groups_stay_whole(tmp_path):
    rows = []
    for number in range(120):
        picture(number, 16).save(tmp_path / f"p{number**3}.png")
        rows.append((f"p{number**3}.png", "ab"[number // 2 % 2], number // 2, ("train", "val", "test")[number // 40]))
    table = pd.DataFrame(rows, columns=["path", "label", "patient", "split"])
    table.to_csv(tmp_path / "labels.csv", index=False)
    study = make_study(tmp_path / "study", frozen_params(tmp_path / "labels.csv", decision={"coverage": 0.8}))
    prepared(study)
    table["place"] = table.path.map(pd.read_csv(study.data("toy") / "about" / "splits.csv").set_index("path").split)
    assert table.place.value_counts().to_dict() == {"train": 40, "test": 40, "val": 20, "calibration": 20}
    assert table.groupby("patient").place.nunique().max() == 1


@pytest.mark.parametrize("asked", [{"recall": {1: 0.95}}, {"coverage": 0.97}], ids=["recall", "coverage"])
def test_every_form_of_the_export_decides_as_the_report_says(decided, tmp_path, asked):
    import mlflow.pyfunc
    import onnxruntime

    edit_params(decided, decision=asked | {"calibration": 0.3})
    plan, trained = tune_and_train(decided)
    assert trained == []  # another target retrains nothing
    build_report(decided, plan)
    export_run(decided, "best", folder := tmp_path / "model", onnx=True)
    test = read_data(decided.data("toy")).test
    images = np.array(test.images)
    expected = (model := load_export(folder, calibrated=True)).decide(torch.tensor(images)).numpy()
    assert (expected != np.eye(3, dtype=bool)[model(torch.tensor(images)).argmax(1)]).any()
    for found in (
        torch.export.load(folder / "model.pt2").module()(torch.tensor(images))[1].numpy(),
        onnxruntime.InferenceSession(folder / "model.onnx").run(["decision"], {"images": images})[0],
        mlflow.pyfunc.load_model(str(folder / "mlflow")).predict(images)["decision"],
    ):
        np.testing.assert_array_equal(found, expected)

    reported = json.loads((decided.reports / "best.json").read_bytes())["toy"]["decision"]
    hits = expected[range(240), test.labels][test.labels == 1 if "recall" in asked else ...]
    assert (reported["reached"], reported["labels_per_image"]) == pytest.approx((hits.mean(), expected.sum() / 240))
    assert f"{hits.mean():.1%} (" in (decided.reports / "index.html").read_text(encoding="utf-8")

    for index, (image, label) in enumerate(zip(images, test.labels, strict=True)):
        (tmp_path / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "photos" / str(label) / f"{index}.png")
    write_predictions(folder, [tmp_path / "photos"], 1, printed := io.StringIO())
    script = subprocess.run(
        [sys.executable, folder / "classify.py", tmp_path / "photos"], capture_output=True, text=True, check=True
    )
    assert f"{hits.mean():.1%}" in script.stderr  # a labelled folder is scored
    for text in (printed.getvalue(), script.stdout):
        said = {
            int(Path(row["path"]).stem): json.loads(row.get("set") or f'["{row["label"]}"]')
            for row in csv.DictReader(text.splitlines())
        }
        assert [sorted(map(int, said[index])) for index in range(240)] == [
            np.flatnonzero(row).tolist() for row in expected
        ]


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"recall": {"cat": 0.9}}, "there is no class `cat`. The classes are: 0, 1, 2"),
        ({"recall": {0: 0.95}}, "needs at least 19 calibration images of `0`, and there are [34]"),
        ({"recall": {0: 0.9}, "coverage": 0.9}, "takes either"),
        ({"coverage": 95}, "decision.coverage"),
    ],
)
def test_a_decision_that_cannot_be_set_is_refused_before_anything_trains(tmp_path, asked, said):
    study = make_study(tmp_path / "study", frozen_params(write_npz(tmp_path / "toy.npz"), decision=asked))
    with pytest.raises(UserError, match=said):
        prepared(study) and train_phase(study, "compare", Resources())
    assert not (study.root / "runs").exists()
