"""Checks tiny models with dynamic axes, from both of PyTorch's exporters: one library each, against ONNX Runtime.

python tests/benchmarks/ranged_exports.py export DIR   # needs torch, transformers 4 and onnxscript
python tests/benchmarks/ranged_exports.py check DIR    # needs Tilewright and onnxruntime
"""

import argparse
import sys
from pathlib import Path

import numpy as np

TOLERANCE = 1e-4
TOKENS, IMAGE = {"ids": ("batch", "tokens"), "mask": ("batch", "tokens")}, {"x": ("batch", 3, "height", "width")}
PAST = {"ids": ("batch", "tokens"), "mask": ("batch", "total"), **dict.fromkeys("kv", ("batch", 2, "past", 8))}
SENTENCES = [{"batch": b, "tokens": n} for b, n in ((2, 9), (1, 1), (4, 64), (3, 17))]
STEPS = [
    {"batch": b, "tokens": n, "past": p, "total": n + p} for b, n, p in ((2, 3, 5), (1, 1, 0), (1, 1, 9), (3, 17, 40))
]


def images(*sizes):
    return [dict(zip(("batch", "height", "width"), size, strict=True)) for size in sizes]


MODELS = {
    "bert": (TOKENS, SENTENCES),
    "roberta": (TOKENS, SENTENCES),
    "t5": (TOKENS, SENTENCES),
    "deberta": (TOKENS, SENTENCES),
    "gpt2": (PAST, STEPS),
    "llama": (PAST, STEPS),
    "vit": (IMAGE, images((2, 24, 40), (1, 8, 8), (3, 64, 72), (1, 33, 19))),
    "segformer": (IMAGE, images((2, 48, 40), (1, 32, 32), (3, 64, 72), (1, 33, 47))),
    "swin": (IMAGE, images((2, 50, 70), (1, 40, 40), (3, 64, 72), (1, 43, 47))),
    "unet": (IMAGE, images((2, 22, 35), (1, 4, 4), (3, 64, 72), (1, 33, 19))),
    "yolo": (IMAGE, images((2, 24, 40), (1, 8, 8), (3, 64, 72), (1, 32, 16))),
    "whisper": ({"x": ("batch", 8, 40)}, [{"batch": b} for b in (2, 1, 4)]),
    "wav2vec2": ({"x": ("batch", "samples")}, [{"batch": b, "samples": n} for b, n in ((2, 400), (1, 40), (3, 2001))]),
}
"""Each model's inputs, and the sizes to try. It is exported at the first, and compiled for a range that holds all."""


def arrays(inputs, sizes):
    rng, made = np.random.default_rng(0), {}
    for name, dimensions in inputs.items():
        shape = [sizes.get(d, d) for d in dimensions]
        made[name] = rng.integers(2, 50, shape) if name in ("ids", "mask") else rng.normal(size=shape).astype("f4")
    if "mask" in made:
        made["mask"] = (made["mask"] > 9) | (np.arange(made["mask"].shape[1]) == 0)
        made["mask"] = made["mask"].astype(np.int64)
    return made


def torch_models():
    """For each name: a module, and the function that runs it."""
    import torch
    import transformers as hub
    from torch import nn
    from torch.nn import functional

    def tiny(kind, **options):
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
        return hub.AutoModel.from_config(kind(**sizes | {"vocab_size": 50} | options))

    def encode(model, ids, mask):
        return model(input_ids=ids, attention_mask=mask)[0]

    def decode(model, ids, mask, k, v):
        cache = hub.DynamicCache()
        cache.update(k, v, 0)
        result = model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True)
        return result[0], *result[1][0]

    def first(model, x):
        return model(x)[0]

    def unet(layers, x):
        near = layers[0](x).relu()
        middle = layers[1](functional.max_pool2d(near, 2)).relu()
        far = layers[2](functional.avg_pool2d(middle, 2))
        rows, columns = (middle.shape[d] - far.shape[d] for d in (2, 3))
        middle = middle + functional.pad(far, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
        return layers[3](torch.cat([near, functional.interpolate(middle, near.shape[2:], mode="bilinear")], 1))

    def yolo(layers, x):
        fine = functional.silu(layers[0](torch.cat([x[..., i::2, j::2] for i in (0, 1) for j in (0, 1)], 1)))
        coarse, boxes = functional.max_pool2d(functional.silu(layers[1](fine)), 5, 1, 2), []
        for stride, level in ((2, fine + functional.interpolate(coarse, scale_factor=2.0)), (4, coarse)):
            grid = torch.meshgrid(*(torch.arange(n, dtype=x.dtype) + 0.5 for n in level.shape[2:]), indexing="ij")
            offsets = level.view(level.shape[0], 2, 4, -1).softmax(2)[:, :, 0]
            boxes.append((offsets + torch.stack(grid).view(1, 2, -1)) * stride)
        return torch.cat(boxes, 2)

    def convolutions(*channels, stride=1):
        return [nn.Conv2d(a, b, 3, stride, 1) for a, b in channels]

    stages = {"depths": [1, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2], "sr_ratios": [2, 1]}
    speech = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 8}
    whisper = {"num_mel_bins": 8, "max_source_positions": 20, "vocab_size": 51865, "decoder_attention_heads": 2}
    return {
        "bert": (tiny(hub.BertConfig), encode),
        "roberta": (tiny(hub.RobertaConfig), encode),
        "t5": (tiny(hub.T5Config, d_kv=8, d_ff=24).encoder, encode),
        "deberta": (
            tiny(hub.DebertaV2Config, relative_attention=True, position_buckets=8, pos_att_type="p2c|c2p"),
            encode,
        ),
        "gpt2": (tiny(hub.GPT2Config), decode),
        "llama": (tiny(hub.LlamaConfig, hidden_size=32, num_attention_heads=4, num_key_value_heads=2), decode),
        "vit": (tiny(hub.ViTConfig, image_size=32, patch_size=8), lambda m, x: m(x, interpolate_pos_encoding=True)[0]),
        "segformer": (tiny(hub.SegformerConfig, num_encoder_blocks=2, **stages), first),
        "swin": (
            tiny(
                hub.SwinConfig, embed_dim=8, depths=[2, 1], num_heads=[1, 2], num_attention_heads=[1, 2], window_size=4
            ),
            first,
        ),
        "unet": (
            nn.ModuleList([*convolutions((3, 8), (8, 8)), nn.ConvTranspose2d(8, 8, 2, 2), nn.Conv2d(16, 2, 1)]),
            unet,
        ),
        "yolo": (nn.ModuleList([*convolutions((12, 8)), *convolutions((8, 8), stride=2)]), yolo),
        "whisper": (tiny(hub.WhisperConfig, decoder_layers=1, **whisper).encoder, first),
        "wav2vec2": (tiny(hub.Wav2Vec2Config, num_conv_pos_embedding_groups=2, **speech), first),
    }


def export(folder):
    import torch

    class Bound(torch.nn.Module):
        def __init__(self, model, run):
            super().__init__()
            self.model, self.run = model, run

        def forward(self, *inputs):
            return self.run(self.model, *inputs)

    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    for name, parts in torch_models().items():
        inputs, (sizes, *_) = MODELS[name]
        axes = {key: {d: x for d, x in enumerate(shape) if isinstance(x, str)} for key, shape in inputs.items()}
        free = tuple(dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes.values())
        ways = {"torchscript": {"dynamo": False, "dynamic_axes": axes}, "dynamo": {"dynamic_shapes": (free,)}}
        example = tuple(map(torch.from_numpy, arrays(inputs, sizes).values()))
        for exporter, options in ways.items():
            path = folder / f"{name}.{exporter}.onnx"
            try:
                torch.onnx.export(
                    Bound(*parts).eval(), example, path, input_names=list(inputs), verbose=False, **options
                )
            except Exception as error:
                print(f"{path.stem}: PyTorch cannot export it ({type(error).__name__})")
    return 0


def ranges(inputs, trials):
    spans = {label: range(min(x[label] for x in trials), max(x[label] for x in trials) + 1) for label in trials[0]}
    return {name: [spans.get(d, d) for d in dimensions] for name, dimensions in inputs.items()}


def check(folder):
    import onnxruntime

    import tilewright

    errors = []
    for path in sorted(folder.glob("*.onnx")):
        inputs, trials = MODELS[path.name.partition(".")[0]]
        session, worst = onnxruntime.InferenceSession(path), 0
        with tilewright.load(path, shapes=ranges(inputs, trials), db=folder / "records.db") as model:
            for feed in (arrays(inputs, sizes) for sizes in trials):
                for actual, expected in zip(model.run(**feed).values(), session.run(None, feed), strict=True):
                    apart = np.abs(actual - expected).max() if actual.shape == expected.shape else np.inf
                    worst = np.maximum(worst, apart / np.abs(expected).max())
        errors.append(worst)
        print(f"{path.stem}: differs by {worst:.1e} of the largest output at {len(trials)} sizes", flush=True)
    return 0 if errors and all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["export", "check"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    sys.exit({"export": export, "check": check}[arguments.action](arguments.folder))
