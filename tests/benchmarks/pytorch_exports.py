"""Checks that transformers exported from PyTorch compile and agree with ONNX Runtime.

python tests/benchmarks/pytorch_exports.py export DIR   # needs torch, transformers and onnxscript
python tests/benchmarks/pytorch_exports.py check DIR    # needs Tilewright and onnxruntime
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

TOLERANCE = 1e-4


def export(folder):
    import torch
    import transformers

    class Bare(torch.nn.Module):
        """A model's first result, from positional inputs."""

        def __init__(self, model, names, **fixed):
            super().__init__()
            self.model, self.names, self.fixed = model, names, fixed

        def forward(self, *inputs):
            return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)[0]

    torch.manual_seed(0)
    tokens = {"input_ids": torch.randint(50_000, (1, 64)), "attention_mask": (torch.arange(64) < 50).long()[None]}
    models = {
        "distilgpt2": (transformers.GPT2LMHeadModel, "distilbert/distilgpt2", tokens),
        "vit_base": (
            transformers.ViTForImageClassification,
            "google/vit-base-patch16-224",
            {"pixel_values": torch.randn(1, 3, 224, 224)},
        ),
        "whisper_tiny_encoder": (
            transformers.WhisperModel,
            "openai/whisper-tiny",
            {"input_features": torch.randn(1, 80, 3000)},
        ),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, (kind, source, inputs) in models.items():
        model = kind.from_pretrained(source)
        fixed = {"use_cache": False} if "input_ids" in inputs else {}
        bare = Bare(model.encoder if name.endswith("encoder") else model, list(inputs), **fixed).eval()
        for exporter in ("dynamo", "torchscript"):
            path = folder / f"{name}.{exporter}.onnx"
            torch.onnx.export(
                bare, tuple(inputs.values()), path, input_names=list(inputs), dynamo=exporter == "dynamo", verbose=False
            )
            np.savez(path.with_suffix(".npz"), **{key: value.numpy() for key, value in inputs.items()})
    return 0


def check(folder):
    import onnxruntime

    import tilewright

    errors = []
    for path in sorted(folder.glob("*.onnx")):
        inputs, start = dict(np.load(path.with_suffix(".npz"))), time.perf_counter()
        with tilewright.load(path, db=folder / "records.db") as model:
            (actual,) = model.run(**inputs).values()
        seconds = time.perf_counter() - start
        (expected,) = onnxruntime.InferenceSession(path).run(None, inputs)
        errors.append(np.abs(actual - expected).max() / np.abs(expected).max())
        print(f"{path.stem}: differs by {errors[-1]:.1e} of the largest output; compiled and run in {seconds:.0f} s")
    return 0 if errors and all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["export", "check"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    sys.exit({"export": export, "check": check}[arguments.action](arguments.folder))
