"""Checks that trained models from PyTorch compile: as ONNX files against ONNX Runtime, and as programs against PyTorch.

python -m tests.benchmarks.pytorch_exports export DIR              # needs torch, transformers and onnxscript
python -m tests.benchmarks.pytorch_exports check DIR               # needs Tilewright and onnxruntime
python -m tests.benchmarks.pytorch_exports programs DIR [NAME...]  # needs transformers and the extra torch
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

from tests.benchmarks.hub_models import classifier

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


def resnet50():
    """The module, its dynamic shapes, and the inputs of some calls. It is exported on the first."""
    import torch

    return classifier("microsoft_resnet50"), None, [{"input": torch.randn(1, 3, 224, 224)}]


def text_model(source, **fixed):
    import torch
    import transformers

    def tokens(batch, length):
        mask = torch.arange(length) <= torch.randint(length, (batch, 1))
        return {"input_ids": torch.randint(20_000, (batch, length)), "attention_mask": mask.long()}

    sizes = {0: torch.export.Dim("batch", max=4), 1: torch.export.Dim("tokens", max=128)}
    calls = [tokens(*shape) for shape in ((2, 9), (1, 1), (4, 128), (3, 17))]
    return transformers.AutoModel.from_pretrained(source, **fixed).eval(), dict.fromkeys(calls[0], sizes), calls


PROGRAMS = {
    "resnet50": resnet50,
    "minilm": lambda: text_model("sentence-transformers/all-MiniLM-L6-v2"),
    "distilgpt2": lambda: text_model("distilbert/distilgpt2", use_cache=False),
}


def programs(folder, *names):
    import torch

    import tilewright

    folder.mkdir(parents=True, exist_ok=True)
    errors = []
    for name in names or PROGRAMS:
        torch.manual_seed(0)
        (module, sizes, calls), path, apart = PROGRAMS[name](), folder / f"{name}.pt2", []
        torch.export.save(torch.export.export(module, (), calls[0], dynamic_shapes=sizes), path)
        with tilewright.load(path, db=folder / "records.db") as model, torch.no_grad():
            for inputs in calls:
                actual, expected = model.run(**inputs), module(**inputs)
                apart += [np.abs(actual[key] - x.numpy()).max() / x.abs().max().item() for key, x in expected.items()]
        errors.append(np.max(apart))
        print(f"{path.name}: differs from PyTorch by {errors[-1]:.1e} of the largest output in {len(calls)} calls")
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["export", "check", "programs"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    actions = {"export": export, "check": check, "programs": programs}
    sys.exit(actions[arguments.action](arguments.folder, *arguments.names))
