"""Compiles two speech synthesisers whole, and checks them against ONNX Runtime: python -m tests.benchmarks.voices

It downloads them, and so needs huggingface_hub. Each is one library for all lengths, untuned.

Piper is compared with its noise at 0, and then with its usual noise, for which ONNX Runtime gets the library's draws.
Kokoro takes sines of phases in the thousands, and then the angles of their spectrum, so that rounding errors grow into
whole turns. It is compared up to those phases, and again from the spectrum on, which ONNX Runtime gets from us.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np

import tilewright
from tests.benchmarks.models import download
from tilewright.graph import Value
from tilewright.importers.references import reference_for
from tilewright.tensor import DType

TOLERANCE = 1e-4
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
SENTENCES = ["hˈaɪ", "ðə kwˈɪk bɹˈaʊn fˈɑːks.", "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ. " * 2]  # noqa: RUF001
GENERATOR = "/decoder/decoder/generator"
PHASES = f"{GENERATOR}/m_source/l_sin_gen/Transpose_3_output_0"
SPECTRUM = f"{GENERATOR}/Sqrt_output_0", f"{GENERATOR}/Where_1_output_0"


def error_of(path, inputs, name, ours):
    """As a share of ONNX Runtime's largest value."""
    theirs = reference_for(path, inputs, {name: Value(name, ours.shape, DType.of(ours))}).tensors[name]
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max()) if ours.shape == theirs.shape else np.inf


def piper():
    path = Path(download(*PIPER)).resolve()
    numbers = json.loads(Path(download(PIPER[0], f"{PIPER[1]}.json")).read_bytes())["phoneme_id_map"]
    with tilewright.load(path, shapes={"input": (1, range(1, 513))}, max_size=2048) as model:
        for sentence in SENTENCES:
            ids = [n for sign in f"^{sentence}" for n in (*numbers[sign], *numbers["_"])] + numbers["$"]
            inputs = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}
            audio = model.run(**inputs)["output"]
            yield f"{len(ids)} phonemes, {audio.size} samples", error_of(path, inputs, "output", audio)
            if sentence == SENTENCES[1]:
                yield (
                    "the same with noise",
                    model.check(inputs | {"scales": np.float32([0.667, 1, 0.333])}).outputs[0].error,
                )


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
            yield f"{label}: to the phases", error_of(path, inputs, PHASES, ours[PHASES])
            yield f"{label}: from the spectrum", error_of(path, inputs | handed, "waveform", ours["waveform"])


def main():
    voices = {"piper": piper, "kokoro": kokoro}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--voices", nargs="+", choices=voices, default=list(voices))
    errors = []
    for name in parser.parse_args().voices:
        start = time.perf_counter()
        for label, error in voices[name]():
            print(f"{name}, {label}: differs by {error:.1e} ({time.perf_counter() - start:.0f} s)", flush=True)
            errors.append(error)
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
