"""Times the exact planner on generated problems that are known to fit, in seconds of CPU time.

python -m tests.benchmarks.allocation [--problems 10] [--budget 60]
"""

import argparse
import random
import statistics
import time
from dataclasses import replace

from tilewright.memory.exact import pack_exactly
from tilewright.memory.packing import Block, Problem, pack_greedily

SIDE = 1024
"""The capacity, and the length of time."""


def tiled(rng, count):
    """The whole of memory and time, cut again and again into strips or pinwheels."""
    blocks = [Block(SIDE, 0, SIDE)]
    while len(blocks) < count:
        (chosen,) = rng.choices(range(len(blocks)), [(b.size - 3) * (b.upper - b.lower - 3) for b in blocks])
        blocks += [
            piece for piece in _pieces(rng, blocks.pop(chosen)) if min(piece.size, piece.upper - piece.lower) > 2
        ]
    return blocks


def _pieces(rng, block):
    size, lower, upper = block.size, block.lower, block.upper
    (a, b), (s, t) = sorted(rng.sample(range(1, size), 2)), sorted(rng.sample(range(lower + 1, upper), 2))
    stacked = [(a, lower, upper), (b - a, lower, upper), (size - b, lower, upper)]
    chained = [(size, lower, s), (size, s, t), (size, t, upper)]
    pinwheel = [(a, lower, t), (b, t, upper), (size - b, s, upper), (size - a, lower, s), (b - a, s, t)]
    return [Block(*piece) for piece in rng.choices([stacked, chained, pinwheel], [3, 3, 1])[0]]


def holed(rng, count):
    """A tiling with one block in twelve left out."""
    return [block for block in tiled(rng, count) if rng.random() > 1 / 12]


def frayed(rng, count):
    """A tiling whose blocks have lost up to a tenth of their size and lifetime, so that no two of them match."""

    def less(length):
        return round(length * rng.random() / 10)

    return [replace(b, size=b.size - less(b.size), upper=b.upper - less(b.upper - b.lower)) for b in tiled(rng, count)]


def heaped(rng, count):
    """Random blocks, each dropped on the lowest part of the heap and cut off at the top."""
    skyline, blocks, side = [0] * SIDE, [], round(2 * SIDE / count**0.5)
    while (floor := min(skyline)) < SIDE:
        lower = upper = skyline.index(floor)
        longest = rng.randint(side // 4, side * 2)
        while upper < SIDE and upper - lower < longest and skyline[upper] <= floor + side // 8:
            upper += 1
        bottom = max(skyline[lower:upper])
        top = min(SIDE, bottom + rng.randint(side // 8, side))
        skyline[lower:upper] = [top] * (upper - lower)
        blocks += [Block(top - bottom, lower, upper)] if top > bottom and upper - lower > 4 else []
    return blocks


FAMILIES = (tiled, holed, frayed, heaped)


def generated(family, seed):
    rng = random.Random(seed)
    blocks = family(rng, rng.randint(150, 450))
    return Problem(rng.sample(blocks, len(blocks)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=10)
    parser.add_argument("--budget", type=float, default=60)
    options = parser.parse_args()
    print("| Family | Greedy fits | Exact fits | Median | Slowest |\n|---|---|---|---|---|")
    for family in FAMILIES:
        greedy, exact, seconds = 0, 0, []
        for seed in range(options.problems):
            problem, start = generated(family, seed), time.process_time()
            exact += pack_exactly(problem, SIDE, options.budget).height <= SIDE
            seconds.append(time.process_time() - start)
            greedy += pack_greedily(problem).height <= SIDE
        print(f"| {family.__name__} | {greedy} | {exact} | {statistics.median(seconds):.2f} s | {max(seconds):.2f} s |")


if __name__ == "__main__":
    main()
