"""Other people's trained models, and the faults reported against this and other compilers, as compiled code.

`python -m tests.engine.shared_models` exports every model, untuned and tuned.
"""

import pytest

import tilewright
from tests.engine.sampled import compile_untuned, load_models
from tests.engine.shared_models import check, check_export, model_files, shapes_of
from tilewright.importers.load import load_graph
from tilewright.targets.host import host_target

COMPILED = (
    "dtln_stage1.onnx",
    "magika_v3_3.onnx",
    "mlperf_ad_int8.tflite",
    "mlperf_kws_float.tflite",
    "mlperf_kws_int8.tflite",
    "mlperf_resnet_int8.tflite",
    "mlperf_streaming_wakeword_int8.tflite",
    "mlperf_vww_int8.tflite",
    "mnist_cntk_qdq.onnx",
    "silero_vad_16k.onnx",
    "tflm_micro_speech_int8.tflite",
    "tflm_mnist_lstm_int8.tflite",
)


def check_compiled(path):
    with load_models([compile_untuned(load_graph(path, shapes_of(path)))], host_target(), 1) as library:
        check(path, library.model())


@pytest.mark.parametrize("name", COMPILED)
def test_a_trained_model_gives_its_stored_outputs(shared, name):
    check_compiled(shared / "models" / name)


@pytest.mark.parametrize("folder", ["edge", "faults"])
def test_every_reported_fault_is_absent(shared, subtests, folder):
    cases = model_files(shared / folder)
    assert len(cases) >= 14
    for path in cases:
        with subtests.test(path.stem):
            check_compiled(path)


def test_every_model_whose_sizes_depend_on_data_needs_no_option(shared, subtests):
    cases = model_files(shared / "sized")
    assert len(cases) >= 6
    for path in cases:
        with subtests.test(path.stem):
            check_compiled(path)


def test_attention_with_grouped_heads_takes_sinks_biases_and_roomy_caches(shared, subtests):
    cases = sorted((shared / "decoders").glob("gqa_*.onnx"))
    assert len(cases) >= 3
    for path in cases:
        with subtests.test(path.stem):
            check_compiled(path)


def test_an_exported_library_gives_the_same(shared, tmp_path):
    path = shared / "models" / "tflm_mnist_lstm_float.tflite"
    with tilewright.load(path, threads=1) as model:
        check_export(path, model, tmp_path / "library")
