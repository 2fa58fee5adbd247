"""Quantises trained models, and checks their error and speed: python -m tests.benchmarks.quantizing --help

resnet    microsoft/resnet-50, from 18 photographs. On the others, its error is no larger than that of the file from
          ONNX Runtime's per-channel quantiser. It is 1.15 times as fast as ONNX Runtime and OpenVINO are on that file.
minilm    Xenova/all-MiniLM-L6-v2. Embeddings of other sentences have a cosine of 0.99 with the float ones. With VNNI,
          it is 1.8 times as fast as the float library.
mobile    MobileNetV3 and EfficientNet, which ONNX Runtime's quantiser harms, stay within their budgets on the others.

The photographs are any 30 or more, such as those of scikit-image and of Debian's opencv-doc.
Errors are those of ONNX Runtime with its optimisations off, where its sums cannot saturate.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

from tests.benchmarks.hub_models import DEVIATION, MEAN
from tests.benchmarks.models import FOLDER, download, model_file
from tests.benchmarks.race import OURS, export, lead, race
from tilewright.targets import load_target

CALIBRATING, SENTENCES = 18, 40
OVER_PEERS, OVER_FLOAT, COSINE = 1.15, 1.8, 0.99
MOBILE = ["mobilenet_v3_small", "mobilenet_v3_large", "efficientnet_b0"]


def photographs(folder):
    """Those to quantise with, and the others."""
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(paths) < CALIBRATING + 12:
        raise SystemExit(f"{folder} has {len(paths)} photographs; give at least {CALIBRATING + 12}")
    pixels = [np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (224, 224))) for path in paths]
    arrays = np.float32((np.stack(pixels) / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2)[:, None]
    samples = [{"input": np.ascontiguousarray(x)} for x in np.random.default_rng(0).permutation(arrays)]
    return samples[:CALIBRATING], samples[CALIBRATING:]


def sentences():
    """Those to quantise with, the others, and 128 tokens to race on."""
    document = json.loads(Path(download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).read_bytes())
    numbers, lines = document["model"]["vocab"], Path(__file__).with_name("sentences.txt").read_text().splitlines()

    def pieces(word, prefix=""):
        end = next(end for end in range(len(word), 0, -1) if prefix + word[:end] in numbers)
        return [numbers[prefix + word[:end]], *(pieces(word[end:], "##") if word[end:] else ())]

    def encoded(text):
        ids = [piece for word in re.findall(r"\w+|\S", text.lower()) for piece in pieces(word)]
        return tokens([numbers["[CLS]"], *ids[:126], numbers["[SEP]"]])

    return list(map(encoded, lines[:SENTENCES])), list(map(encoded, lines[SENTENCES:])), encoded(" ".join(lines))


def tokens(ids):
    ids = np.array([ids], np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def outputs(path, samples):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    return [np.float64(session.run(None, sample)[0]) for sample in samples]


def error(found, exact):
    return float(np.linalg.norm(np.subtract(found, exact)) / np.linalg.norm(exact))


def described(found, exact):
    agreeing = np.mean(np.argmax(found, -1) == np.argmax(exact, -1))
    largest = np.abs(np.subtract(found, exact)).max() / np.abs(exact).max()
    return f"error {error(found, exact):.4f}, largest difference {largest:.4f}, top-1 agreement {agreeing:.0%}"


def quantized(path, samples, options, name):
    """Our file and its report."""
    output, report = options.keep / f"{name}_int8.onnx", options.keep / f"{name}_int8.json"
    if not report.exists():
        with tempfile.TemporaryDirectory() as folder:
            for number, sample in enumerate(samples):
                np.savez(Path(folder, f"{number:03}.npz"), **sample)
            command = [sys.executable, "-m", "tilewright_app", "quantize", path, "--samples", folder, "--json"]
            start, command = time.monotonic(), [*command, "--output", output, "--target", options.target]
            document = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        report.write_text(json.dumps(document | {"seconds": time.monotonic() - start}))
    result = json.loads(report.read_text())
    kinds = [f"{x['precision']}{' with 7-bit weights' * (x['weight_bits'] == 7)}" for x in result["layers"]]
    counts = ", ".join(f"{kinds.count(kind)} {kind}" for kind in sorted(set(kinds)))
    print(f"{name}: in {result['seconds']:.0f} s, error {result['error']:.4f} of {result['max_error']}; {counts}")
    return output, result


def by_onnxruntime(path, samples, options):
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    if not (output := options.keep / f"{path.stem}_onnxruntime.onnx").exists():
        remaining = iter(samples)
        reader = SimpleNamespace(get_next=lambda: next(remaining, None))
        quantize_static(path, output, reader, QuantFormat.QDQ, per_channel=True, activation_type=QuantType.QUInt8)
    return output


def library(path, inputs, options):
    """Its records are kept, so that a later run can tune on, or with --budget 0 only race."""
    (folder := options.keep / path.stem).mkdir(exist_ok=True)
    settings = SimpleNamespace(target=options.target, precision="float32", db=None, budget=options.budget)
    export(path, inputs, options.threads, settings, folder)
    return OURS, folder / "library"


def raced(sources, inputs, options):
    """The outputs, and how many times as fast as each other contestant the library is."""
    found, times = race(sources, inputs, options.threads, options.turns, avx2_only=options.target == "x86-64-v3")
    leads = {name: lead(times, OURS, name) for name in times if name != OURS}
    for name, turns in times.items():
        print(
            f"  {name}: {1e3 * statistics.median(turns):.2f} ms" + (f" ({leads[name]:.2f}×)" if name in leads else "")
        )
    return found, leads


def both_errors(name, options):
    path, (samples, others) = model_file(name, options.folder), photographs(options.photographs)
    (ours, report), theirs = quantized(path, samples, options, name), by_onnxruntime(path, samples, options)
    exact, found, plain = (outputs(file, others) for file in (path, ours, theirs))
    print(f"  on {len(others)} others: {described(found, exact)}\n  ONNX Runtime's file: {described(plain, exact)}")
    return (
        SimpleNamespace(ours=ours, theirs=theirs, inputs=others[0], exact=exact[0], budget=report["max_error"]),
        error(found, exact),
        error(plain, exact),
    )


def resnet(options):
    made, ours, theirs = both_errors("microsoft_resnet50", options)
    yield ours <= theirs, "ResNet-50's error is larger than that of ONNX Runtime's file"
    if options.race:
        peers = {peer: (peer, made.theirs) for peer in ("onnxruntime", "openvino")}
        found, leads = raced({OURS: library(made.ours, made.inputs, options), **peers}, made.inputs, options)
        print("  errors there: " + ", ".join(f"{name} {error(own[0], made.exact):.4f}" for name, own in found.items()))
        yield error(found[OURS][0], made.exact) <= 2 * made.budget, "ResNet-50's library is wrong"
        yield len(leads) == 2 and min(leads.values()) >= OVER_PEERS, f"ResNet-50 does not lead both by {OVER_PEERS}"


def minilm(options):
    def embedding(states):
        return states[0].mean(0) / np.linalg.norm(states[0].mean(0))

    path, (samples, others, long) = model_file("minilm", options.folder), sentences()
    ours, _ = quantized(path, samples, options, "minilm")
    cosines = [embedding(a) @ embedding(b) for a, b in zip(outputs(ours, others), outputs(path, others), strict=True)]
    print(f"  on {len(others)} others: least cosine {min(cosines):.4f}, mean {np.mean(cosines):.4f}")
    yield min(cosines) >= COSINE, f"a cosine of MiniLM's is under {COSINE}"
    if options.race:
        found, leads = raced({OURS: library(ours, long, options), "float": library(path, long, options)}, long, options)
        cosine = embedding(found[OURS][0]) @ embedding(found["float"][0])
        print(f"  cosine of the libraries there: {cosine:.4f}")
        yield cosine >= COSINE, "MiniLM's library is wrong"
        if any(map(load_target(options.target).has, ("avx512vnni", "avxvnni"))):
            yield leads["float"] >= OVER_FLOAT, f"MiniLM is not {OVER_FLOAT} times as fast as in float"


def mobile(options):
    for name in options.mobile:
        made, ours, theirs = both_errors(name, options)
        yield theirs > made.budget, f"plain int8 does not harm {name}, so it shows nothing"
        yield ours <= made.budget, f"{name} is over its budget"


def main():
    parts = {part.__name__: part for part in (resnet, minilm, mobile)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--photographs", type=Path, help="a folder of them")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the float models are kept")
    parser.add_argument("--keep", type=Path, help="where quantised files and records are kept, and found again")
    parser.add_argument("--mobile", nargs="+", choices=MOBILE, default=MOBILE)
    parser.add_argument("--race", action="store_true", help="also tune the libraries, and time them")
    parser.add_argument("--budget", type=float, default=180, help="seconds of tuning for each library")
    parser.add_argument("--target", default="host")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    if options.photographs is None and options.parts != ["minilm"]:
        parser.error("resnet and mobile need --photographs")
    with tempfile.TemporaryDirectory() as folder:
        options.keep = options.keep or Path(folder)
        options.keep.mkdir(parents=True, exist_ok=True)
        if faults := [fault for name in options.parts for holds, fault in parts[name](options) if not holds]:
            raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
