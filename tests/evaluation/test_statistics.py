"""Seeded simulations. A world is a list of equally likely kinds of case: how often A and B pass each."""

import random
from statistics import fmean

import pytest

from callboard.evaluation import Attempt, Comparison, Report
from callboard.journal.budget import Usage

WORLDS = {
    "all cases alike": [(0.6, 0.8)],
    "temperature 0": [(1, 1)] * 13 + [(0, 0)] * 3 + [(0, 1)] * 3 + [(1, 0)],
    "mixed": [(0.95, 0.95), (0.9, 1), (0.5, 0.8), (0.1, 0.4), (0.8, 0.5), (0, 0), (0.2, 0.9)],
    "opposite strengths": [(0.9, 0.1), (0.1, 0.9), (1, 1)],
}
TRIALS = 400
NOTHING = Usage()


def report(outcomes):
    made = {
        passed: [
            Attempt(index, "", "", "", [] if passed else ["wrong"], None, [], NOTHING, NOTHING, 0, [], [])
            for index in range(len(outcomes))
        ]
        for passed in {passed for each in outcomes for passed in each}
    }
    attempts = [made[passed][index] for index, each in enumerate(outcomes) for passed in each]
    return Report("app", [], len(outcomes), len(outcomes[0]), attempts)


def simulate(world, cases, repeats):
    rng = random.Random(f"{world}{cases}{repeats}")
    for _ in range(TRIALS):
        drawn = rng.choices(world, k=cases)
        yield Comparison(
            *(
                report([[rng.random() < kind[side] for _ in range(repeats)] for kind in drawn])
                for side in (0, 1)
            )
        )


@pytest.mark.parametrize(
    ("cases", "repeats", "at_most"),
    [(10, 1, 0.985), (20, 1, 0.98), (50, 1, 0.97), (20, 3, 0.985), (50, 3, 0.97)],
)
def test_the_interval_covers_the_truth_about_95_times_in_100(cases, repeats, at_most):
    coverage = []
    for world in WORLDS.values():
        truth = fmean(b - a for a, b in world)
        intervals = [found.interval for found in simulate(world, cases, repeats)]
        coverage.append(fmean(low <= truth <= high for low, high in intervals))
    print(
        f"{cases} cases x {repeats}: {fmean(coverage):.1%}, from {min(coverage):.1%} to {max(coverage):.1%}"
    )
    assert min(coverage) >= 0.92  # 95% less three standard errors of the simulation
    assert 0.94 <= fmean(coverage) <= at_most


@pytest.mark.parametrize(("cases", "repeats"), [(5, 1), (20, 1), (50, 1), (20, 5)])
def test_an_app_is_rarely_called_better_than_itself(cases, repeats):
    winners = [
        found.winner
        for rates in ([0.5], [1, 1, 0.9, 0.5, 0.2, 0])
        for found in simulate([(rate, rate) for rate in rates], cases, repeats)
    ]
    wrong = fmean(winner is not None for winner in winners)
    print(f"{cases} cases x {repeats}: a winner in {wrong:.1%}")
    assert wrong <= 0.065  # 5% and two standard errors, for both directions together


def test_a_real_gap_is_usually_found():
    assert fmean(found.winner == "b" for found in simulate([(0.5, 0.85)], 50, 1)) > 0.9


def test_repeating_the_same_outcomes_adds_no_certainty():
    a, b = [True] * 7 + [False] * 3, [True] * 10
    once, often = (Comparison(*(report([[x] * n for x in side]) for side in (a, b))) for n in (1, 20))
    assert once.interval == often.interval
    assert often.winner is None
    assert often.verdict.startswith("No detectable difference")


def test_one_attempt_a_case_gives_wilsons_interval():
    assert report([[True]] * 8 + [[False]] * 2).interval == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert report([[True]] * 10).interval == pytest.approx((0.7225, 1), abs=1e-4)


def test_pass_hat_k():
    found = report([[True, True, True], [True, True, False], [False] * 3])
    assert found.pass_hat == pytest.approx({1: 5 / 9, 2: (1 + 1 / 3) / 3, 3: 1 / 3})
