"""Paired tests against SciPy, and their error rates in simulation."""

import numpy as np
import pytest
from scipy import stats

from ensemblab.analysis.statistics import BETTER, UNCLEAR, UNTESTED, WORSE, holm, judge_family


@pytest.mark.parametrize("seeds", [2, 3, 5, 30])
def test_interval_and_p_value_equal_scipys_paired_test(seeds):
    method, baseline = np.random.default_rng(seeds).normal([[90.4], [90.0]], 0.3, (2, seeds))
    [found], expected = judge_family([(method - baseline).tolist()]), stats.ttest_rel(method, baseline)
    assert found.p == pytest.approx(expected.pvalue)
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval()))


def test_holm_steps_down_and_never_lowers_a_later_value():
    assert holm([0.04, 0.01, 0.035, 0.6, 0.005]) == pytest.approx([0.105, 0.04, 0.105, 0.6, 0.025])
    assert holm([0.7, 0.8]) == [1.0, 1.0]


def test_verdicts_follow_the_sign_and_the_direction_of_the_metric():
    family = [[1.0, 1.1, 0.9], [-1.0, -1.1, -0.9], [1.0, -1.0, 0.5]]
    assert [found.verdict for found in judge_family(family)] == [BETTER, WORSE, UNCLEAR]
    assert [found.verdict for found in judge_family(family, higher=False)] == [WORSE, BETTER, UNCLEAR]


def test_a_difference_that_stands_alone_can_fall_in_a_family():
    marginal = [1.0, 1.3, 0.7]  # p = 0.029
    assert judge_family([marginal])[0].verdict == BETTER
    assert judge_family([marginal, [1.0, -1.0, 0.0]])[0].verdict == UNCLEAR


def test_one_seed_gives_no_interval_and_no_verdict():
    [found] = judge_family([[5.0]])
    assert (found.mean, found.low, found.p, found.detectable, found.verdict) == (5.0, None, None, None, UNTESTED)


def test_seeds_that_all_differ_by_one_image_prove_nothing():
    assert [found.verdict for found in judge_family([[2.0] * 3, [0.0] * 3], step=2.0)] == [UNCLEAR, UNCLEAR]
    assert judge_family([[0.0] * 3])[0].p == 1


@pytest.mark.parametrize(("seeds", "comparisons"), [(2, 1), (2, 20), (3, 5), (5, 5), (30, 2)])
def test_the_detectable_difference_has_eighty_percent_power_at_holms_strictest_step(seeds, comparisons):
    differences = np.random.default_rng(0).normal(size=seeds).tolist()
    found = judge_family([differences] * comparisons)[0]
    critical = stats.t.isf(0.025 / comparisons, seeds - 1)
    assert stats.nct.sf(critical, seeds - 1, found.detectable / stats.sem(differences)) == pytest.approx(0.8, abs=1e-4)


@pytest.mark.parametrize(("seeds", "images"), [(3, 10_000), (5, 10_000), (5, 48)])
def test_with_no_true_effect_at_most_five_percent_of_studies_get_any_verdict(seeds, images):
    """Six equal methods in the pairs of the INE family, which share baselines, on a test set of whole images."""
    studies, rng = 2000, np.random.default_rng(0)
    accuracy = 100 * rng.binomial(images, 0.9, (studies, 6, seeds)) / images + rng.normal(size=(studies, 1, seeds))
    differences = accuracy[:, [1, 2, 3, 4, 5]] - accuracy[:, [0, 0, 2, 0, 4]]
    judged = [judge_family(family, step=100 / images) for family in differences.tolist()]
    false = sum(any(found.verdict != UNCLEAR for found in family) for family in judged)
    assert 0 < false <= stats.binom.ppf(0.99, studies, 0.05)
