"""Abstaining, the frontier and the published figures of the field, on made-up numbers."""

import numpy as np
import pytest
from sklearn import metrics

from ensemblab.analysis.confidence import abstaining, false_positives, placements, risks
from ensemblab.analysis.findings import analyse
from ensemblab.analysis.metrics import Predictions
from ensemblab.plan.load import read_yaml
from ensemblab.report.figures.frontier import frontier
from ensemblab.report.tables.published import field_table
from ensemblab.report.tables.summary import with_prefix
from ensemblab.studies.scaffold import presets
from synthetic import finished_study, params, results_frame, rewrite


def predictions(right, confidence):
    return Predictions(np.ones(len(right), int), np.array(right, int), np.array(confidence), classes=2)


def test_risk_is_one_minus_scikit_learns_precision():
    rng = np.random.default_rng(0)
    confidence = rng.random(200)
    found = predictions(right := rng.random(200) < confidence, confidence)
    precision = metrics.precision_recall_curve(right, confidence)[0][-2::-1]
    assert risks(found) == pytest.approx(1 - precision)
    expected = {"aurc": 1 - precision.mean(), "accuracy_at_80": 100 * precision[159]}
    assert abstaining(found) == pytest.approx(expected | {"accuracy_at_95": 100 * precision[189]})


def test_ties_in_confidence_favour_no_order():
    for right in ([1, 1, 0], [1, 0, 1]):
        assert risks(predictions(right, [1.0, 0.5, 0.5])) == pytest.approx([0, 0.25, 1 / 3])
    known, strange = np.random.default_rng(0).integers(0, 40, (2, 100)) + np.array([[9], [0]])
    familiar, scores = np.arange(200) < 100, np.concatenate([known, strange])
    false, true, _ = metrics.roc_curve(familiar, scores, drop_intermediate=False)
    assert placements(known, strange).mean() == pytest.approx(metrics.roc_auc_score(familiar, scores))
    assert false_positives(known, strange) == false[true >= 0.95][0]


def test_the_frontier_has_what_nothing_as_cheap_equals():
    assert frontier([(4, 83), (1, 80), (1, 81), (2, 81), (3, 82), (30, 82)]) == [(1, 81), (3, 82), (4, 83)]


def test_flops_are_shown_to_three_digits():
    assert list(map(with_prefix, (12, 1250, 999_700, 4.2e17))) == ["12.0", "1.25 k", "1.00 M", "420 P"]


def test_a_teacher_is_charged_up_to_the_epoch_that_was_taken(tmp_path):
    study, plan = finished_study(tmp_path, params(seeds=[1], skip=["fge"]))
    assert results_frame(study, plan).flops_training.isna().all()  # as in runs of format 1
    for job in plan.jobs:
        rewrite(study, job.name, outcome={"flops_training": 7 if job.teacher else 100, "flops_inference": 3})
    found, taken = results_frame(study, plan).set_index("method"), plan.jobs[-1].teacher.epochs
    assert taken < 10
    assert dict(found.flops_training) == pytest.approx(
        {"sgd": 100, "swa": 100, "ine": 107, "ine_plus": 10 * taken + 7, "ine_plus_plus": 10 * taken + 7}
    )
    assert found.flops_inference["ine_plus_plus"] == 6


@pytest.mark.parametrize(("trial", "shown"), [(False, 5), (True, 0)])
def test_published_figures_stand_beside_the_full_size_preset_with_their_budgets(tmp_path, trial, shown):
    raw = read_yaml(presets()["field-cifar"]) | {"seeds": [1, 2], "trial": trial, "evaluate": {}, "tuning": {}}
    raw["compare"] |= {"arms": {name: {} for name in ("ema", "mc_dropout", "batch_ensemble", "mimo")}, "students": []}
    table = field_table(analyse(*finished_study(tmp_path, raw)))
    expected = [
        ("Plain training", "79.8", "0.875", "1×"),
        ("MC dropout", "80.7", "0.785", "1×"),
        ("BatchEnsemble", "81.9", "0.690", "5×, unequal"),
        ("MIMO", "82.0", "0.690", "not given"),
        ("Deep ensemble", "82.7", "0.666", "4×, unequal"),
    ]
    assert [tuple(row.entries[column].text for column in (0, 4, 5, 6)) for row in table.rows] == expected[:shown]
