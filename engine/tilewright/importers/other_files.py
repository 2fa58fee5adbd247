"""What a file is that holds no model which can be read, and how to get one from it. Only its first bytes are seen."""

from pathlib import Path

from tilewright.importers.pytorch.archive import zip_members

_DOWNLOAD = "download the raw file again"
_EXPORT = """\
    example = (torch.randn(1, 3, 224, 224),)  # inputs like the model's
    torch.export.save(torch.export.export(model.eval(), example), {program!r})"""
_PICKLE = f"""\
this is a PyTorch or other pickled file. It needs the model's own code, and reading it could run any code. Convert it:
    import torch
    model = YourModel()
    model.load_state_dict(torch.load({{file!r}}, map_location='cpu', weights_only=True){{part}})
{_EXPORT}
Then open {{program}}, or use torch.onnx.export. If the file holds a whole model and you trust it, take
model = torch.load({{file!r}}, map_location='cpu', weights_only=False)"""
_TORCHSCRIPT = """\
this is a TorchScript file, which holds code. If you trust it, convert it, and open {onnx}:
    import torch
    model = torch.jit.load({file!r}, map_location='cpu')
    example = (torch.randn(1, 3, 224, 224),)  # inputs like the model's
    torch.onnx.export(model.eval(), example, {onnx!r}, dynamo=False)
Or export the module that it was made from, with torch.export.export and torch.export.save"""
_SAFETENSORS = f"""\
this is a safetensors file, which holds weights but no graph. Convert it, and open {{program}}:
    import safetensors.torch, torch
    model = YourModel()
    safetensors.torch.load_model(model, {{file!r}})
{_EXPORT}
For a Hugging Face model, take model = transformers.AutoModel.from_pretrained({{folder!r}}, return_dict=False)"""
_KERAS = """\
this is a Keras model. Convert it, and open {onnx}:
    import keras
    model = keras.saving.load_model({file!r}, compile=False)
    model.export({onnx!r}, format='onnx')
For a .tflite file, use tf.lite.TFLiteConverter.from_keras_model(model).convert(). If it holds only weights, build the
model and call model.load_weights({file!r})"""
_ENDINGS = {"program": "pt2", "onnx": "onnx"}
_BY_SUFFIX = {
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".pkl", ".pickle"), _PICKLE),
    **dict.fromkeys((".keras", ".h5", ".hdf5"), _KERAS),
    ".safetensors": _SAFETENSORS,
}


def other_kind(head: bytes, path: Path) -> str | None:
    """None for what may be ONNX or TFLite."""
    text, suffix = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower(), path.suffix.lower()
    archive = head.startswith(b"PK\x03\x04")
    if not head:
        return f"the file is empty; {_DOWNLOAD}"
    if suffix == ".tilewright":
        return "this is a project, not a model; give it to `tilewright build`, or name one of its models"
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model; fetch the model with 'git lfs pull'"
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        return f"this is a saved web page (HTML), not a model; {_DOWNLOAD}"
    if recipe := _recipe(head, path):
        names = {kind: str(path.with_name(f"{path.stem}.{end}")) for kind, end in _ENDINGS.items()}
        if names["program"] == str(path) or names["onnx"] == str(path):
            names = {kind: str(path.with_name(f"{path.stem}-exported.{end}")) for kind, end in _ENDINGS.items()}
        part = "['state_dict']" * (suffix == ".ckpt")
        return recipe.format(file=str(path), folder=str(path.parent), part=part, **names)
    if suffix == ".pt2" and not head.startswith(b"\x08"):
        return "this is not a program of torch.export.save, or it is truncated or damaged; download or save it again"
    if head.lstrip(b"\0").startswith(b"PK\x03\x04") and suffix == ".task":
        return "this is a MediaPipe task, a zip archive of models; unpack it and open a .tflite file inside"
    if archive or head.startswith(b"\x1f\x8b"):
        return "this is a compressed archive; unpack it and open the .onnx, .tflite or .pt2 file inside"
    if suffix == ".pb" and (head.startswith(b"\n") or head.startswith(b"\x08\x01\x12")):
        return "this is a TensorFlow graph; convert it with tf.lite.TFLiteConverter or tf2onnx"
    if head[4:8] == b"ORTM":
        return "this is ONNX Runtime's own format; open the .onnx file that it was made from"
    if head.startswith(b"GGUF"):
        return "this is a GGUF file, which holds weights but no graph; export the original model to ONNX"
    return None


def _recipe(head: bytes, path: Path) -> str | None:
    members = zip_members(path)
    if head.startswith(b"\x89HDF") or "metadata.json" in members:
        return _KERAS
    if any(name.endswith("/constants.pkl") for name in members):
        return _TORCHSCRIPT
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05") or any(x.endswith("data.pkl") for x in members):
        return _PICKLE
    if head[8:10] == b'{"' and head[4:8] == bytes(4):
        return _SAFETENSORS
    is_other = head.startswith((b"\x08", b"GGUF")) or head[4:8] == b"ORTM"
    return None if is_other else _BY_SUFFIX.get(path.suffix.lower())
