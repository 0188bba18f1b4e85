"""A budget of hours: what it buys, in which order, and that the study around it works as any other."""

import re

import pandas as pd
import pytest
from safetensors.torch import save_file

from ensemblab import build_model, load_study
from ensemblab.analysis.findings import analyse
from ensemblab.errors import UserError
from ensemblab.plan.load import load_params
from ensemblab.plan.planner import make_plan
from ensemblab.report.notes import progress
from ensemblab.schedule.budget import Counts, Spending
from ensemblab.schedule.status import stale_jobs, unused
from jobs import tune_and_train
from studies import NO_GRID, edit_params, make_study, run, tiny_params, write_npz
from test_frozen import CNN

SPEED = {"predict": 0.1, "train": 0.001}


def budgeted(folder, seconds, **changes):
    """`blind` is listed first, but its weights are all zero. A pass over the 144 images takes 14 s."""
    frozen, tuned = (
        ["blind", "sighted"],
        {"arch": "small-cnn", "args": {"width": 6}, "epochs": 4, "lr": 0.05, "batch_size": 16},
    )
    models = {"blind": CNN | {"weights": "zeros.safetensors"}, "sighted": CNN, "whole": tuned}
    arms = {"probe": {"models": frozen, "seeds": 1}, "dropout": {"models": frozen}}
    arms |= {"finetune": {"method": "plain", "models": ["whole"], "seeds": 3}}
    speeds = dict.fromkeys(frozen, SPEED) | {"whole": {"predict": 0.1, "train": 0.3}}
    params = tiny_params(
        write_npz(folder / "toy.npz"),
        ine=NO_GRID,
        seeds=[1, 2, 3, 4],
        models=models,
        compare={"datasets": ["toy"], "models": list(models), "arms": arms},
        tuning={"trials": 2, "ranges": {"finetune": {"lr": "pinned"}}},
        budget={"hours": seconds / 3600, "overhead": 10, "sample": 24, "seconds": speeds},
    )
    study = make_study(folder / "study", params | changes)
    zeros = {name: 0 * value for name, value in build_model("small-cnn", width=4).state_dict().items()}
    save_file(zeros, study.networks / "zeros.safetensors")
    return study


def arms_of(names):
    return list(dict.fromkeys(re.sub(r"toy/|/seed\d+|(?<=/trial)\d+", "", name) for name in names))


def test_the_hours_go_to_scouting_features_and_fine_tuning_and_more_hours_only_add(tmp_path):
    study = budgeted(tmp_path, 35)
    plan, first = tune_and_train(study)
    assert arms_of(first) == ["blind/probe/trial", "sighted/probe/trial", "sighted/probe"]
    assert [job.name for job in plan.jobs] == list(load_study(study.root).runs.run) == ["toy/sighted/probe/seed1"]
    [said] = progress(analyse(study, plan))
    assert "only first runs of sighted; nothing of blind and whole" in said
    edit_params(study, budget__hours=250 / 3600, budget__planned=35 / 3600)
    plan, second = tune_and_train(study)
    assert not set(first) & set(second)
    assert {"sighted/plain", "sighted/dropout", "whole/finetune"} <= set(arms_of(second))
    assert "toy/sighted/probe/seed1" in {job.name for job in plan.jobs}
    assert not any("/whole/plain" in name for name in second)  # its tuning alone would take 280 s
    assert {search.arm for search in plan.searches} == {
        job.folder for job in plan.jobs if job.arm in ("plain", "dropout")
    }
    compared = load_study(study.root).comparisons.query("model == 'sighted'").set_index("arm")
    assert compared.seeds["probe"] == compared.seeds["dropout"] >= 3
    written = make_plan(load_params(study), study)
    assert (tune_and_train(study)[1], unused(study, written)) == ([], [])


@pytest.mark.parametrize(("rate", "pays"), [(0.05, True), (1e-9, False)])
def test_fine_tuning_goes_on_only_where_it_pays(tmp_path, rate, pays):
    study = budgeted(tmp_path, 500)
    edit_params(study, models__whole__lr=rate, **{"models__sighted__weights": "zeros.safetensors"} if pays else {})
    trained = tune_and_train(study)[1]
    assert "toy/whole/finetune/seed1" in trained
    assert ("toy/whole/finetune/seed2" in trained) == pays


@pytest.mark.parametrize("workers", [1, 2, 16])
def test_a_forecast_stays_within_the_hours_and_fills_them(tmp_path, workers):
    study = budgeted(tmp_path, 100)
    for seconds in (40, 70, 150, 400):
        edit_params(study, budget__hours=seconds / 3600, budget__workers=workers)
        spending = Spending(make_plan(load_params(study), study), Counts(72, 24, 48), {})
        steps = list(spending.steps())
        names = [job.name for step in steps for job in step.jobs]
        assert len(names) == len(set(names))
        assert 10 + sum(step.seconds for step in steps) == pytest.approx(spending.spent)
        assert (0.5 if workers == 1 else 0) * seconds < spending.spent <= seconds


def test_more_hours_never_take_a_step_away(tmp_path):
    study, before = budgeted(tmp_path, 40), []
    for seconds in (40, 47, 48, 80, 120, 150, 400, 3000):
        edit_params(study, budget__hours=seconds / 3600, budget__planned=40 / 3600)
        spending = Spending(make_plan(load_params(study), study), Counts(72, 24, 48), {})
        steps = [[job.name for job in step.jobs] for step in spending.steps()]
        assert (steps[: len(before)], spending.spent <= seconds) == (before, True)
        before = steps
    assert "toy/whole/plain/seed3" in {name for step in before for name in step}


def test_scouting_works_where_each_class_has_one_validation_image(tmp_path):
    study = budgeted(tmp_path, 40)
    write_npz(tmp_path / "toy.npz", train=40, classes=10)
    assert tune_and_train(study)[1][:2] == ["toy/blind/probe/trial1", "toy/sighted/probe/trial1"]


def test_the_seconds_of_a_step_are_those_of_its_busiest_worker(tmp_path):
    study = budgeted(tmp_path, 100)
    edit_params(study, budget__workers=2)
    plan = make_plan(load_params(study), study)
    spending, jobs = Spending(plan, Counts(72, 24, 48), {}), [job for job in plan.jobs if job.arm == "finetune"]
    one = 0.8 + 4 * (72 * 0.3 + 24 * 0.1) + 72 * 0.1
    assert [spending.seconds(jobs[:count]) for count in (1, 2, 3)] == pytest.approx([one / 2**0.8, one, 2 * one])


def test_with_folds_all_folds_get_the_same_runs(tmp_path):
    study = budgeted(tmp_path, 70, folds=2)
    trained = tune_and_train(study)[1]
    assert {name.replace("fold1", "fold2") for name in trained} == {name for name in trained if "fold2" in name}
    assert len(load_study(study.root).images.query("split == 'test'")) == 120


def test_dvc_runs_it_and_a_sweep_ranks_the_runs_that_all_points_have(tmp_path):
    study = budgeted(tmp_path, 62)
    edit_params(study, tuning__trials=0)
    run(study, "git", "add", "--all")
    shown = run(study, "dvc", "repro").stdout
    assert re.search(r"(?s)Scouting blind, sighted: about.*A first model: sighted.*best \d+\.\d+% on validation", shown)
    assert "toy/sighted/dropout/seed3" in set(pd.read_csv(study.reports / "runs.csv").run)
    assert stale_jobs(study, make_plan(load_params(study), study)) == []
    assert "To adopt the best point" in run(study, "ensemblab", "sweep", "models.sighted.lr=0.03,0.003").stdout


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"second_look": True}, "`budget` decides how many seeds"),
        ({"skip": ["probe"]}, "budget.seconds.blind: the hours go first to its arm `probe`"),
        (
            {"compare__students": [{"name": "ine", "teacher": "whole/deep_ensemble", "models": ["whole"]}]},
            "List its runs",
        ),
        ({"budget__seconds__other": SPEED}, "budget.seconds: .*other"),
    ],
)
def test_a_budget_that_cannot_be_spent_is_refused(tmp_path, change, said):
    edit_params(study := budgeted(tmp_path, 100), **change)
    with pytest.raises(UserError, match=said):
        load_params(study)
