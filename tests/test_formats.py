"""What format 1 stored must open in every later version. Never regenerate the fixture: add one for a new format."""

import csv
import io
import json
import zipfile

import pandas as pd
import pytest
from safetensors.numpy import load_file

from ensemblab.analysis.findings import analyse
from ensemblab.config.evaluation import Evaluate
from ensemblab.config.keys import key
from ensemblab.config.methods import METHODS
from ensemblab.config.plan import read_plan
from ensemblab.errors import UserError
from ensemblab.evaluation.sitting import evaluate
from ensemblab.inference.export import export_run
from ensemblab.inference.predict import write_predictions
from ensemblab.plan.load import load_params
from ensemblab.plan.planner import make_plan
from ensemblab.report.build import build_report
from ensemblab.results.folder import read_run
from ensemblab.study import Study
from studies import REPOSITORY


@pytest.fixture
def stored(tmp_path):
    with zipfile.ZipFile(REPOSITORY / "tests" / "fixtures" / "format1.zip") as archive:
        archive.extractall(tmp_path)
    return Study.at(tmp_path)


def test_a_format_1_study_gives_the_results_that_it_gave(stored):
    build_report(stored, read_plan(stored))
    expected = pd.read_csv(stored.root / "expected_runs.csv")
    assert set(expected.method) <= set(METHODS)
    pd.testing.assert_frame_equal(pd.read_csv(stored.reports / "runs.csv")[expected.columns], expected, atol=1e-5)


def test_each_of_its_results_is_evaluated_from_its_weights_as_it_was_scored(stored):
    plan = read_plan(stored).model_copy(update={"evaluate": Evaluate(shift=True, corruptions=1)})
    expected = pd.read_csv(stored.root / "expected_runs.csv", index_col="run")
    assert set(evaluate(stored, plan)) == set(expected.index)
    for result in analyse(stored, plan).results:
        clean = load_file(stored.evaluation / result.run / "clean.safetensors")
        assert clean["confidence"] == pytest.approx(result.predictions.confidence, abs=1e-4), result.run
        assert min(result.scores["shift_nll"], result.flops_inference) > 0


def test_its_parameters_still_plan_the_jobs_that_it_ran(stored):
    planned = make_plan(load_params(stored), stored).jobs
    assert set(map(key, read_plan(stored).jobs)) <= set(map(key, planned))


def test_its_exported_model_and_a_new_export_of_its_run_predict_what_it_predicted(stored):
    export_run(stored, json.loads((stored.root / "model/model.json").read_text())["run"], stored.root / "again")
    expected = pd.read_csv(stored.root / "expected_prediction.csv")
    for model in ("model", "again"):
        output = io.StringIO()
        write_predictions(stored.root / model, [stored.root / "image.png"], 3, output)
        rows = list(csv.DictReader(output.getvalue().splitlines()))
        assert [int(row["label"]) for row in rows] == expected.label.tolist()
        assert [float(row["probability"]) for row in rows] == pytest.approx(expected.probability.tolist(), abs=1e-4)


@pytest.mark.parametrize(("content", "message"), [('{"format": 3}', "later ensemblab"), ('{"form', "damaged")])
def test_a_run_from_a_later_version_or_a_damaged_one_is_named(stored, content, message):
    folder = stored.run("toy/cnn/sgd/seed1")
    (folder / "run.json").write_text(content)
    with pytest.raises(UserError, match=message):
        read_run(folder)
