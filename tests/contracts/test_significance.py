import random

import pytest

from model_contracts.significance import Moments, p_above_zero, p_higher_mean, p_more_losses


@pytest.mark.parametrize(("losses", "wins", "p"), [(0, 0, 1), (8, 0, 1 / 256), (9, 1, 11 / 1024), (0, 5, 1)])
def test_mcnemars_test_is_exact(losses, wins, p):
    assert p_more_losses(losses, wins) == pytest.approx(p)


def test_mcnemars_test_takes_large_counts():
    assert p_more_losses(50_000, 50_000) == pytest.approx(0.5, abs=0.01)


def test_the_paired_test_matches_students_table():
    # With 9 degrees of freedom, 1% of t lies above 2.821. These values have a standard error of a third.
    values = [2.821 / 3 + sign for sign in (1, -1) * 5]
    assert p_above_zero(Moments.of(*values)) == pytest.approx(0.01, rel=0.05)
    assert p_above_zero(Moments.of(*[-value for value in values])) > 0.98
    assert p_above_zero(Moments.of(5, 5, 5)) == 1
    assert p_above_zero(Moments.of(*[0] * 20)) == 1


def test_equal_classifiers_seldom_look_different_and_a_worse_one_does():
    chance = random.Random(0)

    def errors(rate, count):
        return Moments.of(*(chance.random() < rate for _ in range(count)))

    assert sum(p_higher_mean(errors(0.05, 300), errors(0.05, 30)) < 0.01 for _ in range(300)) <= 3
    assert p_higher_mean(errors(0.2, 300), errors(0.05, 300)) < 0.001
