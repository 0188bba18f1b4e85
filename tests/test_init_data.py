"""`init --data`: the study that it writes, and how it fits the hours. A stand-in machine has known speeds."""

import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from ruamel.yaml import YAML

from ensemblab.cli.studies import init
from ensemblab.errors import UserError
from ensemblab.plan.load import load_params, parse_params
from ensemblab.plan.planner import make_plan
from ensemblab.sources.own import Survey
from ensemblab.studies import estimate, sizing
from ensemblab.studies.recipe import Size, further_arms, pick_recipe, usual_size
from ensemblab.studies.scaffold import presets
from ensemblab.study import Study
from studies import edit_params, write_npz

DEFAULT = presets()["default"].read_text(encoding="utf-8")
PHOTOS = Survey("folder", 2500, 10, 300, 3, val_images=300, test_images=1000)
STAMPS = Survey("folder", 50_000, 10, 32, 3)


@pytest.fixture
def machine(monkeypatch):
    """A step takes 10 ms for a 128-pixel image, a look at it 2 ms, and torch 7 s to import. Two jobs run at once."""

    def speeds(study, job, outline):
        area = ((job.network.crop or outline.shape[0]) / 128) ** 2
        return 0.01 * area, 0.002 * area, 0

    monkeypatch.setattr(estimate, "_seconds_an_image", speeds)
    monkeypatch.setattr(sizing, "start_up_seconds", lambda _: 7)
    monkeypatch.setattr(sizing, "local_jobs", lambda *_: 2)


def photos(folder, size=(200, 200), counts=(4, 4), dtype=np.uint8):
    for label, count in enumerate(counts):
        (folder / f"class{label}").mkdir(parents=True)
        for index in range(count):
            Image.fromarray(np.full(size, index, dtype)).save(folder / f"class{label}" / f"{index}.png")
    return folder


def plan_of(folder):
    study = Study.at(folder)
    return make_plan(load_params(study), study)


def test_photos_get_the_released_keys_and_run_names_with_plain_training_once(tmp_path, monkeypatch, capsys, machine):
    monkeypatch.chdir(tmp_path)
    init(tmp_path / "study", data=photos(Path("2024 my photos")))
    plan = plan_of(tmp_path / "study")
    jobs = {job.name.split("/")[2]: job for job in plan.jobs if job.seed == 1}
    assert {"l2", "l2_swa", "l2sp", "ine_l2sp-plain", "probe", "ema"} <= jobs.keys()
    assert not {"plain", "sgd"} & jobs.keys()
    assert plan.infos["deep_ensemble"].teacher == "l2"
    assert jobs["l2"].recipe == jobs["ema"].recipe
    assert (jobs["l2"].recipe.optimizer, jobs["l2"].recipe.weight_decay, plan.score) == ("adamw", 0.05, "accuracy")
    assert {job.network.weights for job in plan.jobs} == {"pretrained"}
    assert [data.path for data in plan.datasets] == [str(tmp_path / "2024 my photos")]
    assert "8 images of about 200 pixels in 2 classes" in capsys.readouterr().out
    edit_params(Study.at(tmp_path / "study"), models__resnet18__lr=0.004, transfer__alpha=0.5)
    jobs = plan_of(tmp_path / "study").jobs
    assert {job.recipe.lr for job in jobs} == {0.004}
    assert {job.teacher.epochs for job in jobs if job.teacher} == {jobs[0].recipe.epochs // 2}


def test_what_the_survey_finds_reaches_the_study(tmp_path, machine):
    init(tmp_path / "study", data=photos(tmp_path / "scans", (70, 210), (12, 3), np.uint16))
    plan = plan_of(tmp_path / "study")
    assert (plan.datasets[0].fit, plan.datasets[0].intensity, plan.score) == ("pad", None, "balanced_accuracy")
    assert all(job.recipe.balanced for job in plan.jobs)


def test_the_cost_is_that_of_every_seed_trial_and_start(tmp_path, machine):
    cost = sizing.Costs(DEFAULT, tmp_path, PHOTOS, False, Size(10, 128), Study.at(tmp_path))
    epoch, scoring = 25 + 0.6, 0.6 + 2
    seed = (4 * 10 + 1) * epoch + 6 * scoring  # l2, l2_swa, l2sp, INE with its teacher, and the probe's pass
    trials = 4 * (3 * 5 + 1) * epoch + 4 * epoch  # with a spare each, and one teacher for INE's
    jobs = 3 * 6 + 4 * 4 + 1
    assert cost(Size(10, 128)) == pytest.approx((3 * seed + trials + 0.5 * jobs) / 2 + 5 * 7 + 0.005 * 3800)


@pytest.mark.parametrize(
    ("hours", "seeds", "epochs", "crop", "said"),
    [
        (0.01, 1, 2, 64, "No study of these images is smaller"),
        (0.035, 1, 2, 96, "but no verdict"),
        (0.15, 1, 8, 128, "For verdicts, use --hours 0.4 or more"),
        (0.4, 3, 5, 128, "3 seeds, each arm tuned in 3 trials"),
        (100, 5, 16, 128, "snapshot, split_ensemble, batch_ensemble"),
    ],
)
def test_the_hours_decide_the_size(tmp_path, machine, hours, seeds, epochs, crop, said):
    text, words = sizing.sized_recipe(DEFAULT, tmp_path, PHOTOS, False, hours)
    params = YAML(typ="safe").load(text)
    assert (len(params["seeds"]), *map(params["models"]["resnet18"].get, ("epochs", "crop"))) == (seeds, epochs, crop)
    assert said in " ".join(words)
    assert ("no verdict" in text) == (seeds == 1) == (params["tuning"]["trials"] == 0)
    number, unit = re.search(r"Estimate.* about ([\d.]+) (\w+)", text).groups()
    assert (float(number) / (60 if unit == "min" else 1) <= hours) == (hours > 0.01)


@pytest.mark.parametrize(("hours", "pixels", "seeds"), [(0.3, 64, 3), (0.01, 160, 1)])
def test_fewer_pixels_buy_a_verdict_and_named_ones_are_never_given_up(tmp_path, machine, hours, pixels, seeds):
    text, _ = sizing.sized_recipe(DEFAULT, tmp_path, PHOTOS, False, hours, pixels)
    params, (stored,) = YAML(typ="safe").load(text), re.findall(r"\bsize: (\d+)", text)
    assert (len(params["seeds"]), params["models"]["resnet18"]["crop"]) == (seeds, pixels)
    assert pixels < int(stored) < 1.15 * pixels


def test_pixels_are_refused_where_nothing_is_fine_tuned(tmp_path):
    stamps = write_npz(tmp_path / "toy.npz")
    for preset, data, cause in ((None, None, "needs --data"), ("ste", stamps, "no --preset"), (None, stamps, "12 pix")):
        with pytest.raises(UserError, match=f"--pixels.*{cause}"):
            init(tmp_path / "study", preset, data, pixels=96)
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize(("data", "gpu"), [(PHOTOS, True), (STAMPS, False)])
def test_the_extreme_sizes_are_valid_studies_and_each_size_costs_more_than_the_last(tmp_path, machine, data, gpu):
    usual, study = usual_size(data, gpu), Study.at(tmp_path / "study")
    sizes, cost = (
        list(sizing.verdicts(usual, further_arms(data))),
        sizing.Costs(DEFAULT, tmp_path, data, gpu, usual, study),
    )
    assert all(cost(one) < cost(other) for one, other in pairwise(sizes))
    for size in (sizing.first_looks(usual)[0], sizes[0], sizes[-1]):
        text, _ = pick_recipe(DEFAULT, write_npz(tmp_path / "toy.npz"), data, gpu, size)
        plan = make_plan(parse_params(YAML(typ="safe").load(text), study), study)
        assert set(size.arms) <= plan.arms.keys()
        assert {search.count for search in plan.searches} == {size.trials} - {0}
        assert not any(job.method == "probe" for job in plan.trials)


def test_init_times_the_real_steps_of_every_arm(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(estimate, "ENOUGH", 0.001)
    init(tmp_path / "study", data=write_npz(tmp_path / "toy.npz"), hours=1e6)
    assert {"sgd", "ine", "packed", "swag"} <= {job.method for job in plan_of(tmp_path / "study").jobs}
    assert "Estimate: `dvc repro` takes about" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("preset", "data", "hours"),
    [(None, None, 1), ("ste", Path(), 1), *((None, Path(), hours) for hours in (0, -1, np.nan, np.inf))],
)
def test_hours_that_mean_nothing_are_refused(tmp_path, preset, data, hours):
    with pytest.raises(UserError, match="--hours"):
        init(tmp_path / "study", preset, data, hours)
    assert not any(tmp_path.iterdir())
