"""Tells what a file is from its first bytes, whatever its name, and explains those that are not models."""

from enum import Enum
from pathlib import Path

from tilewright.errors import UserError

_PYTORCH = "export it with torch.onnx.export(model, example_inputs, 'model.onnx')"
_KERAS = "export it with model.export('model.onnx', format='onnx'), or convert it with tf.lite.TFLiteConverter"
_DOWNLOAD = "download the raw file again"


class Format(Enum):
    ONNX = "onnx"
    TFLITE = "tflite"


def model_format(path: Path) -> Format:
    if path.is_dir():
        saved_model = (path / "saved_model.pb").exists()
        way_out = "convert this SavedModel with tf.lite.TFLiteConverter" if saved_model else "name the model in it"
        raise UserError(f"this is a folder, not a model; {way_out}")
    if not path.is_file():
        raise UserError("there is no such file; check the path")
    with path.open("rb") as file:
        head = file.read(1024)
    if head[4:8] == b"TFL3":
        return Format.TFLITE
    if cause := _other_kind(head, path.suffix.lower()):
        raise UserError(cause)
    return Format.TFLITE if path.suffix.lower() == ".tflite" and not head.startswith(b"\x08") else Format.ONNX


def _other_kind(head: bytes, suffix: str) -> str | None:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    archive = head.startswith(b"PK\x03\x04")
    if not head:
        return f"the file is empty; {_DOWNLOAD}"
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model; fetch the model with 'git lfs pull'"
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        return f"this is a saved web page (HTML), not a model; {_DOWNLOAD}"
    if head.startswith(b"\x89HDF") or (archive and (suffix == ".keras" or b"metadata.json" in head)):
        return f"this is a Keras model; {_KERAS}"
    pickled = head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")
    if pickled or (archive and (b"data.pkl" in head or b"/data/" in head or suffix in (".pt", ".pth", ".pt2"))):
        return f"this is a PyTorch or other pickled file; {_PYTORCH}"
    if head[8:10] == b'{"' and head[4:8] == bytes(4):
        return f"this is a safetensors file, which holds weights but no graph; load it in PyTorch and {_PYTORCH}"
    if head.lstrip(b"\0").startswith(b"PK\x03\x04") and suffix == ".task":
        return "this is a MediaPipe task, a zip archive of models; unpack it and open a .tflite file inside"
    if archive or head.startswith(b"\x1f\x8b"):
        return "this is a compressed archive; unpack it and open the .onnx or .tflite file inside"
    if suffix == ".pb" and (head.startswith(b"\n") or head.startswith(b"\x08\x01\x12")):
        return "this is a TensorFlow graph; convert it with tf.lite.TFLiteConverter or tf2onnx"
    if head[4:8] == b"ORTM":
        return "this is ONNX Runtime's own format; open the .onnx file that it was made from"
    if head.startswith(b"GGUF"):
        return "this is a GGUF file, which holds weights but no graph; export the original model to ONNX"
    return None
