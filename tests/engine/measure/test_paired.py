"""Turns on a simulated machine, whose speed drifts by tens of percent and whose runs are sometimes interrupted."""

import math
import random

import pytest

from tilewright.measure.paired import Outcome, compare, settle


class NoisyMachine:
    def __init__(self, seed):
        self.rng, self.runs = random.Random(seed), 0
        self.phase = self.rng.uniform(0, 7)

    def timer(self, cost):
        def run():
            self.runs += 1
            drift = 1.2 + 0.2 * math.sin(self.phase + self.runs / 40)
            interruption = self.rng.uniform(2, 30) if self.rng.random() < 0.05 else 1
            return cost * drift * self.rng.lognormvariate(0, 0.015) * interruption

        return run


def outcomes(cost, hint=math.inf):
    machines = [NoisyMachine(seed) for seed in range(200)]
    return [compare(machine.timer(cost * 1e-6), machine.timer(1e-6), hint) for machine in machines]


def test_a_small_gain_is_found_and_sized_rightly():
    ratios = [outcome.ratio for outcome in outcomes(0.97, hint=1.2e-6)]
    assert sum(0.95 < ratio < 0.99 for ratio in ratios) >= 175


@pytest.mark.parametrize(("cost", "most_wins"), [(1.0, 0), (1.02, 0)])
def test_noise_does_not_pass_for_a_gain(cost, most_wins):
    assert sum(outcome.ratio < 1 for outcome in outcomes(cost)) <= most_wins


class SharedCore:
    """Runs a program for one time slice, and then others for several."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.slice = self.rng.uniform(1.5e-6, 5e-6)
        self.used = self.rng.uniform(0, self.slice)

    def timer(self, cost):
        def run():
            running = cost * self.rng.lognormvariate(0, 0.015)
            waits, self.used = divmod((self.used + 0.3e-6) % self.slice + running, self.slice)
            return running + waits * self.slice * self.rng.randint(2, 8)

        return run


@pytest.mark.parametrize(("cost", "least_wins", "most_wins"), [(0.9, 130, 200), (1.1, 0, 2)])
def test_a_busy_core_gives_no_false_win_and_no_impossible_time(cost, least_wins, most_wins):
    results = [compare(core.timer(cost * 1e-6), core.timer(1e-6), cost * 1e-6) for core in map(SharedCore, range(200))]
    assert least_wins <= sum(outcome.ratio < 1 for outcome in results) <= most_wins
    assert min(outcome.cost_beside(1e-6) for outcome in results) > 0.75 * cost * 1e-6


def test_a_win_over_an_incumbent_that_was_always_interrupted_is_stored_as_a_small_one():
    assert 0.99 < Outcome(ratio=0.1, incumbent=20.0, turns=12).cost_beside(1.0) < 1
    assert Outcome(ratio=0.8, incumbent=1.15, turns=12).cost_beside(1.0) == 0.8


def test_a_clear_loser_gets_one_turn():
    results = outcomes(1.6)
    assert sum(outcome.turns == 1 for outcome in results) >= 180
    assert all(outcome.ratio > 1 for outcome in results)


def test_interruptions_do_not_inflate_a_first_time():
    assert all(0.95e-6 < settle(NoisyMachine(seed).timer(1e-6)) < 1.3e-6 for seed in range(20))
