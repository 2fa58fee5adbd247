"""Duels on a simulated machine, whose speed drifts by tens of percent and whose runs are sometimes interrupted."""

import math
import random

import pytest

from tilewright.devices.duel import duel, settle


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
    return [duel(machine.timer(cost * 1e-6), machine.timer(1e-6), hint) for machine in machines]


def test_a_small_gain_is_found_and_sized_rightly():
    ratios = [outcome.ratio for outcome in outcomes(0.97, hint=1.2e-6)]
    assert sum(0.95 < ratio < 0.99 for ratio in ratios) >= 175


@pytest.mark.parametrize(("cost", "most_wins"), [(1.0, 10), (1.02, 0)])
def test_noise_does_not_pass_for_a_gain(cost, most_wins):
    assert sum(outcome.ratio < 1 for outcome in outcomes(cost)) <= most_wins


def test_a_clear_loser_gets_one_turn():
    results = outcomes(1.6)
    assert sum(outcome.turns == 1 for outcome in results) >= 180
    assert all(outcome.ratio > 1 for outcome in results)


def test_interruptions_do_not_inflate_a_first_time():
    assert all(0.95e-6 < settle(NoisyMachine(seed).timer(1e-6)) < 1.3e-6 for seed in range(20))
