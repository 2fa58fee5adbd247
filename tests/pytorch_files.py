"""Programs as `torch.export.save` writes them, and ways to change what is in one."""

import contextlib
import importlib
import json
import zipfile

import pytest

from tilewright.importers.pytorch import conversion, converter


def pytorch():
    """Imported by the tests that use it, and not while they are collected, since that takes seconds."""
    with contextlib.suppress(ImportError):
        importlib.import_module("tqdm").tqdm.monitor_interval = 0  # Its thread would outlive the test.
    pytest.importorskip("onnxscript", reason="the extra 'torch' is not installed")
    return pytest.importorskip("torch", reason="the extra 'torch' is not installed")


def convert_in_process(monkeypatch):
    """Saves loading PyTorch again for each file."""

    def convert(path, folder):
        (folder / converter.REPORT).write_text(json.dumps({"warnings": converter.convert(path, folder)}))

    pytorch()
    monkeypatch.setattr(conversion, "_convert", convert)


def module_of(forward, **parts):
    """A plain tensor among the parts is a buffer."""
    torch = pytorch()
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        (module.register_buffer if type(part) is torch.Tensor else module.__setattr__)(name, part)
    return module


def saved(path, module, *inputs, **options):
    torch = pytorch()
    torch.export.save(torch.export.export(module, inputs, **options), path)
    return path


def members_of(path):
    """Without the folder that they all lie in. JSON is parsed."""
    with zipfile.ZipFile(path) as archive:
        found = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return {name: json.loads(data) if name.endswith(".json") else data for name, data in found.items()}


def write_members(path, members, folder="saved/"):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(folder + name, data if isinstance(data, bytes) else json.dumps(data))
    return path


def tagger():
    """It has tied, transposed and oddly named weights, a keyword, a plain argument, and results by name."""
    torch = pytorch()
    nn = torch.nn

    def forward(self, ids, scale, *, mask):
        x = self.layers["em-bed"](ids) * mask[..., None] * scale
        x = self.norm(x.transpose(1, 2)).transpose(1, 2) @ self.turned + self.row + torch.tensor([1.0, 2, 3, 4])
        x = nn.functional.scaled_dot_product_attention(x, x, x)
        return {"scores": self.head(nn.functional.gelu(x, approximate="tanh")), "none": None, "more": (x.mean(1), mask)}

    torch.manual_seed(0)
    table, head, norm, square = nn.Embedding(11, 4), nn.Linear(4, 11), nn.BatchNorm1d(4), torch.randn(4, 4)
    head.weight = table.weight
    norm.running_mean.normal_()
    layers = nn.ModuleDict({"em-bed": table})
    return module_of(forward, layers=layers, head=head, norm=norm, turned=square.t(), row=square[2]).eval()


def tagger_inputs(batch, length):
    torch = pytorch()
    return torch.randint(11, (batch, length)), torch.rand(batch, length)


def write_tagger(path):
    dim = pytorch().export.Dim
    (ids, mask), sizes = tagger_inputs(2, 5), {0: dim("batch", max=4), 1: dim("length", min=3, max=12)}
    shapes = {"ids": sizes, "scale": None, "mask": sizes}
    return saved(path, tagger(), ids, 3, kwargs={"mask": mask}, dynamic_shapes=shapes)
