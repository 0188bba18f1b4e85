"""Metrics against values worked by hand, or against SciPy and scikit-learn."""

import numpy as np
import pytest
from scipy import optimize, special
from sklearn.metrics import precision_recall_curve, roc_auc_score, roc_curve

from ensemblab.analysis import metrics
from ensemblab.analysis.calibration import Outputs, ensemble_equivalent, ensemble_nlls, fit_temperature, scaled_nll

PROBABILITIES = np.array([[0.9, 0.05, 0.05], [0.88, 0.1, 0.02], [0.25, 0.5, 0.25], [0.7, 0.2, 0.1]])
LABELS = np.array([0, 1, 1, 1])  # right, wrong, right, wrong; no image of class 2
PREDICTIONS = metrics.Predictions.read(np.log(PROBABILITIES), LABELS)


def test_ece_pools_the_images_of_a_bin_before_taking_the_gap():
    # 0.9 and 0.88 share a bin, with one of the two right.
    assert metrics.ece(PREDICTIONS) == pytest.approx((2 * 0.39 + 0.5 + 0.7) / 4)


def test_full_confidence_falls_in_the_last_bin():
    counts, _, _ = metrics.reliability(metrics.Predictions.read(np.array([[999.0, 0.0]]), np.array([0])))
    assert counts.tolist() == [0] * 14 + [1]


def test_brier_sums_squared_errors_over_classes():
    assert PREDICTIONS.brier.mean() == pytest.approx((0.015 + 1.5848 + 0.375 + 1.14) / 4)


def test_confusion_has_true_classes_in_rows():
    assert metrics.confusion(PREDICTIONS, np.arange(3)).tolist() == [[1, 0, 0], [2, 1, 0], [0, 0, 0]]
    assert metrics.confusion(PREDICTIONS, among=np.array([1, 2])).tolist() == [[1, 0], [0, 0]]


def test_the_most_confused_classes_come_in_the_pairs_of_the_commonest_mistakes():
    found = metrics.Predictions(np.array([0, 2, 7, 7, 5]), np.array([0, 3, 4, 4, 5]), np.ones(5), classes=9)
    assert metrics.most_confused(found, 5).tolist() == [7, 4, 2, 3, 0]


def test_balanced_accuracy_leaves_out_a_class_without_test_images():
    assert metrics.recall(PREDICTIONS) == pytest.approx([100, 100 / 3, np.nan], nan_ok=True)
    assert metrics.balanced_accuracy(PREDICTIONS) == pytest.approx(200 / 3)


def test_precision_is_of_the_answers_and_unknown_for_a_class_that_is_never_one():
    found = metrics.Predictions(np.array([0, 0, 1, 2]), np.array([0, 1, 1, 1]), np.ones(4), 3)
    assert metrics.precision(found) == pytest.approx([100, 100 / 3, np.nan], nan_ok=True)


def test_disagreement_is_a_mean_over_pairs_of_members():
    votes = np.array([[0, 1, 1, 1], [0, 1, 2, 0], [0, 1, 1, 2]])  # pairs differ on 2, 1 and 2 images
    assert metrics.disagreement(votes) == pytest.approx(100 * 5 / 12)
    assert metrics.disagreement(votes[:1]) is None


def noisy(seed, scale=1.0, images=300):
    labels = np.arange(images) % 5
    return scale * (np.random.default_rng(seed).normal(size=(images, 5)) + 1.5 * np.eye(5)[labels]), labels


def reference_nll(logits, labels, temperature=1.0):
    return -special.log_softmax(logits / temperature, axis=1)[np.arange(len(labels)), labels].mean()


def reference_temperature(logits, labels):
    """The NLL is least where the expected logit equals the true class's, on average."""

    def slope(temperature):
        expected = (special.softmax(logits / temperature, axis=1) * logits).sum(axis=1)
        return (expected - logits[np.arange(len(labels)), labels]).mean()

    return optimize.brentq(slope, 0.01, 100)


@pytest.mark.parametrize("scale", [0.03, 1.0, 4.0, 90.0])
def test_temperature_is_where_the_nll_has_no_slope(scale):
    assert fit_temperature(*noisy(0, scale)) == pytest.approx(reference_temperature(*noisy(0, scale)), rel=1e-3)


def test_temperature_stays_in_bounds_when_every_answer_is_wrong():
    assert fit_temperature(np.tile([1.0, 0.0], (8, 1)), np.ones(8, int)) == pytest.approx(100, rel=1e-3)


@pytest.mark.parametrize("mistakes", [0, 1, 2])
def test_a_few_validation_images_with_hardly_a_mistake_leave_the_logits_unscaled(mistakes):
    val = np.array([[1.0, 0.0]] * 8 + [[0.0, 0.001]] * mistakes)  # alone, these ask for a temperature near 0.1
    test, labels = np.tile([1.0, 0.0], (10, 1)), np.array([0] * 9 + [1])
    assert scaled_nll(Outputs(test, labels, val, np.zeros(len(val), int))) == pytest.approx(reference_nll(test, labels))


@pytest.mark.parametrize("images", [4, 8, 16, 32, 64])
def test_no_small_validation_set_doubles_the_nll_of_a_calibrated_model(images):
    test = noisy(0, 1.5, 1000)
    scaled = [scaled_nll(Outputs(*test, *noisy(seed, 1.5, images))) for seed in range(1, 101)]
    assert max(scaled) < 2 * reference_nll(*test)


def test_temperature_comes_from_validation_data_even_where_test_data_would_choose_another():
    test, val = noisy(0, 1.0), noisy(1, 5.0)
    expected = reference_nll(*test, reference_temperature(*val))
    assert scaled_nll(Outputs(*test, *val)) == pytest.approx(expected, rel=1e-4)


def test_without_validation_data_no_image_is_scored_at_a_temperature_that_it_helped_to_fit():
    logits, labels = noisy(0, 3.0, 61)
    halves = np.array_split(np.random.default_rng(0).permutation(61), 2)
    total = sum(
        len(scored) * reference_nll(logits[scored], labels[scored], reference_temperature(logits[rest], labels[rest]))
        for scored, rest in (halves, halves[::-1])
    )
    assert scaled_nll(Outputs(logits, labels)) == pytest.approx(total / 61, rel=1e-4)


def test_ensembles_of_two_among_three_networks_cover_every_pair():
    networks = [Outputs(*noisy(seed), *noisy(seed + 10)) for seed in range(3)]
    expected = []
    for pair in ((0, 1), (0, 2), (1, 2)):
        test, val = (
            np.log(np.mean([special.softmax(getattr(networks[i], split), axis=1) for i in pair], axis=0))
            for split in ("test", "val")
        )
        labels = networks[0].test_labels
        expected.append(reference_nll(test, labels, reference_temperature(val, labels)))
    assert ensemble_nlls(networks) == pytest.approx([np.mean(expected)], rel=1e-4)


@pytest.mark.parametrize(("nll", "networks"), [(1.2, 1), (0.9, 1.5), (0.8, 2), (0.725, 2.75), (0.1, 3)])
def test_ensemble_equivalent_is_interpolated_and_clamped(nll, networks):
    assert ensemble_equivalent(nll, [1.0, 0.8, 0.7]) == pytest.approx(networks)


def predictions(right, confidence):
    return metrics.Predictions(np.ones(len(right), int), np.array(right, int), np.array(confidence), classes=2)


def test_risk_is_one_minus_scikit_learns_precision():
    rng = np.random.default_rng(0)
    confidence = rng.random(200)
    found = predictions(right := rng.random(200) < confidence, confidence)
    precision = precision_recall_curve(right, confidence)[0][-2::-1]
    assert metrics.risks(found) == pytest.approx(1 - precision)
    expected = {"aurc": 1 - precision.mean(), "accuracy_at_80": 100 * precision[159]}
    assert metrics.abstaining(found) == pytest.approx(expected | {"accuracy_at_95": 100 * precision[189]})


def test_ties_in_confidence_favour_no_order():
    for right in ([1, 1, 0], [1, 0, 1]):
        assert metrics.risks(predictions(right, [1.0, 0.5, 0.5])) == pytest.approx([0, 0.25, 1 / 3])
    known, strange = np.random.default_rng(0).integers(0, 40, (2, 100)) + np.array([[9], [0]])
    familiar, scores = np.arange(200) < 100, np.concatenate([known, strange])
    false, true, _ = roc_curve(familiar, scores, drop_intermediate=False)
    assert metrics.placements(known, strange).mean() == pytest.approx(roc_auc_score(familiar, scores))
    assert metrics.false_positives(known, strange) == false[true >= 0.95][0]
