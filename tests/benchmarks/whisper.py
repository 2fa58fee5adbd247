"""Checks whisper-tiny against PyTorch, and races it against ONNX Runtime: python -m tests.benchmarks.whisper --help

espeak-ng speaks a sentence, and each runtime takes it from features to tokens, always by the likeliest. ONNX Runtime
runs the same two files. What is missing from --keep is made first, which needs optimum-onnx, torch and transformers.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnxruntime

from tests.benchmarks.race import OURS, SETTLING_SECONDS, lead, tilewright
from tests.benchmarks.wider import WHISPER, export_with_optimum
from tilewright_resources.loader import Library

SENTENCE = "The weather is fine today, so we will walk to the station and take the first train into the city."
START, END, MOST_TOKENS = [50258, 50259, 50359, 50363], 50257, 100
RATE, HEADS, DEPTH = 16_000, 6, 64
ENCODER, DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"
FLAGS = {
    ENCODER: ["--shape", "input_features=1x80x3000"],
    DECODER: ["--context", 448, "--shape", "encoder_hidden_states=1x1500x384", "--typical", "input_ids=1x4"],
}


def greedy(step):
    """`step` takes the new tokens, and gives the logits."""
    tokens = []
    while len(tokens) < MOST_TOKENS and END not in tokens:
        tokens.append(int(step(np.array([tokens[-1:] or START]))[0, -1].argmax()))
    return tokens


def spoken(path):
    """The sentence's features, and PyTorch's tokens for them."""
    if not path.exists():
        import torch
        import transformers

        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", path.with_suffix(".wav"), SENTENCE], check=True)
        with wave.open(str(path.with_suffix(".wav"))) as file:
            samples, rate = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15, file.getframerate()
        audio = np.fft.irfft(np.fft.rfft(samples), len(samples) * RATE // rate) * RATE / rate
        features = transformers.WhisperFeatureExtractor()(audio, sampling_rate=RATE, return_tensors="pt").input_features
        model, seen = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).eval(), []

        def step(ids):
            seen.extend(ids[0].tolist())
            return model(encoder_outputs=encoded, decoder_input_ids=torch.tensor([seen]), use_cache=False).logits

        with torch.no_grad():
            encoded = model.model.encoder(features)
            np.savez(path, features=features.numpy(), tokens=greedy(step))
    with np.load(path) as stored:
        return stored["features"], stored["tokens"].tolist()


def export(model, budget, threads, folder):
    """Each graph gets half of the budget."""
    common = ["--threads", threads, "--db", folder.with_suffix(".db")]
    for name in FLAGS if budget else ():
        tilewright("tune", model / name, *FLAGS[name], "--budget", budget / 2, *common)
    tilewright(
        "export", model / ENCODER, model / DECODER, *FLAGS[ENCODER], *FLAGS[DECODER], "--output", folder, *common
    )


def ours(folder, threads):
    opened = Library(folder)
    encoder, decoder = (opened.model(entry["name"]) for entry in opened.manifest["models"])

    def transcribe(features):
        (states,) = encoder.run_list([features])
        decoder.reset()
        return greedy(lambda ids: decoder.run({"input_ids": ids, "encoder_hidden_states": states})["logits"])

    return transcribe


def theirs(folder, threads):
    """Only one of its two pools of threads has work at a time, so neither spins."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    encoder, decoder = (onnxruntime.InferenceSession(folder / name, options) for name in (ENCODER, DECODER))
    names = [item.name.replace("present", "past_key_values") for item in decoder.get_outputs()[1:]]

    def transcribe(features):
        feeds = {name: np.zeros((1, HEADS, 0, DEPTH), np.float32) for name in names}
        feeds |= {"encoder_hidden_states": encoder.run(None, {"input_features": features})[0]}
        takes_positions = any(item.name == "cache_position" for item in decoder.get_inputs())

        def step(ids):
            past = feeds[names[0]].shape[2]
            feeds.update({"cache_position": np.arange(past, past + ids.size)} if takes_positions else {})
            logits, *presents = decoder.run(None, feeds | {"input_ids": ids, "use_cache_branch": np.array([past > 0])})
            feeds.update((name, x) for name, x in zip(names, presents, strict=True) if not past or "decoder" in name)
            return logits

        return greedy(step)

    return transcribe


_opened = []


def _turn(opener, folder, threads, features):
    if not _opened:
        _opened.append(opener(folder, threads))
        _opened[0](features)
    start = time.perf_counter()
    return _opened[0](features), time.perf_counter() - start


def contest(sources, features, expected, threads, turns):
    times, tokens = {name: [] for name in sources}, {}
    with ExitStack() as stack:
        pools = {x: stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for x in sources}
        for name in [*sources] * turns:
            time.sleep(SETTLING_SECONDS)
            tokens[name], seconds = pools[name].submit(_turn, *sources[name], threads, features).result()
            times[name].append(seconds)
    for name, own in times.items():
        verdict = "PyTorch's" if tokens[name] == expected else f"NOT PyTorch's: {tokens[name]}"
        print(
            f"{name}, threads {threads}: {1e3 * statistics.median(own):.0f} ms, "
            f"our lead {lead(times, OURS, name):.2f}×; {len(tokens[name])} tokens, {verdict}"
        )
    return tokens[OURS] == expected


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--budget", type=float, default=180, help="seconds of tuning; 0 for none")
    parser.add_argument("--keep", type=Path, help="a folder for the models and libraries; those that exist are reused")
    parser.add_argument("--model", type=Path, help="the folder of Optimum's export, if it is elsewhere")
    parser.add_argument("--turns", type=int, default=7)
    options, verdicts = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        (keep := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        if not ((model := options.model or keep / "whisper") / DECODER).exists():
            export_with_optimum(WHISPER, model)
        features, expected = spoken(keep / "spoken.npz")
        for threads in options.threads:
            if not (folder := keep / f"whisper-{threads}-{options.budget:.0f}").exists():
                export(model, options.budget, threads, folder)
            sources = {OURS: (ours, folder), "onnxruntime": (theirs, model)}
            verdicts.append(contest(sources, features, expected, threads, options.turns))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
