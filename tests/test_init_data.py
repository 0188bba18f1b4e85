"""`init --data`: the study that it writes, and how it fits the hours. A stand-in machine has known speeds."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from ruamel.yaml import YAML

from ensemblab.cli.studies import init
from ensemblab.config.sections import Speed
from ensemblab.errors import UserError
from ensemblab.plan.load import load_params, parse_params, read_yaml
from ensemblab.plan.planner import make_plan
from ensemblab.sources.own import Survey
from ensemblab.studies import estimate, sizing
from ensemblab.study import Study
from studies import write_npz

PHOTOS = Survey("folder", 2500, 10, 300, 3, (300, 300), val_images=300, test_images=1000)


@pytest.fixture
def machine(monkeypatch):
    """A 128-pixel image takes 50 ms to predict, a tenth of that for MobileNet, and twice that to learn from."""

    def speed(spec, shape, _):
        predict = (
            0.05
            * ((spec.resize or shape[0]) / 128) ** 2
            * (0.1 if "mobile" in spec.arch else 1 + 3 * ("base" in spec.arch))
        )
        return Speed(start=1, predict=predict, train=2 * predict), 768

    monkeypatch.setattr(sizing, "time_network", speed)
    monkeypatch.setattr(sizing.torch, "set_num_threads", lambda _: None)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(sizing, "pin_published", lambda _: None)
    monkeypatch.setattr(sizing, "local_jobs", lambda *_: 2)
    monkeypatch.setattr(sizing, "_product_seconds", lambda _: 2e-11)
    monkeypatch.setattr(sizing, "_own_seconds", lambda: (7, 7))


def photos(folder, size=(200, 200), counts=(4, 4), dtype=np.uint8):
    for label, count in enumerate(counts):
        (folder / f"class{label}").mkdir(parents=True)
        for index in range(count):
            Image.fromarray(np.full(size, index, dtype)).save(folder / f"class{label}" / f"{index}.png")
    return folder


def plan_of(folder):
    study = Study.at(folder)
    return make_plan(load_params(study), study)


def test_photos_get_heads_and_fine_tuning_and_params_yaml_has_nothing_else(tmp_path, monkeypatch, capsys, machine):
    monkeypatch.chdir(tmp_path)
    init(tmp_path / "study", data=photos(Path("2024 my photos")), recall="class1=0.9")
    plan, written = plan_of(tmp_path / "study"), read_yaml(tmp_path / "study" / "params.yaml")
    assert list(written) == [
        "title",
        "seeds",
        "score",
        "own_datasets",
        "models",
        "compare",
        "tuning",
        "budget",
        "decision",
    ]
    assert {job.model for job in plan.jobs} == written["models"].keys() == written["budget"]["seconds"].keys()
    heads = {(job.arm, job.seed) for job in plan.jobs if job.model == "dinov2"}
    assert {(arm, 20) for arm in ("plain", "dropout", "ste_dropout", "ine")} | {("probe", 1)} <= heads
    assert {search.count for search in plan.searches} == {6}
    assert not any(job.arm == "finetune" for job in plan.trials)
    assert {job.network.weights for job in plan.jobs} == {"pretrained"}
    assert set(plan.licences.values()) == {"apache-2.0"}
    assert (plan.decision.label, plan.decision.target) == ("class1", 0.9)
    assert [data.path for data in plan.datasets] == [str(tmp_path / "2024 my photos")]
    assert "8 images of about 200 pixels in 2 classes" in capsys.readouterr().out


def test_what_the_survey_finds_reaches_the_study(tmp_path, machine):
    init(tmp_path / "study", data=photos(tmp_path / "scans", (70, 210), (12, 3), np.uint16))
    plan = plan_of(tmp_path / "study")
    assert (plan.datasets[0].fit, plan.datasets[0].intensity, plan.score) == ("pad", None, "balanced_accuracy")
    assert all(job.recipe.balanced for job in plan.jobs)


@pytest.mark.parametrize(
    ("hours", "pixels", "said", "unsaid"),
    [
        (0.01, 96, "No study of these images is smaller", "Scouting"),
        (0.1, 128, "Scouting convnext, dinov2, mobilenet", "Fine-tuning convnext"),
        (0.25, 128, "Fine-tuning convnext_tuned (", "Fine-tuning convnext_tuned, dinov2_tuned"),
        (1, 160, "Comparing methods on convnext, up to 20 seeds", "_base"),
        (500, 224, "Comparing methods on convnext_tuned", "No study"),
    ],
)
def test_the_hours_decide_the_study(tmp_path, machine, hours, pixels, said, unsaid):
    text, _ = sizing.sized_study(photos(tmp_path / "photos"), PHOTOS, False, hours, None, None)
    params = parse_params(YAML(typ="safe").load(text), Study.at(tmp_path / "study"))
    assert params.models["convnext"].resize == params.models["convnext_tuned"].resize == pixels
    assert (said in text, unsaid in text, "dinov2_base" in params.models) == (True, False, hours == 500)
    number, unit = re.search(r"Estimate: about ([\d.]+) (\w+)", text).groups()
    share = float(number) / (60 if unit == "min" else 1) / hours
    assert share > 1 if hours == 0.01 else 0.75 * (hours < 500) <= share <= 1


def test_named_pixels_are_never_given_up(tmp_path, machine):
    text, _ = sizing.sized_study(tmp_path, PHOTOS, False, 0.01, 280, None)
    params = YAML(typ="safe").load(text)
    assert (params["models"]["dinov2"]["resize"], params["models"]["convnext"]["resize"]) == (280, 288)


@pytest.mark.parametrize(("side", "models"), [(12, ["cnn"]), (100, ["convnext", "convnext_tuned"])])
def test_offline_small_images_train_from_scratch_and_photos_wait_for_a_file(
    tmp_path, monkeypatch, capsys, side, models
):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(estimate, "ENOUGH", 0.001)
    init(tmp_path / "study", data=write_npz(tmp_path / "toy.npz", size=side), hours=0.1, pixels=64)
    assert list(load_params(Study.at(tmp_path / "study")).models) == models
    assert "Without a connection" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"data": None, "hours": 1}, "--hours .* needs --data"),
        ({"preset": "ste", "pixels": 96}, "--pixels .* no --preset"),
        *(({"hours": hours}, "--hours") for hours in (0, -1, np.nan, np.inf)),
        *(({"recall": recall}, "--recall CLASS=SHARE") for recall in ("0", "0=95", "0=high")),
        ({"recall": "0=0.9", "coverage": 0.9}, "either"),
        ({"recall": "cat=0.9"}, "--recall: .*cat"),
    ],
)
def test_options_that_mean_nothing_are_refused(tmp_path, given, said):
    with pytest.raises(UserError, match=said):
        init(tmp_path / "study", **{"data": write_npz(tmp_path / "toy.npz"), **given})
    assert not (tmp_path / "study").exists()
