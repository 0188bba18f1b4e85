"""Out-of-sample predictions, the labels that they doubt, scoring a labelled folder, and a study as DataFrames."""

import html
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ensemblab import load_study
from ensemblab.errors import UserError
from ensemblab.export.classify import scores
from ensemblab.report.build import build_report
from jobs import tune_and_train
from studies import make_study
from test_frozen import frozen_params
from test_splits import picture

COLOURS = {"=teal": "teal", "<b>gold</b>": "gold"}
FLIPPED = {"train": {3, 40, 77}, "val": {105}, "test": {130}}


@pytest.fixture(scope="module")
def flipped(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("flipped"), []
    for number in range(150):
        split, labels = ("train", "val", "test")[(number >= 100) + (number >= 125)], list(COLOURS)
        image = Image.blend(Image.new("RGB", (16, 16), COLOURS[labels[number % 2]]), picture(number, 16), 0.3)
        image.save(folder / (name := f"<i>{number**3}.png"))
        rows.append((name, labels[(number + (number in FLIPPED[split])) % 2], split))
    pd.DataFrame(rows, columns=["path", "label", "split"]).to_csv(folder / "labels.csv", index=False)
    params = frozen_params(folder / "labels.csv", seeds=[1, 2])
    params["own_datasets"]["toy"]["size"] = 16
    study = make_study(folder / "study", params)
    build_report(study, tune_and_train(study)[0])
    return study


def names(split):
    return {f"<i>{number**3}.png" for number in FLIPPED[split]}


def test_wrong_labels_come_first_and_no_test_image_gets_a_suggestion(flipped):
    table = pd.read_csv(flipped.reports / "predictions.csv", keep_default_na=False)
    assert table.groupby("split").size().to_dict() == {"train": 100, "val": 25, "test": 25}
    for split, own in table.groupby("split"):
        assert set(own.path[: len(FLIPPED[split])]) == names(split)
        assert set(own.path[own.suggested != ""]) == (set() if split == "test" else names(split))
    assert set(table.label) == {"'=teal", "<b>gold</b>"}


def test_the_page_shows_names_as_text_and_suggests_nothing_for_test_images(flipped):
    page = (flipped.reports / "labels.html").read_text(encoding="utf-8")
    assert "<i>" not in page
    assert "<b>gold" not in page
    doubted, mistakes = page.split("The worst mistakes on test images")
    for part, expected in ((doubted, names("train") | names("val")), (mistakes, names("test"))):
        assert set(map(html.unescape, re.findall(r"<code>(\S+\.png)</code>", part))) == expected
    assert "Suggested" not in mistakes


def test_a_training_image_is_predicted_by_a_fit_that_never_saw_its_label(tmp_path):
    """Random labels, and more features than images: whatever has seen a label repeats it."""
    rng = np.random.default_rng(0)
    arrays = {
        f"{s}_images": rng.integers(256, size=(n, 8, 8, 3), dtype=np.uint8) for s, n in (("train", 200), ("test", 8))
    }
    np.savez(tmp_path / "noise.npz", **arrays, train_labels=rng.integers(2, size=200), test_labels=np.arange(8) % 2)
    model = {"arch": "mlp", "args": {"width": 512}, "weights": "random", "frozen": True, "epochs": 1}
    tune_and_train(study := make_study(tmp_path / "study", frozen_params(tmp_path / "noise.npz", model)))
    found = load_study(study.root)
    train = found.images.query("split == 'train'")
    assert (train.label == train.predicted).mean() < 0.6
    assert found.curves.query("arm == 'probe'").train_accuracy.item() > 85


def test_the_dataframes_agree_with_the_report_and_with_each_other(flipped):
    found = load_study(flipped.root)
    runs = pd.read_csv(flipped.reports / "runs.csv")
    assert (found.runs.run.tolist(), found.runs.accuracy.tolist()) == (runs.run.tolist(), runs.accuracy.tolist())
    assert found.comparisons.arm.tolist() == pd.read_csv(flipped.reports / "comparisons.csv").arm.tolist()
    right = (
        found.predictions.assign(right=lambda rows: 100 * (rows.label == rows.predicted)).groupby("run").right.mean()
    )
    assert right.to_dict() == pytest.approx(runs.set_index("run").accuracy.to_dict())
    last = found.curves.query("run == 'toy/body/plain/seed2'").set_index("epoch").heldout_accuracy[4]
    assert last == pytest.approx(runs.set_index("run").val_accuracy["toy/body/plain/seed2"])
    assert set(found.images.label) == set(COLOURS)


def test_loading_a_study_needs_no_torch_and_names_a_folder_that_is_none(flipped, tmp_path):
    program = "import sys, ensemblab; ensemblab.load_study(sys.argv[1]).images; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program, flipped.root], check=True)
    with pytest.raises(UserError, match="is not a study"):
        load_study(tmp_path)


def test_a_folder_is_scored_by_the_innermost_folder_that_names_a_class():
    said = {"Cat/a.png": 0, "cat/day 2/b.png": 1, "dog/c.png": 1, "cat/dog/d.png": 1, "unsorted/e.png": 0}
    answers = {Path("photos", name): [label] for name, label in said.items()}
    assert list(scores({Path("photos"): list(answers)}, answers, ["cat", "dog"], False)) == [
        "4 of 5 images are in class folders. Accuracy: 75.0%",
        "  cat: recall 50.0% (1 of 2), precision 100.0%",
        "  dog: recall 100.0% (2 of 2), precision 66.7%",
    ]
    assert not list(scores({Path("photos"): list(answers)}, answers, ["eel", "fox"], False))
