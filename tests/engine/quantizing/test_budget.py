import math

from tilewright.quantizing.budget import Option, fitted
from tilewright.quantizing.layers import Level


def test_a_layer_that_harms_more_than_it_showed_alone_goes_back_before_the_others():
    shown = {f"layer{k}": 1e-4 * (k + 1) for k in range(20)}
    true = shown | {"layer0": 1.0}
    options = {name: [Option(Level.INT8, x, 1, 1), Option(Level.FLOAT, 0, 2, 2)] for name, x in shown.items()}

    def error_of(stop):
        return math.sqrt(sum(true[name] for name, level in stop.levels.items() if level is Level.INT8))

    stops, place = fitted(options, error_of, 0.2, floats_last=False)
    assert [name for name, level in stops[place].levels.items() if level is Level.FLOAT] == ["layer0"]


def test_with_no_fpu_every_layer_takes_16_bits_before_any_takes_floats():
    def ladder(noise):
        return [Option(Level.INT8, noise, 1, 1), Option(Level.INT16, noise / 2, 2, 2), Option(Level.FLOAT, 0, 3, 3)]

    stops, _ = fitted({"a": ladder(1), "b": ladder(1e-6)}, lambda stop: stop.noise**0.5, 2, floats_last=True)
    assert [stop.changed for stop in stops] == [None, "a", "b", "a", "b"]
