"""A model that is quantised again from other samples keeps what tuning found for the earlier one."""

import json
from pathlib import Path
from types import SimpleNamespace

import flatbuffers
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from onnxruntime import quantization

from tests.engine.importers.onnx.models import Case
from tests.engine.quantizing.float_models import AVX2, NO_FPU, pictures, quantized, residual_cnn
from tests.engine.tuning.tuning_kit import Counter, after, on_device, outputs_of, product, tune
from tilewright import build_project
from tilewright.api.model import OpenModel
from tilewright.api.options import Machine
from tilewright.graph.integers import with_integers_alone
from tilewright.graph.operators.quantized import quantize
from tilewright.importers.load import load_graph
from tilewright.importers.onnx.file import ModelFile
from tilewright.importers.onnx.reader import read_onnx
from tilewright.planning.adapting import model_identity
from tilewright.planning.partition import partition
from tilewright.planning.picks import assemble
from tilewright.planning.plan import calls
from tilewright.quantizing.grids import Grid
from tilewright.records.entries import OK, Trial, TrialFilter
from tilewright.schedule import Schedule
from tilewright.tensor import Dag, DType, Workload, te
from tilewright_resources.examples.network import Network

MODELS = Path(__file__).parents[4] / "shared" / "models"
SHAPE = (1, 8, 4, 4)


def calibrated(folder, seed):
    """Of four convolutions, the second and third differ only in their numbers."""
    net = Network("net")
    x = net.input("x", SHAPE)
    for _ in range(4):
        x = net.conv(x, (8, 8), 1)
    sample = {"x": np.random.default_rng(seed).normal(seed, 1 + seed, SHAPE).astype("f4")}
    reader, path = iter([sample]), folder / str(seed) / "net.onnx"
    path.parent.mkdir()
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(
        net.finish("y", SHAPE), path, SimpleNamespace(get_next=lambda: next(reader, None)), **options
    )
    return SimpleNamespace(path=path, graph=load_graph(path), sample=sample)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrations")
    first, second = calibrated(folder, 0), calibrated(folder, 1)
    assert calls(partition(first.graph)).keys().isdisjoint(calls(partition(second.graph)))
    return first, second


def schedules(plan):
    return [plan.picks[kernel.workload].schedule for kernel in plan.kernels.kernels]


def test_the_new_model_has_the_tuned_schedules_and_its_own_results(context, models):
    context, (first, second) = on_device(context, Counter()), models
    outcome = tune(context, first.graph, after(10))
    plan = assemble(context, second.graph)
    assert {pick.origin for pick in plan.picks.values()} == {"plan"}
    assert schedules(plan) == schedules(outcome.finished.plan)
    tried = {trial.workload for trial in outcome.trials}
    assert len({workload.form for workload in tried}) == len(tried) < len(plan.picks)
    assert context.records.count(TrialFilter(workload=next(iter(plan.picks)).form))
    Case(onnx.load(second.path), second.sample, tolerance=0.01).check(outputs_of(context, plan, second.sample["x"]))


def test_a_pin_holds_for_the_new_model_and_can_be_taken_away_there(context, models):
    first, second = (OpenModel(model.graph, context, Machine()) for model in models)
    old, new = (partition(model.graph).kernels[-1].workload for model in models)
    first.pin(old, Schedule())
    pick = assemble(context, second.graph).picks[new]
    assert (pick.origin, pick.schedule) == ("pin", Schedule())
    second.pin(new, None)
    assert context.records.pins() == []


def test_a_lock_serves_the_new_model_without_any_records(tmp_path, models, recwarn):
    project, lock = tmp_path / "net.tilewright", tmp_path / "net.tilewright.lock"
    project.write_text('format = 1\nthreads = 1\n[[models]]\npath = "net.onnx"\n')
    (tmp_path / "net.onnx").write_bytes(models[0].path.read_bytes())
    build_project(project, db=tmp_path / "none.db")
    document = json.loads(lock.read_text())
    old = document["models"][0]["kernels"]
    old[-1] |= {"pinned": True, "variant": "direct", "steps": []}
    old[-2] |= {"time": 1e-6, "variant": "direct", "steps": []}
    lock.write_text(json.dumps(document))
    (tmp_path / "net.onnx").write_bytes(models[1].path.read_bytes())
    build_project(project, db=tmp_path / "none.db")
    new = json.loads(lock.read_text())["models"][0]["kernels"]
    assert [x | {"workload": ""} for x in new] == [x | {"workload": ""} for x in old]
    assert {x["workload"] for x in new} == {x.hash for x in calls(partition(models[1].graph))}
    assert not [warning for warning in recwarn if "pin" in str(warning.message)]


@pytest.mark.skipif(not MODELS.is_dir(), reason="the shared models are absent")
@pytest.mark.parametrize("name", ["mlperf_resnet_int8", "mlperf_kws_int8", "mlperf_ad_int8"])
def test_a_tflite_model_with_other_scales_and_zero_points_has_the_same_forms(tmp_path, name):
    model, rng = schema.ModelT.InitFromPackedBuf((MODELS / f"{name}.tflite").read_bytes()), np.random.default_rng(0)
    (graph,) = model.subgraphs
    for tensor in graph.tensors:
        is_activation = np.size(model.buffers[tensor.buffer].data) <= 1 and tensor.type == schema.TensorType.INT8
        if is_activation and not any(tensor is graph.tensors[output] for output in graph.outputs):
            tensor.quantization.scale = tensor.quantization.scale * rng.uniform(0.7, 1.4)
            tensor.quantization.zeroPoint = np.where(tensor.quantization.zeroPoint > -128, rng.integers(-9, 9), -128)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    (tmp_path / "again.tflite").write_bytes(builder.Output())
    old, new = (partition(load_graph(x)).kernels for x in (MODELS / f"{name}.tflite", tmp_path / "again.tflite"))
    assert [x.workload.form for x in new] == [x.workload.form for x in old]
    assert [x.workload for x in new] != [x.workload for x in old]


@pytest.mark.parametrize("target", [AVX2, NO_FPU])
def test_tilewrights_own_quantiser_writes_the_same_forms_from_other_samples(target):
    made = (quantized(residual_cnn(), pictures(12, seed), target, max_error=1)[1] for seed in (0, 1))
    graphs = [read_onnx(ModelFile(model), {}) for model in made]
    old, new = (partition(with_integers_alone(x) if target == NO_FPU else x).kernels for x in graphs)
    assert model_identity(graphs[0]) == model_identity(graphs[1])
    assert [x.workload.form for x in new] == [x.workload.form for x in old]


@pytest.mark.parametrize(("dtype", "low"), [("int8", -1.004), ("uint8", -0.001)])
def test_no_range_below_zero_gets_the_zero_point_that_makes_other_kernels(dtype, low):
    grid, ends = Grid.over(low, 1, dtype), np.float32([low, 0, 1])
    assert grid.zero
    assert grid.rounded(ends) == pytest.approx(ends, abs=0.5 * grid.scale)


def stage(formula, shape=(4, 4)):
    a, b = (te.placeholder(shape, DType.INT8) for _ in "ab")
    real = te.compute(shape, lambda i, j: formula(*(x.astype(DType.FLOAT32) for x in (a[i, j], b[i, j], b[j, i]))))
    return Workload.of(Dag((a, b), (quantize(real, None, None, DType.INT8),)))


def test_a_form_leaves_out_numbers_and_nothing_else():
    alike = [lambda a, b, _: a * 0.5 + b * 0.5, lambda a, b, _: te.clip((a - 3) * 0.1 + b, 0, 6)]
    others = [
        lambda a, b, _: a * b,
        lambda a, _, turned: a + turned,
        lambda a, b, _: te.exp(a + b),
        lambda a, *_: a * a,
    ]
    assert len({stage(formula).form for formula in alike}) == 1
    assert len({stage(alike[0], (5, 5)).form, *(stage(formula).form for formula in (alike[0], *others))}) == 6
    (kernel,) = partition(product()[0]).kernels
    assert kernel.workload.form == kernel.workload.hash


def test_a_workload_that_was_rolled_back_lends_its_number_to_no_other(context):
    records, (one, other) = context.records, map(stage, (lambda a, b, _: a + b, lambda a, b, _: a * b))
    with pytest.raises(KeyboardInterrupt), records.transaction():
        records.add(Trial(one, context.key, {}, OK, 1.0))
        assert records.tried(one, context.key) == 1
        raise KeyboardInterrupt
    records.add(Trial(other, context.key, {}, OK, 1.0))
    assert (records.tried(one, context.key), records.tried(other, context.key)) == (0, 1)
