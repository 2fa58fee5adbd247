"""Models as people download or export them, with nothing tidied: python -m tests.benchmarks.wider DIR [NAME...]

Beyond what `tests.benchmarks.models` needs, Whisper's encoder and the ViT need optimum-onnx, torch and transformers.
YuNet needs the folder `shared` beside the checkout. ONNX Runtime's converter makes MiniLM's float16 form.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from tests.benchmarks.architectures import FAMILIES, write_family
from tests.benchmarks.models import FOLDER, download, model_file, model_inputs, quantised

WHISPER, VIT = "openai/whisper-tiny", "google/vit-base-patch16-224"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = ["hˈaɪ", "ðə kwˈɪk bɹˈaʊn fˈɑːks.", "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ. " * 2]  # noqa: RUF001
YUNET = Path(__file__).resolve().parents[3] / "shared/models/yunet_n_dynamic.onnx"


def export_with_optimum(repository, folder):
    subprocess.run([sys.executable, "-m", "optimum.exporters.onnx", "--model", repository, folder], check=True)


def exported(repository, file, path):
    with tempfile.TemporaryDirectory() as folder:
        export_with_optimum(repository, folder)
        shutil.move(Path(folder, file), path)


def in_float16(name, path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(model_file(name, path.parent)), keep_io_types=True), path)


def spoken(sentence, noise=0, width=0):
    """Piper's inputs."""
    numbers = json.loads(Path(download(PIPER[0], f"{PIPER[1]}.json")).read_bytes())["phoneme_id_map"]
    ids = [n for sign in f"^{sentence}" for n in (*numbers[sign], *numbers["_"])] + numbers["$"]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([noise, 1, width])}


def picture(name, *shape):
    return {name: np.random.default_rng(0).random(shape, np.float32)}


class Entrant(NamedTuple):
    write: Callable[[Path], object] | None = None
    """None for one of `tests.benchmarks.models`, or the user's own file."""
    inputs: Callable[[], dict] | None = None
    """Where the file's open dimensions are not a batch and tokens."""
    flags: tuple = ()
    tolerance: float = 0.0
    """Where ONNX Runtime itself is further from the exact result than the precision allows us."""
    least_scale: float = 1e-30
    """Errors are shares of an output's largest value or of this, since ONNX Runtime's tiny scores are 3e-7 off."""


WIDER = {
    "minilm": Entrant(),
    "minilm_fp16": Entrant(partial(in_float16, "minilm"), tolerance=5e-3),
    "whisper_encoder": Entrant(
        partial(exported, WHISPER, "encoder_model.onnx"),
        partial(picture, "input_features", 1, 80, 3000),
        tolerance=5e-4,
    ),
    "vit": Entrant(partial(exported, VIT, "model.onnx"), partial(picture, "pixel_values", 1, 3, 224, 224)),
    "detector": Entrant(),
    "resnet50_int8_qdq": Entrant(partial(quantised, "resnet50", "QDQ")),
    "yunet": Entrant(partial(shutil.copyfile, YUNET), partial(picture, "input", 1, 3, 320, 320), least_scale=0.01),
    "piper": Entrant(
        lambda path: shutil.copyfile(download(*PIPER), path), partial(spoken, SENTENCES[1]), ("--max-size", 2048)
    ),
}


def entered(name, folder=FOLDER, tokens=128):
    """The file of any benchmark model, which is written on first use, its inputs, and its entry."""
    entrant = WIDER.get(name, Entrant(partial(write_family, name) if name in FAMILIES else None))
    path = folder / f"{name}.onnx" if entrant.write else model_file(name, folder)
    if entrant.write and not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        entrant.write(path)
    return path, entrant.inputs() if entrant.inputs else model_inputs(path, tokens), entrant


if __name__ == "__main__":
    for name in sys.argv[2:] or WIDER:
        print(entered(name, Path(sys.argv[1]) if sys.argv[1:] else FOLDER)[0])
