"""The ladder on surfaces whose peak is known."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ensemblab.config.plan import TrialScore
from ensemblab.config.settings import ANY_RATE, Range
from ensemblab.config.specs import Search
from ensemblab.schedule.tuning import Ladder


def climb(surface, count, space=None, following=(), spare=True, **written):
    """`surface` gives a point's accuracy, or None where it diverges."""
    first = {"lr": 0.1} | written
    options = {"count": count, "spare": spare, "following": list(following)}
    search = Search(arm="a", heirs=[], space={"lr": ANY_RATE} | (space or {}), points=[first], trials=[], **options)
    ladder = Ladder(search, "accuracy")

    def record(point):
        score = surface(**point)
        nll = None if score is None else 1.0
        ladder.record(point, TrialScore(accuracy=score, balanced_accuracy=score, nll=nll, epochs=1, flops=1))

    record(first)
    for point in ladder.next_points():
        record(point)
    return ladder


def peak_at(best):
    return lambda lr, **_: -(math.log10(lr / best) ** 2)


def rates(ladder):
    return [point["lr"] for point in ladder.points]


@pytest.mark.parametrize(
    ("best", "expected"),
    [
        (0.1, [0.1, 0.316, 0.0316, 0.178]),
        (0.4, [0.1, 0.316, 0.999, 0.562]),
        (10, [0.1, 0.316, 0.999, 3.16, 9.99, 31.6]),  # with both spare trials
        (0.003, [0.1, 0.316, 0.0316, 0.00999, 0.00316, 0.000999]),
        (1000, [0.1, 0.316, 0.999, 3.16, 9.99, 31.6]),  # still open
    ],
)
def test_the_rate_steps_past_the_best_until_it_is_bracketed_and_then_by_half_steps(best, expected):
    assert rates(climb(peak_at(best), 4)) == expected


def test_without_spare_trials_the_count_is_kept():
    assert len(climb(peak_at(1000), 4, spare=False).points) == 4


def test_diverged_trials_lead_down_and_if_all_diverge_the_settings_stay():
    ladder = climb(lambda lr: None if lr > 0.02 else lr, 4)
    assert (rates(ladder), ladder.winner) == ([0.1, 0.0316, 0.00999, 0.00316], 2)
    assert climb(lambda lr: None, 3).winner == 0


def test_only_a_range_or_list_that_the_user_wrote_bounds_the_rate():
    assert rates(climb(peak_at(1000), 3, {"lr": Range(0.01, 0.5, log=True)})) == [0.1, 0.316, 0.5]
    assert rates(climb(peak_at(0.001), 9, {"lr": [0.2, 0.01, 0.03, 0.7]})) == [0.1, 0.2, 0.03, 0.01, 0.7]


def test_another_setting_moves_by_a_quarter_of_its_range_for_as_long_as_that_helps():
    ladder = climb(lambda lr, p: peak_at(0.1)(lr) - (p - 0.2) ** 2, 7, {"p": Range(0.0, 0.8)}, p=0.6)
    assert [point["p"] for point in ladder.points] == [0.6, 0.6, 0.6, 0.8, 0.4, 0.2, 0.0]
    assert ladder.points[ladder.winner] == {"lr": 0.1, "p": 0.2}


@pytest.mark.parametrize(
    ("space", "written", "tried"),
    [(["a", "b", "c"], "b", {"a", "b", "c"}), (Range(1, 5), 1, {1, 2, 3}), (Range(0.0, 1.0), None, {None, 0.5, 0.25})],
)
def test_lists_whole_numbers_and_unset_values_are_searched(space, written, tried):
    ladder = climb(lambda lr, x: peak_at(0.1)(lr) + (x == 2), 9, {"x": space}, x=written)
    assert {point["x"] for point in ladder.points} >= tried


def test_a_second_rate_moves_with_the_first():
    ladder = climb(peak_at(1), 4, following=["swa_lr"], swa_lr=0.05)
    assert [point["swa_lr"] for point in ladder.points] == pytest.approx([lr / 2 for lr in rates(ladder)], rel=5e-3)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.floats(-3, 1), st.floats(0, 1), st.integers(1, 12), st.randoms(use_true_random=False))
def test_more_trials_extend_fewer_none_repeats_and_spares_go_only_to_an_open_rate(log_rate, best_p, count, noise):
    scores = {}

    def surface(lr, p):
        return scores.setdefault((lr, p), peak_at(10**log_rate)(lr) - (p - best_p) ** 2 + noise.random() / 10)

    few, more = (climb(surface, n, {"p": Range(0.0, 1.0)}, p=0.5) for n in (count, count + 3))
    assert more.points[: len(few.points)] == few.points
    assert len({tuple(point.values()) for point in more.points}) == len(more.points)
    bracketed = min(rates(few)) < rates(few)[few.winner] < max(rates(few))
    assert count <= len(few.points) <= count + 2
    assert bracketed or len(few.points) == count + 2
