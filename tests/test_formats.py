"""What a format stored must open in every later version. Never regenerate a fixture: add one for a new format.

format1.zip has every method of the papers' sections. format2.zip is tuned and evaluated, and compares plain training,
a snapshot ensemble, a student and a user's method that wraps the network. Their exports lack the compiled programs.
"""

import csv
import io
import json
import shutil
import zipfile

import pandas as pd
import pytest
from safetensors.numpy import load_file

from ensemblab.analysis.findings import analyse
from ensemblab.config.catalog import METHODS
from ensemblab.config.keys import key
from ensemblab.config.numerics import read_pin
from ensemblab.config.plan import read_plan
from ensemblab.config.sections import Evaluate
from ensemblab.errors import UserError
from ensemblab.evaluation.evaluate import due_evaluations, evaluate
from ensemblab.export.predictor import write_predictions
from ensemblab.export.write import export_run
from ensemblab.migrate.defaults import migrated_params
from ensemblab.plan.load import load_params
from ensemblab.plan.planner import make_plan
from ensemblab.report.build import build_report
from ensemblab.runs.folder import read_run
from ensemblab.schedule.placement import Resources
from ensemblab.schedule.policy import Policy
from ensemblab.study import Study
from studies import REPOSITORY


def unpacked(name, folder):
    with zipfile.ZipFile(REPOSITORY / "tests" / "fixtures" / name) as archive:
        archive.extractall(folder)
    return Study.at(folder)


@pytest.fixture
def stored(tmp_path):
    return unpacked("format1.zip", tmp_path)


@pytest.fixture
def tuned(tmp_path):
    return unpacked("format2.zip", tmp_path)


def assert_as_expected(study, table):
    expected = pd.read_csv(study.root / f"expected_{table}")
    pd.testing.assert_frame_equal(pd.read_csv(study.reports / table)[expected.columns], expected, atol=1e-5)


def assert_evaluated_as_scored(study, plan):
    assert {each.run for each in due_evaluations(study, plan)} == set(pd.read_csv(study.root / "expected_runs.csv").run)
    evaluate(study, plan, Resources(jobs=1))
    for result in analyse(study, plan).results:
        clean = load_file(study.evaluation / result.run / "clean.safetensors")
        assert clean["confidence"] == pytest.approx(result.predictions.confidence, abs=1e-4), result.run
        assert min(result.scores["shift_nll"], result.flops_inference) > 0


def assert_predicts(study, model, table):
    expected, output = pd.read_csv(study.root / table), io.StringIO()
    write_predictions(study.root / model, [study.root / "image.png"], 3, output)
    rows = list(csv.DictReader(output.getvalue().splitlines()))
    assert [int(row["label"]) for row in rows] == expected.label.tolist()
    assert [float(row["probability"]) for row in rows] == pytest.approx(expected.probability.tolist(), abs=1e-4)


def test_a_format_1_study_gives_the_results_that_it_gave(stored):
    build_report(stored, read_plan(stored))
    assert set(pd.read_csv(stored.root / "expected_runs.csv").method) <= set(METHODS)
    assert_as_expected(stored, "runs.csv")


def test_each_of_its_results_is_evaluated_from_its_weights_as_it_was_scored(stored):
    plan = read_plan(stored).model_copy(update={"evaluate": Evaluate(shift=True, corruptions=1)})
    assert_evaluated_as_scored(stored, plan)


def test_its_parameters_still_plan_the_jobs_that_it_ran(stored):
    stored.params.write_text(migrated_params(stored)[0])
    planned = make_plan(load_params(stored), stored)
    assert set(map(key, read_plan(stored).jobs)) <= set(map(key, planned.jobs))
    assert planned.datasets == read_plan(stored).datasets


def test_its_exported_model_and_a_new_export_of_its_run_predict_what_it_predicted(stored):
    export_run(stored, json.loads((stored.root / "model/model.json").read_text())["run"], stored.root / "again")
    for model in ("model", "again"):
        assert_predicts(stored, model, "expected_prediction.csv")


def test_a_format_2_study_gives_the_results_and_trials_that_it_gave(tuned):
    build_report(tuned, read_plan(tuned))
    assert_as_expected(tuned, "runs.csv")
    assert_as_expected(tuned, "tuning.csv")
    assert read_pin(tuned).version == "0.2.0"


def test_each_result_of_format_2_is_evaluated_from_its_weights_as_it_was_scored(tuned):
    shutil.rmtree(tuned.evaluation)
    assert_evaluated_as_scored(tuned, read_plan(tuned))


def test_format_2s_parameters_plan_the_same_trials_and_choices_and_so_retrain_nothing(tuned):
    stored = read_plan(tuned)
    tuned.params.write_text(migrated_params(tuned)[0])
    policy = Policy(tuned, plan := make_plan(load_params(tuned), tuned), read_only=True)
    assert policy.look_up(plan.jobs) == []
    assert {key(run.record.job) for run in policy.runs.values()} >= set(map(key, stored.jobs))
    assert len(policy.runs) == len(stored.jobs) + len(stored.trials) == 19


@pytest.mark.parametrize(
    ("model", "table"), [("model", "expected_prediction.csv"), ("members", "expected_members.csv")]
)
def test_an_export_of_format_2_predicts_what_it_predicted_without_its_study(tuned, model, table):
    shutil.rmtree(tuned.methods)
    assert_predicts(tuned, model, table)


@pytest.mark.parametrize(("content", "message"), [('{"format": 99}', "later ensemblab"), ('{"form', "damaged")])
def test_a_run_from_a_later_version_or_a_damaged_one_is_named(stored, content, message):
    folder = stored.run("toy/cnn/sgd/seed1")
    (folder / "run.json").write_text(content)
    with pytest.raises(UserError, match=message):
        read_run(folder)
