"""The verdict's rule against SciPy and sums worked by hand, and its error rates in simulation."""

import numpy as np
import pytest
from scipy import stats

from ensemblab.analysis.verdicts import Paired, Sample, compare
from simulated import World, cross_validated, shape, simulate


def paired(differences, score="nll", groups=None, family=""):
    differences = np.asarray(differences, float)
    return Paired(family, [(Sample.of(score, np.zeros(differences.shape[1], int), groups), differences)])


def by_seed(*means, family=""):
    """All images agree, so that only the seeds differ. These are NLLs, of which less is better."""
    return paired(np.tile(np.array(means)[:, None], 50), family=family)


def verdicts(*pairs, margin=1, first_look=None):
    return [difference.verdict for difference in compare(pairs, margin, first_look)]


def with_t(t, seeds=3):
    """Differences with a standard deviation of 1, and that t statistic."""
    spread = np.linspace(-1, 1, seeds)
    return t / seeds**0.5 + spread / spread.std(ddof=1)


@pytest.mark.parametrize("seeds", [2, 3, 30])
def test_where_images_agree_the_interval_is_scipys_t_interval_over_seeds(seeds):
    means = np.random.default_rng(seeds).normal(0.4, 0.3, seeds)
    [found] = compare([by_seed(*means)], 1)
    assert found.interval == pytest.approx(tuple(stats.ttest_1samp(means, 0).confidence_interval()))


def test_where_seeds_agree_it_is_scipys_t_interval_over_images():
    differences = np.random.default_rng(0).normal(0.2, 1, 50)
    [found] = compare([paired(np.tile(differences, (3, 1)))], 1)
    assert found.interval == pytest.approx(tuple(stats.ttest_1samp(differences, 0).confidence_interval()))


def test_a_verdict_follows_the_sign_and_the_direction_of_the_score():
    assert verdicts(by_seed(1.0, 1.1, 0.9), by_seed(-1.0, -1.1, -0.9)) == ["worse", "better"]
    assert verdicts(paired([[100] * 20 + [0] * 80] * 3, "accuracy")) == ["better"]
    gains = [[0.3, 0.1] * 25] * 3
    assert verdicts(paired(gains, "shift_nll"), paired(gains, "ood_auroc")) == ["worse", "better"]


@pytest.mark.parametrize(("share", "verdict"), [(1.01, "worse"), (0.99, "undecided")])
def test_a_family_lends_two_degrees_of_freedom_and_holm_divides_the_level(share, verdict):
    t = share * stats.t.isf(0.025 / 10, 2 + 2)  # 5.6, where its own two degrees alone would ask for 14.1
    assert verdicts(by_seed(*with_t(t)), *[by_seed(*with_t(0))] * 9)[0] == verdict
    assert verdicts(by_seed(*with_t(t)), *[by_seed(*with_t(0), family="another")] * 9)[0] == "undecided"


def test_each_clear_difference_loosens_holms_level_for_the_rest():
    alone = by_seed(*with_t(4.5), family="alone")  # 4.30 at 5%, and 6.21 at 2.5%
    assert verdicts(alone, by_seed(*with_t(0)))[0] == "undecided"
    assert verdicts(alone, by_seed(*with_t(100))) == ["worse", "worse"]


def test_a_noisy_arm_gains_no_claim_from_its_quiet_neighbours():
    noisy, quiet = by_seed(*with_t(4.0)), by_seed(5.0, 5.01, 4.99)  # 4.0 is below the 4.30 of its own interval
    assert verdicts(noisy, *[quiet] * 9) == ["undecided"] + ["worse"] * 9


def test_seeds_that_agree_by_luck_are_held_to_the_noise_of_single_images():
    rng = np.random.default_rng(0)
    flips = [rng.permutation([100] * 1050 + [-100] * 950 + [0] * 8000) for _ in range(3)]  # each seed is at +1.00
    [found] = compare([paired(flips, "accuracy")], 1)
    assert (found.interval[0] > 0, found.verdict) == (
        True,
        "undecided",
    )  # flips give 0.26 points, and 4.30 × that is 1.1


def test_equivalent_needs_the_whole_interval_within_the_margin():
    same = paired(np.zeros((5, 100)), "accuracy")  # by the rule of three, they may still differ on 3 images in 100
    assert compare([same], 1)[0].interval == pytest.approx((-3, 3), rel=0.05)
    assert (verdicts(same, margin=1), verdicts(same, margin=3.1)) == (["undecided"], ["equivalent"])
    assert verdicts(by_seed(0.003, 0, -0.003), by_seed(0.005, 0, -0.005)) == ["equivalent", "undecided"]  # ±0.01 nats


def test_no_interval_passes_a_hundred_points():
    [found] = compare([paired([[100] * 4, [-100, 0, 0, 0]], "accuracy")], 1)
    assert (found.interval, found.verdict) == ((-100, 100), "undecided")


def test_one_seed_or_one_group_gives_no_interval():
    for pair in (by_seed(5.0), paired([[5, 5], [5, 5]], groups=np.zeros(2, int))):
        [found] = compare([pair], 1)
        assert (found.mean, found.interval, found.verdict) == (pytest.approx(5), None, "undecided")


def test_copies_of_an_image_within_its_group_add_no_certainty():
    differences = np.random.default_rng(0).normal(size=20) + np.random.default_rng(1).normal(0, 0.3, (3, 20))
    [single], [copies] = (
        compare([pair], 1)
        for pair in (paired(differences), paired(differences.repeat(5, 1), groups=np.arange(100) // 5))
    )
    assert copies.interval == pytest.approx(single.interval)


def test_the_images_variance_grows_by_nadeau_and_bengios_factor_under_cross_validation():
    differences = np.random.default_rng(0).normal(size=(1, 200))
    _, (error, freedom) = Sample.of("nll", np.zeros(200, int), folds=5).jackknife(differences)
    assert (error**2, freedom) == pytest.approx(((1 + 5 / 4) * differences.var(ddof=1) / 200, 199))


def test_each_look_is_at_half_the_level_and_the_second_is_only_for_the_undecided():
    marginal = with_t(5)  # between 4.30 at 5% and 6.21 at 2.5%
    assert (verdicts(by_seed(*marginal)), verdicts(by_seed(*marginal), first_look=3)) == (["worse"], ["undecided"])
    clear, again = compare([by_seed(*with_t(50), -99, -99, -99, family="clear"), by_seed(*marginal, *marginal)], 1, 3)
    assert [(each.seeds, each.verdict) for each in (clear, again)] == [(3, "worse"), (6, "worse")]
    assert again.interval == pytest.approx(tuple(stats.ttest_1samp([*marginal] * 2, 0).confidence_interval(0.975)))


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    return shape("default", tmp_path_factory.mktemp("default"))


@pytest.mark.parametrize("second_look", [False, True])
@pytest.mark.parametrize("world", [World(240), World(240, groups=12), World(240, rare=0.1), World(240, nll=True)])
def test_simulated_studies_rarely_make_a_false_claim_and_their_intervals_cover(default, world, second_look):
    found = simulate(*default, world, 60, second_look)
    assert found["false claim"].mean() <= 0.05
    assert min(found["covered"].mean(), found["ensembles covered"].mean()) > 0.94


def test_a_true_gain_is_mostly_found_and_more_often_with_a_second_look(default):
    once, twice = (simulate(*default, World(240, gain=10), 100, again)["found"].mean() for again in (False, True))
    assert 0.7 < once < 0.9 < twice


def test_equally_good_learners_are_rarely_told_apart_in_folds():
    assert cross_validated(images=120, folds=5, studies=200, learners=3)["false claim"].mean() <= 0.05
