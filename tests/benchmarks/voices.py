"""Compiles two speech synthesisers whole, and checks them against ONNX Runtime: python -m tests.benchmarks.voices

It downloads them, and so needs huggingface_hub. Each is one library for all lengths, untuned.

Piper is compared with its noise at 0, and then with its usual noise, for which ONNX Runtime gets the library's draws.
Kokoro takes sines of phases in the thousands, and then the angles of their spectrum, so that rounding errors grow into
whole turns. It is compared up to those phases, and again from the spectrum on, which ONNX Runtime gets from us.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tilewright
from tests.benchmarks.models import download
from tests.benchmarks.race import OURS, error_between, lead, race
from tests.benchmarks.ranges import library
from tests.benchmarks.wider import PIPER, SENTENCES, spoken
from tilewright.graph import Value
from tilewright.importers.references import reference_for
from tilewright.tensor import DType

TOLERANCE = 1e-4
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
GENERATOR = "/decoder/decoder/generator"
PHASES = f"{GENERATOR}/m_source/l_sin_gen/Transpose_3_output_0"
SPECTRUM = f"{GENERATOR}/Sqrt_output_0", f"{GENERATOR}/Where_1_output_0"


def compared(path, inputs, name, ours):
    """Whether the tensor agrees, and by what share of ONNX Runtime's largest value it differs."""
    theirs = reference_for(path, inputs, {name: Value(name, ours.shape, DType.of(ours))}).tensors[name]
    error = np.abs(ours - theirs).max() / np.abs(theirs).max() if ours.shape == theirs.shape else np.inf
    return error <= TOLERANCE, f"Differs by {error:.1e}."


def race_piper(budget, threads):
    """With its noise at 0, so that both speak for equally long."""
    path = Path(download(*PIPER)).resolve()
    with tempfile.TemporaryDirectory() as folder:
        ours = library(path, ["--shape", "input=1x1..512", "--max-size", 2048], budget, threads, Path(folder, "piper"))
        for inputs in map(spoken, SENTENCES):
            outputs, times = race({OURS: ours, "onnxruntime": ("onnxruntime", path)}, inputs, threads, 5)
            print(
                f"{inputs['input'].size} phonemes: {1e3 * np.median(times[OURS]):.1f} ms, "
                f"{lead(times, OURS, 'onnxruntime'):.2f}× ONNX Runtime, "
                f"differs by {error_between(outputs[OURS], outputs['onnxruntime']):.1e}"
            )


def piper():
    path = Path(download(*PIPER)).resolve()
    with tilewright.load(path, shapes={"input": (1, range(1, 513))}, max_size=2048) as model:
        for sentence in SENTENCES:
            for noise, width in [(0, 0), (0.667, 0.333)][: 1 + (sentence == SENTENCES[1])]:
                found = model.check(inputs := spoken(sentence, noise, width), tolerance=TOLERANCE)
                yield f"{inputs['input'].size} phonemes, noise {noise}", found.agrees, found.verdict


def kokoro():
    path, rng = Path(download(*KOKORO)).resolve(), np.random.default_rng(0)
    shapes, outputs = {"input_ids": (1, range(3, 513))}, ["waveform", PHASES, *SPECTRUM]
    with tilewright.load(path, shapes=shapes, max_size=1024, cut_outputs=outputs) as model:
        for count in (3, 17):
            inputs = {
                "input_ids": np.array([[0, *rng.integers(43, 69, count), 0]]),
                "style": rng.normal(0, 0.1, (1, 256)).astype(np.float32),
                "speed": np.float32([1]),
            }
            ours = model.run(**inputs)
            label, handed = f"{count} phonemes, {ours['waveform'].size} samples", {n: ours[n] for n in SPECTRUM}
            yield f"{label}: to the phases", *compared(path, inputs, PHASES, ours[PHASES])
            yield f"{label}: from the spectrum", *compared(path, inputs | handed, "waveform", ours["waveform"])


def main():
    voices = {"piper": piper, "kokoro": kokoro}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--voices", nargs="+", choices=voices, default=list(voices))
    parser.add_argument("--race", type=float, metavar="BUDGET", help="only tune Piper this long, and race it")
    parser.add_argument("--threads", type=int, default=1, help="for the race")
    options, verdicts = parser.parse_args(), []
    if options.race is not None:
        return race_piper(options.race, options.threads)
    for name in options.voices:
        start = time.perf_counter()
        for label, agrees, words in voices[name]():
            print(f"{name}, {label}: {words} ({time.perf_counter() - start:.0f} s)", flush=True)
            verdicts.append(agrees)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
