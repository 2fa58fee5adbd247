"""Further families of models, shortened and with random weights, as PyTorch exports them. They need transformers.

They show where a first schedule or a layout suits only the usual benchmarks: python -m tests.benchmarks.race --families
"""

PICTURE, TOKENS, SOUND = (1, 3, 224, 224), (1, 128), (1, 32000)
SMALL = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536, "num_hidden_layers": 2}
TINY = {"hidden_size": 192, "num_attention_heads": 3, "num_hidden_layers": 4}
DINO = {"model_type": "dinov2", **TINY, "image_size": 252, "out_indices": [1, 2, 3, 4], "reshape_hidden_states": False}
MOBILE = {"hidden_sizes": [96, 120, 144], "neck_hidden_sizes": [16, 32, 48, 64, 80, 96, 384]}

FAMILIES = {
    "deit": ("ViTForImageClassification", {**TINY, "intermediate_size": 768}, PICTURE),
    "swin": ("SwinForImageClassification", {"depths": [2, 2, 2, 2]}, PICTURE),
    "convnext": ("ConvNextForImageClassification", {"depths": [1, 1, 2, 1]}, PICTURE),
    "mobilevit": ("MobileViTForImageClassification", MOBILE, (1, 3, 256, 256)),
    "efficientnet": (
        "EfficientNetModel",
        {"width_coefficient": 1.0, "depth_coefficient": 0.5, "image_size": 224, "hidden_dim": 1280},
        PICTURE,
    ),
    "segformer": ("SegformerForSemanticSegmentation", {"num_labels": 19, "depths": [1, 1, 1, 1]}, (1, 3, 384, 384)),
    "depth_anything": (
        "DepthAnythingForDepthEstimation",
        {"backbone_config": DINO, "reassemble_hidden_size": 192},
        (1, 3, 252, 252),
    ),
    "wav2vec2": ("Wav2Vec2Model", {**SMALL, "conv_dim": (256,) * 7}, SOUND),
    "t5_encoder": ("T5EncoderModel", {"num_layers": 2, "d_ff": 1024, "num_heads": 6}, TOKENS),
}
"""Each one's class, what it changes of that class's configuration, and its input's shape."""


def write_family(name, path):
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x)[0]

    torch.manual_seed(0)
    kind, changes, shape = FAMILIES[name]
    kind = getattr(transformers, kind)
    model = FirstOutput(kind(kind.config_class(**changes))).eval()
    for parameter in model.parameters():  # Biases begin as zeros, which no trained model has.
        parameter.data += 0.02 * torch.randn_like(parameter)
    example = torch.randint(5, 900, shape) if shape == TOKENS else torch.rand(shape)
    torch.onnx.export(model, (example,), path, dynamo=False, opset_version=17, input_names=["x"])
