"""Trained image classifiers from the Hugging Face hub. Needs torch and onnxscript, and transformers or timm and pillow.

Each takes `input`, a 1x3x224x224 RGB picture in 0..1 less MEAN and over DEVIATION, and gives ImageNet's 1,000 `logits`.
"""

import importlib.util
import sys
from pathlib import Path
from unittest.mock import MagicMock

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
REPOSITORIES = {
    "microsoft_resnet50": "microsoft/resnet-50",
    "mobilenet_v3_small": "timm/mobilenetv3_small_100.lamb_in1k",
    "mobilenet_v3_large": "timm/mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k",
}


def classifier(name: str):
    """The `nn.Module`, in evaluation mode."""
    import torch

    class Logits(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, input):
            result = self.model(input)
            return {"logits": getattr(result, "logits", result)}

    if (repository := REPOSITORIES[name]).startswith("timm/"):
        return Logits(_timm().create_model(f"hf-hub:{repository}", pretrained=True)).eval()
    import transformers

    return Logits(transformers.ResNetForImageClassification.from_pretrained(repository)).eval()


def write_onnx(name: str, path: Path) -> None:
    import torch

    example = (torch.zeros(1, 3, 224, 224),)
    options = {"output_names": ["logits"], "opset_version": 18, "external_data": False, "verbose": False}
    torch.onnx.export(classifier(name), example, path, **options)


def _timm():
    """It imports torchvision, which these networks do not use and not every build of PyTorch has."""
    if "timm" in sys.modules or importlib.util.find_spec("torchvision"):
        return importlib.import_module("timm")
    parts = ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets")
    absent = {f"torchvision{part}": MagicMock(FrozenBatchNorm2d=type("Absent", (), {})) for part in parts}
    sys.modules.update(absent)
    try:
        return importlib.import_module("timm")
    finally:
        for name in absent:
            del sys.modules[name]
