"""Which trials are planned, what they see, and what is chosen from them."""

import csv
import math
import shutil

import numpy as np
import pytest
from ruamel.yaml import YAML

from ensemblab.cli import studies as cli
from ensemblab.config.keys import key
from ensemblab.config.plan import read_choices, read_plan
from ensemblab.config.settings import ANY_RATE, Range
from ensemblab.data.store import Data, Split
from ensemblab.data.subsets import without_test
from ensemblab.errors import UserError
from ensemblab.plan.load import parse_params
from ensemblab.plan.planner import make_plan
from ensemblab.report.build import build_report
from ensemblab.runs.folder import read_run
from ensemblab.studies.estimate import random_data
from ensemblab.studies.scaffold import presets
from ensemblab.study import Study
from ensemblab.tracking.store import open_store
from ensemblab.tracking.sync import sync
from jobs import every_family, tune_and_train, with_other_methods
from studies import edit_params, make_study, tiny_params, write_npz

RATES = [1e-6, 0.05, 1e6]


@pytest.fixture
def plan_of(tmp_path):
    data, study = write_npz(tmp_path / "toy.npz"), Study.at(tmp_path / "study")

    def plan(**changes):
        return make_plan(parse_params(with_other_methods(every_family(data)) | changes, study), study)

    return plan


def search_of(plan, arm):
    return next(search for search in plan.searches if search.arm.endswith(f"/{arm}"))


def test_every_arm_of_every_section_gets_as_many_trials_and_the_first_is_as_written(plan_of):
    plan = plan_of(tuning={"trials": 4})
    jobs = {job.folder: job for job in plan.jobs if plan.info(job).compared and job.method != "probe"}
    assert {search.arm for search in plan.searches} == set(jobs)
    for search in plan.searches:
        first, written = search.trials[0], jobs[search.arm]
        assert (search.count, search.spare, search.space["lr"]) == (4, True, ANY_RATE)
        assert (first.recipe, first.settings) == (written.recipe, written.settings)
        assert len(search.space) <= 3
        assert not {job.seed for job in search.trials} & set(plan.seeds)


def test_a_share_of_the_budget_shrinks_teacher_student_and_schedule(plan_of):
    models = every_family("")["models"]
    models["cnn"]["epochs"] = 20
    plan = plan_of(tuning={"trials": 2, "share": 0.25}, models=models, swa={"start": 9})
    assert search_of(plan, "sgd").trials[0].epochs == range(1, 6)
    assert search_of(plan, "ine-plain").trials[0].epochs == range(4, 7)  # never under three epochs
    assert search_of(plan, "swa").trials[0].settings["start"] == 3


def test_swas_second_rate_moves_with_the_first(plan_of):
    search = search_of(plan_of(tuning={"trials": 3}), "l2_swa")
    assert search.following_the_rate(search.points[0] | {"lr": 0.4})["swa_lr"] == 0.2


def test_listed_points_follow_the_first_and_once_they_fill_the_trials_no_spare_does(plan_of):
    points = {"toy/cnn/sgd": [{"lr": 0.3}, {"lr": 0.01, "momentum": 0.5}]}
    search = search_of(plan_of(tuning={"trials": 3, "points": points}), "sgd")
    assert [(job.recipe.lr, job.recipe.momentum) for job in search.trials] == [(0.05, 0.9), (0.3, 0.9), (0.01, 0.5)]
    assert (search.spare, search_of(plan_of(tuning={"trials": 4, "points": points}), "sgd").spare) == (False, True)
    with pytest.raises(UserError, match=r"tuning\.points\.toy/cnn/sgd\.rate: unknown key"):
        plan_of(tuning={"trials": 3, "points": {"toy/cnn/sgd": [{"rate": 0.3}]}})


def test_a_student_starts_from_what_its_teachers_tuning_chose_for_a_setting_that_they_share(tmp_path):
    ranges = {
        "all": {"lr": "pinned"},
        "l2sp": {"sp_body": "pinned", "sp_head": [0.01]},
        "ine_l2sp": {"strength": [1.0]},
    }
    params = every_family(
        write_npz(tmp_path / "toy.npz"), skip=["l2", "l2_swa"], tuning={"trials": 2, "ranges": ranges}
    )
    params["transfer"]["sp_head"] = 500.0  # which diverges
    plan, _ = tune_and_train(make_study(tmp_path / "study", params | {"ine": {}, "ste": {}}))
    student = search_of(plan, "ine_l2sp-plain")
    assert {job.settings["sp_head"] for job in (*plan.jobs, *student.trials)} == {0.01}


def test_a_range_can_be_replaced_and_a_setting_pinned(plan_of):
    ranges = {
        "all": {"weight_decay": [0.0, 1e-3]},
        "ine": {"strength": "pinned", "lr": {"low": 1, "high": 2.0}},
        "sgd": {"lr": "pinned", "weight_decay": "pinned"},
    }
    plan = plan_of(tuning={"trials": 4, "ranges": ranges})
    assert search_of(plan, "ine-plain").space == {"lr": Range(1, 2.0), "weight_decay": [0.0, 1e-3]}
    assert "strength" in search_of(plan, "ine_plus-plain").space
    assert "toy/cnn/sgd" not in {search.arm for search in plan.searches}


def test_what_defines_a_variant_is_not_tuned_away(plan_of):
    ine = tiny_params("")["ine"] | {"variants": {"weak": {"strength": 0.1}}}
    plan = plan_of(tuning={"trials": 3}, ine=ine)
    assert ["strength" in search_of(plan, arm).space for arm in ("ine-plain", "ine-weak")] == [True, False]


@pytest.mark.parametrize(("under", "expected"), [("all", {}), ("ine", {}), ("ine-weak", {"strength": [2.0]})])
def test_only_a_range_under_its_own_name_tunes_what_defines_a_variant(plan_of, under, expected):
    ine = tiny_params("")["ine"] | {"variants": {"weak": {"strength": 0.1, "lr": 0.02}}}
    ranges = {under: {"strength": [2.0], "lr": [0.3]}}
    space = search_of(plan_of(tuning={"trials": 2, "ranges": ranges}, ine=ine), "ine-weak").space
    assert space == {"lr": [0.3], **expected}


def test_what_tells_two_arms_of_one_method_apart_is_not_tuned_away(plan_of):
    arms = {"few": {"method": "snapshot", "members": 2}, "snapshot": {}, "soup": {"members": 2}}
    plan = plan_of(tuning={"trials": 3}, compare={"datasets": ["toy"], "models": ["cnn"], "arms": arms})
    assert ["members" in search_of(plan, arm).space for arm in arms] == [False, False, True]


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({"sdg": {"lr": [0.1]}}, "tuning.ranges: `sdg` is unknown. Did you mean `sgd`"),
        ({"sgd": {"heads": [1]}}, "tuning.ranges.sgd: `heads` is unknown"),
        ({"sgd": {"epochs": [1]}}, "the budget is equal for all"),
        ({"sgd": {"lr": [-1.0]}}, "tuning.ranges.sgd.lr: should be greater than 0"),
        ({"sgd": {"lr": {"low": 1, "high": 0.1}}}, "tuning.ranges.sgd.lr: .*`low` should be below `high`"),
        ({"sgd": {"lr": 0.1}}, "tuning.ranges.sgd.lr: .*a list of values"),
        ({"sgd": {"lr": {"low": 1, "hi": 2}}}, "tuning.ranges.sgd.lr: .*low"),
        ({"ine": {"heads": [5000]}}, "tuning.ranges.ine-plain.heads"),
    ],
)
def test_mistakes_in_a_range_are_refused_before_anything_trains(plan_of, ranges, message):
    with pytest.raises(UserError, match=message):
        plan_of(tuning={"trials": 2, "ranges": ranges})


def test_no_reported_run_may_have_the_trials_seed(plan_of):
    with pytest.raises(UserError, match="the seed of tuning's trials"):
        plan_of(tuning={"trials": 2}, seeds=[2**32 - 1])


def test_without_a_validation_split_a_tenth_of_each_class_is_held_out(tmp_path):
    data = random_data((4, 4, 1), 3, 200)
    train = Split(data.train.images, np.repeat([0, 1, 2], [150, 49, 1]))
    seen = without_test(Data(data.info, train, Split(train.images[:0], train.labels[:0]), data.test), tmp_path)
    assert seen.info.counts == {"train": 181, "val": 19, "test": 0}
    assert np.bincount(seen.val.labels).tolist() == [15, 4]

    def pairs(*splits):
        return sorted((i.tobytes(), y) for split in splits for i, y in zip(split.images, split.labels, strict=True))

    assert pairs(seen.train, seen.val) == pairs(train)


def tuned_study(folder, data, validation=0.25):
    params = tiny_params(data, skip=["swa", "fge"], tuning={"trials": 4, "ranges": {"sgd": {"lr": RATES}}})
    params["own_datasets"]["toy"]["validation"] = validation
    params["models"]["cnn"]["lr"] = 1e-5
    tune_and_train(study := make_study(folder, params))
    return study


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    study = tuned_study(folder / "study", write_npz(folder / "toy.npz"))
    build_report(study, read_plan(study))
    return study


def test_the_best_trial_goes_to_the_arm_its_teacher_and_the_teacher_of_the_students_trials(tuned):
    for name in ("sgd/seed1", "sgd_teacher/seed1", "sgd_teacher.teacher/trial0"):
        assert read_run(tuned.run(f"toy/cnn/{name}")).record.job.recipe.lr == 0.05
    teacher = read_run(tuned.run("toy/cnn/sgd_teacher.teacher/trial0"))
    trial = read_run(tuned.run("toy/cnn/ine-plain/trial2"))
    assert trial.record.inputs.teacher == teacher.outcome.weights["final"]
    assert not list((trial.folder / "weights").iterdir())
    assert (trial.array("test_logits"), set(trial.outcome.metrics)) == (None, {"val_accuracy", "val_nll"})


def test_the_report_has_every_trial_the_choice_and_its_cost(tuned):
    with (tuned.reports / "tuning.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:7] == ["dataset", "model", "arm", "trial", "lr", "val_accuracy", "chosen"]
    assert [row["val_accuracy"] for row in rows if float(row["lr"]) == 1e6] == [""]  # it diverged
    with (tuned.reports / "runs.csv").open() as file:
        used = {row["arm"]: row["lr"] for row in csv.DictReader(file)}
    for arm in ("sgd", "ine"):
        trials = [row for row in rows if row["arm"] == arm]
        best = min(trials, key=lambda row: (-float(row["val_accuracy"] or 0), float(row["val_nll"] or math.inf)))
        assert [row for row in trials if row["chosen"] == "True"] == [best]
        assert float(used[arm]) == float(best["lr"])
    page = (tuned.reports / "index.html").read_text()
    assert "Tuned on validation images: 4 trials for each method, on the whole budget." in page
    assert "no tuning" not in page
    assert (tuned.reports / "figures" / "tuning.toy.cnn.png").exists()


@pytest.mark.parametrize("validation", [0.25, 0.0])
def test_shuffling_the_test_labels_changes_no_choice(tmp_path, validation):
    arrays = dict(np.load(write_npz(tmp_path / "toy.npz")))
    arrays["test_labels"] = np.random.default_rng(0).permutation(arrays["test_labels"])
    np.savez(tmp_path / "shuffled.npz", **arrays)
    studies = [tuned_study(tmp_path / name, tmp_path / f"{name}.npz", validation) for name in ("toy", "shuffled")]
    one, other = (read_choices(read_plan(study), study) for study in studies)
    assert len(one) == 2
    assert one == other


def test_more_trials_and_other_seeds_reuse_the_trials_and_an_untuned_study_its_own_runs(tuned, tmp_path):
    study, earlier = Study.at(shutil.copytree(tuned.root, tmp_path / "copy")), read_plan(tuned)
    edit_params(study, seeds=[2], tuning__trials=7)
    plan, trained = tune_and_train(study)
    assert set(map(key, earlier.trials)) < set(map(key, plan.trials))
    assert set(trained) == {job.name for job in (*plan.jobs, *plan.trials)} - {job.name for job in earlier.trials}
    edit_params(study, seeds=[1], tuning__trials=4)
    assert tune_and_train(study) == (earlier, [])


def test_mlflow_has_the_trials_under_their_arm_and_apart_from_the_results(tuned, tmp_path):
    study = Study.at(shutil.copytree(tuned.root, tmp_path / "copy"))
    store = open_store(study)
    sync(study, store)
    runs = {run.info.run_name: run for run in store.runs().values()}
    assert len(runs) == len(store.runs())
    search = runs["toy/cnn/sgd/tuning"]
    under = {name for name, run in runs.items() if run.data.tags.get("mlflow.parentRunId") == search.info.run_id}
    assert under == {*(f"toy/cnn/sgd/trial{n}" for n in (1, 2, 3, 4)), "toy/cnn/sgd_teacher.teacher/trial0"}
    assert search.data.params == {"lr": "0.05"}
    current = {name for name, run in runs.items() if run.data.tags["role"] == "current"}
    assert current == {"report", *(job.name for job in read_plan(study).jobs)}
    assert sync(study, store) == 0


def test_each_fold_is_tuned_apart(tmp_path):
    params = tiny_params(write_npz(tmp_path / "toy.npz"), skip=["swa", "fge", "ine"], folds=2, tuning={"trials": 2})
    study = make_study(tmp_path / "study", params)
    build_report(study, tune_and_train(study)[0])
    with (study.reports / "tuning.csv").open() as file:
        chosen = [(row["model"], row["arm"]) for row in csv.DictReader(file) if row["chosen"] == "True"]
    assert chosen == [("cnn.fold1", "sgd"), ("cnn.fold2", "sgd")]


@pytest.mark.parametrize("preset", presets())
def test_every_preset_has_a_tuned_form(tmp_path, preset, monkeypatch):
    written = []
    monkeypatch.setattr(cli, "create_study", lambda folder, params: written.append(params))
    cli.init(tmp_path, preset, trials=2)
    study = Study.at(tmp_path)
    plan = make_plan(parse_params(YAML(typ="safe").load(written[0]), study), study)
    assert {search.count for search in plan.searches} == {2}
