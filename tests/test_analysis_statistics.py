"""Paired tests against SciPy, and their error rates in simulation."""

import numpy as np
import pytest
from scipy import stats

from ensemblab.analysis.sampling import Sample
from ensemblab.analysis.statistics import BETTER, UNCLEAR, UNTESTED, WORSE, holm, judge_family
from simulated import World, shape, simulate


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


def test_where_seeds_agree_the_interval_on_new_images_is_scipys_t_interval_over_images():
    differences = np.random.default_rng(0).normal(0.2, 1, 50)
    found = Sample.of("nll", np.zeros(50, int)).interval(np.tile(differences, (3, 1)))
    expected = stats.ttest_1samp(differences, 0)
    assert (found.low, found.high, found.p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_where_images_agree_it_is_the_t_interval_over_seeds():
    differences = np.array([0.5, 0.9, 0.6])
    found = Sample.of("nll", np.zeros(50, int)).interval(np.tile(differences[:, None], 50))
    expected = stats.ttest_1samp(differences, 0)
    assert (found.low, found.high, found.p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_copies_of_an_image_within_its_group_add_no_certainty():
    differences = np.random.default_rng(0).normal(size=20) + np.random.default_rng(1).normal(0, 0.3, (3, 20))
    single = Sample.of("nll", np.zeros(20, int)).interval(differences)
    copies = Sample.of("nll", np.zeros(100, int), np.repeat(7 * np.arange(20), 5)).interval(differences.repeat(5, 1))
    assert (copies.low, copies.high) == pytest.approx((single.low, single.high))
    assert Sample.of("nll", np.zeros(20, int), np.zeros(20, int)).interval(differences) is None


def test_arms_that_agree_on_every_image_may_still_differ_by_the_rule_of_three():
    found = Sample.of("accuracy", np.zeros(100, int)).interval(np.zeros((5, 100)))
    assert (found.low, found.high, found.p) == pytest.approx((-3, 3, 1), rel=0.05)


@pytest.mark.parametrize(
    ("preset", "world", "studies"),
    [
        ("default", World(240), 100),
        ("default", World(240, groups=12), 100),
        ("default", World(240, rare=0.1), 100),
        ("ine-cifar", World(500), 40),
        ("ste", World(500), 40),
    ],
)
def test_simulated_studies_rarely_get_a_false_headline_and_their_intervals_cover(tmp_path, preset, world, studies):
    found = simulate(*shape(preset, tmp_path), world, studies)
    assert max(found["false claim"], found["false winner"]) <= 0.05
    assert found["this test set"] > 0.93
    assert 0.94 < found["new images"] < 1
    assert found["new images, by seeds alone"] < found["new images"] - 0.03


def test_a_large_gain_is_found_in_simulated_studies(tmp_path):
    assert simulate(*shape("cifar-cpu", tmp_path), World(2000, gain=15), 20)["found"] > 0.8
